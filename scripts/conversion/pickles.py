"""Loads what `torch.save` wrote, without running the code that a pickle can name."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

ADVICE = "if you trust the file to run code on this machine, give --trust-pickle"


class Skipped:
    """Stands for an object of a foreign class, which is neither imported nor built."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def __reduce__(self) -> Any:
        raise ValueError(f"a foreign object was skipped, and cannot be saved; {ADVICE}")


class SkippedDict(Skipped):
    """PyTorch's safe loader puts items only into its own kinds of dict."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict(skipped=Skipped())


def load(path: Path, trust: bool) -> Any:
    """Trainers save their settings beside the tensors, often in classes of their own."""
    if not trust and torch.__version__ < "2.6":
        raise ValueError(f"PyTorch before 2.6 cannot load pickles safely; {ADVICE}")
    try:
        try:
            return torch.load(path, map_location="cpu", weights_only=not trust)
        except pickle.UnpicklingError:
            if trust:
                raise
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            stand_ins = [
                (SkippedDict if name.lower().endswith("dict") else Skipped, name)
                for name in foreign
            ]
            with torch.serialization.safe_globals(list(stand_ins)):
                return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = "it is damaged" if trust else f"it needs more than tensors; {ADVICE}"
        raise ValueError(f"torch.load cannot read {path}: {cause}") from error
    except Exception as error:  # Unpickling a foreign file can raise anything.
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"torch.load cannot read {path}: {cause}") from error
