"""The checkpoint folders of Hugging Face's `Trainer`."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from . import pickles
from .checkpoint import read_tensors
from .run import Order, Run

_STATE = "trainer_state.json"
_PARTS = ("optimizer", "scheduler", "scaler")
_WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "pytorch_model.bin",
)
# The classes that PEFT's task types stand for.
_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class Folder:
    def __init__(self, path: Path, trust: bool, base: str | None) -> None:
        self.path, self.base = path, base
        if not (path / "optimizer.pt").exists():
            raise ValueError(f"{path} has no optimizer.pt: give a checkpoint-N folder")
        self.state = _read_json(path / _STATE)
        self.weights: dict[str, dict[str, Tensor]] = {
            file: read_tensors(path / file)
            if file.endswith(".safetensors")
            else pickles.load(path / file, trust)
            for file in self._weight_files()
        }
        self.parts = {
            part: pickles.load(file, trust)
            for part in _PARTS
            if (file := path / f"{part}.pt").exists()
        }
        model = {k: x for tensors in self.weights.values() for k, x in tensors.items()}
        saved = self.parts | {"model": model, "global_step": self.state["global_step"]}
        self.run = Run(saved, self._find_order)

    def _weight_files(self) -> list[str]:
        for file in _WEIGHTS:
            if (self.path / file).exists():
                return [file]
            if (index := self.path / f"{file}.index.json").exists():
                shards = sorted(set(_read_json(index)["weight_map"].values()))
                # These names are also written to, on the way back.
                if any(Path(shard).name != shard for shard in shards):
                    raise ValueError(f"{index} names files outside its folder")
                return shards
        raise ValueError(f"{self.path} has none of {_WEIGHTS}")

    def _find_order(self) -> Order:
        """The files lose the model's order, so this builds the model, without weights."""
        try:
            from transformers import Trainer

            with torch.device("meta"):
                model, saved = self._build()
            decaying = set(Trainer.get_decay_parameter_names(None, model))
        except Exception as error:  # A foreign configuration can raise anything.
            raise ValueError(
                f"cannot build the model of {self.path} to learn its parameters' order"
                f" ({type(error).__name__}: {error}); give --base or --names"
            ) from error
        # Tied weights have several keys, of which a file may hold any.
        keys = {
            id(x): key for key, x in reversed(saved.items()) if key in self.run.model
        }
        trained = [(n, x) for n, x in model.named_parameters() if x.requires_grad]
        for name in (name for name, x in trained if id(x) not in keys):
            raise ValueError(f"{self.path} lacks the parameter {name!r}: give --names")
        groups = [
            [keys[id(x)] for name, x in trained if (name in decaying) == decays]
            for decays in (True, False)
        ]
        return Order([keys[id(x)] for _, x in trained], groups)

    def _build(self) -> tuple[Any, dict[str, Tensor]]:
        """The model, and its parameters under the keys that it saves them by."""
        if not (self.path / "adapter_config.json").exists():
            model = _empty_model(str(self.path), None)
            return model, model.state_dict(keep_vars=True)
        import peft

        adapter = peft.PeftConfig.from_pretrained(str(self.path))
        adapter.inference_mode = False
        base = self.base or adapter.base_model_name_or_path
        if not base:
            raise ValueError("adapter_config.json names no base model")
        model = peft.get_peft_model(_empty_model(base, adapter.task_type), adapter)
        everything = model.state_dict(keep_vars=True)
        saved = peft.get_peft_model_state_dict(
            model, everything, "default", False, False
        )
        return model, saved

    def write(self, path: Path, steps: int) -> None:
        """Writes a copy of the folder with the run as it is now, `steps` further on."""
        if path.exists():
            raise ValueError(f"{path} already exists")
        state = self.state | {"global_step": self.state["global_step"] + steps}
        if self.state["global_step"]:
            state["epoch"] *= state["global_step"] / self.state["global_step"]
        rewritten = {_STATE, *self.weights, *(f"{part}.pt" for part in self.parts)}
        with tempfile.TemporaryDirectory(dir=path.absolute().parent) as parent:
            partial = Path(parent, "partial")
            partial.mkdir()
            for file, tensors in self.weights.items():
                if file.endswith(".safetensors"):
                    save_file(tensors, partial / file, {"format": "pt"})
                else:
                    torch.save(tensors, partial / file)
            for part, value in self.parts.items():
                torch.save(value, partial / f"{part}.pt")
            (partial / _STATE).write_text(json.dumps(state, indent=2) + "\n")
            for other in (x for x in self.path.iterdir() if x.name not in rewritten):
                if other.is_file():
                    shutil.copyfile(other, partial / other.name)
                elif not other.samefile(parent):
                    shutil.copytree(other, partial / other.name)
            partial.rename(path)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _empty_model(name: str, task: str | None) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if task in _TASKS:
        auto = getattr(transformers, _TASKS[task])
        return auto.from_config(config, trust_remote_code=False)
    kind = getattr(transformers, config.architectures[0])
    if not issubclass(kind, transformers.PreTrainedModel):
        raise TypeError(f"{kind.__name__} is not a model")
    return kind(config)
