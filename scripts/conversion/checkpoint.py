"""Reads and writes fusestep's files. docs/checkpoints.md specifies the format."""

import json
import math
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from record_case import Json
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

VERSION = 2
BLOCK = 32


@dataclass
class Checkpoint:
    manifest: Json
    arrays: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        arrays = read_tensors(path)
        if not {"manifest", "checksum"} <= arrays.keys():
            raise ValueError(f"{path} is not a fusestep checkpoint")
        stored = int.from_bytes(_bytes(arrays.pop("checksum")), "little")
        manifest = json.loads(bytes(_bytes(arrays["manifest"])))
        version = manifest.get("version", 1)
        if version > VERSION:
            raise ValueError(f"{path} has format version {version}: use a newer script")
        if version > 1 and stored != _checksum(arrays):
            raise ValueError(f"{path} is corrupted: the checksum does not match")
        if version == 1:
            if stored != _version_1_checksum(path):
                raise ValueError(
                    f"{path} is corrupted, or another program has saved it again;"
                    " if fusestep loads it, convert a checkpoint that fusestep saves"
                )
            progress = manifest["progress"]
            progress["schedule_steps"] = progress.get("applied_steps", 0)
        del arrays["manifest"]
        return cls(manifest, arrays)

    def write(self, path: Path) -> None:
        manifest = json.dumps(self.manifest | {"version": VERSION}, allow_nan=False)
        arrays = self.arrays | {"manifest": _tensor(manifest.encode())}
        arrays["checksum"] = _tensor(_checksum(arrays).to_bytes(4, "little"))
        with replacing(path) as partial:
            save_file(arrays, partial, {"fusestep_checkpoint": str(VERSION)})

    def weights(self, name: str) -> Tensor | None:
        """A master weight counts only while it rounds to the stored weight."""
        weights = self.arrays.get(f"weights/{name}")
        master = self.arrays.get(f"master/{name}")
        if weights is None or master is None:
            return weights
        largest = torch.finfo(weights.dtype).max
        rounded = master.clamp(-largest, largest).to(weights.dtype)
        current = rounded.view(torch.int16) == weights.view(torch.int16)
        return master.where(current, weights.float())

    def average(self, name: str) -> Tensor | None:
        """Elements that have no average yet give their weight."""
        average = self.arrays.get(f"average/{name}")
        if average is None or (started := average.view(torch.int32) != 0).all():
            return average
        weights = self.weights(name)
        return None if weights is None else average.where(started, weights)

    def state(self, name: str, shape: list[int], kinds: list[str]) -> dict[str, Tensor]:
        """The named state, in f32. A tensor that has never trained has none."""
        if not any(f"{kind}/{name}" in self.arrays for kind in kinds):
            return {}
        arrays = [self.arrays[f"{kind}/{name}"] for kind in kinds]
        if f"scales/{name}" in self.arrays:
            moments = _decode_int8(self.arrays[f"scales/{name}"], *arrays)
            arrays = [x.flatten()[: math.prod(shape)].reshape(shape) for x in moments]
        return {kind: array.float() for kind, array in zip(kinds, arrays, strict=True)}

    def rate_factor(self) -> float:
        """What the next step multiplies every rate by."""
        options = self.manifest.get("options") or {}
        factor = self.manifest.get("schedule_factor")
        if factor is None:
            position = int(self.manifest["progress"].get("schedule_steps", 0))
            factor = _version_1_factor(options.get("schedule", {}), position)
        return float(options.get("lr_scale", 1) * factor)


def _version_1_factor(schedule: Json, position: int) -> float:
    """Version 1 does not store the schedule's factor, and has no segments."""
    warmup_steps = int(schedule.get("warmup_steps", 0))
    if position < warmup_steps:
        return (position + 1) / warmup_steps
    done = position - warmup_steps
    match schedule.get("decay", "constant"):
        case "constant":
            return 1
        case {"exponential": {"gamma": gamma}}:
            return math.pow(gamma, done)
        case {"linear": {"steps": steps, "end_factor": end}}:
            left = max(1 - done / steps, 0)
        case {"cosine": {"steps": steps, "end_factor": end}}:
            left = (1 + math.cos(math.pi * min(done / steps, 1))) / 2
        case decay:
            raise ValueError(f"the decay {decay} is unknown")
    return float(end + (1 - end) * left)


def read_tensors(path: Path) -> dict[str, Tensor]:
    # A mapping would kill the process if another one shortened the file.
    try:
        tensors: dict[str, Tensor] = load_file(path, backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    return tensors


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` once it is whole."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "partial")
        partial.touch()  # To learn the usual permissions, which `save_file` narrows.
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)


def _bytes(array: Tensor) -> memoryview:
    return memoryview(array.flatten().view(torch.uint8).numpy())


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _checksum(arrays: dict[str, Tensor]) -> int:
    sums = (zlib.crc32(k.encode(), zlib.crc32(_bytes(x))) for k, x in arrays.items())
    return sum(sums) % 2**32


def _version_1_checksum(path: Path) -> int:
    with path.open("rb") as file:
        length = file.read(8)
        text = file.read(int.from_bytes(length, "little"))
        checksum, header = zlib.crc32(length + text), json.loads(text)
        header.pop("__metadata__", None)
        for key in sorted(header, key=lambda key: header[key]["data_offsets"]):
            start, end = header[key]["data_offsets"]
            data = file.read(end - start)
            if key != "checksum":
                checksum = zlib.crc32(data, checksum)
    return checksum


def _decode_int8(
    scales: Tensor, first: Tensor, second: Tensor | None = None
) -> list[Tensor]:
    def from_bits(bits: Tensor) -> Tensor:
        return bits.int().view(torch.float32)

    words, codes = scales.long().unsqueeze(1), first.long().view(-1, BLOCK)
    level = from_bits(((codes & 0x7F) + 0x7F0) << 19)
    magnitude = (level - 1) * (from_bits((words & 0xFFFFF) << 11) * (1 / 247))
    signed = magnitude.where(codes < 0x80, -magnitude)
    if second is None:
        return [signed]
    codes = second.long().view(-1, BLOCK)
    root = from_bits((codes + (words >> 20) - 255) << 19).where(codes != 0, 0)
    return [signed * root, root * root]
