#!/usr/bin/env python3
"""Convert between a fusestep checkpoint and a `torch.optim` state dict.

The PyTorch side is one dict, or a `torch.save` of it:

    {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

It may also hold "average" (moving averages by name) and "progress" (step totals).
docs/checkpoints.md describes what carries over, and the format.
"""

import argparse
import json
import mmap
import os
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from record_case import RULES, Json, default_options, plain_option
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

VERSION = {"fusestep_checkpoint": "1"}
FORMATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
BLOCK = 32


def from_torch(
    run: Json, rule: str, path: str | Path, names: Sequence[str] | None = None
) -> None:
    """Write `run` as a checkpoint. `names` are in the optimizer's order."""
    groups: list[Json] = []
    tensors, steps = [], [0]
    arrays: dict[str, Tensor] = {}
    names = _names(run) if names is None else names
    count = sum(len(group["params"]) for group in run["optimizer"]["param_groups"])
    # State is matched by position, so a spare name would give it to the wrong tensor.
    if not count == len(names) == len(set(names)):
        raise ValueError(f"give one name for each of the {count} optimized parameters")
    names_left = iter(names)
    for group in run["optimizer"]["param_groups"]:
        options = _options(rule, group)
        by_format: dict[str, int] = {}
        for index in group["params"]:
            name = next(names_left)
            if name not in run["model"]:
                raise ValueError(f"parameter {index} ({name!r}) is not in the model")
            weights = run["model"][name]
            if weights.dtype not in FORMATS:
                raise ValueError(f"{name!r} is {weights.dtype}: cast it to float32")
            stored = FORMATS[weights.dtype]
            if by_format.setdefault(stored, len(groups)) == len(groups):
                precision = {"params": stored, "grads": stored}
                groups.append({"rule": options, "precision": precision})
            member = {"name": name, "shape": list(weights.shape)}
            tensors.append(member | {"group": by_format[stored]})

            state = run["optimizer"]["state"].get(index, {})
            # SGD keeps no count, and needs to know only whether it has stepped.
            steps.append(int(state.get("step", bool(state))))
            own = {"weights": weights} | _state_arrays(options, state, weights)
            if name in run.get("average", {}):
                average = run["average"][name].float()
                # All-zero bits would mean that there is no average yet.
                own["average"] = average.masked_fill(average == 0, -0.0)
            for kind, array in own.items():
                if array.shape != weights.shape:
                    raise ValueError(f"{kind} does not have the shape of {name!r}")
                if not array.isfinite().all():
                    raise ValueError(f"{name!r} has an infinity or a NaN in its {kind}")
                arrays[f"{kind}/{name}"] = array.detach().cpu().contiguous().clone()
            arrays[f"step/{name}"] = torch.tensor(steps[-1], dtype=torch.uint32)

    progress = run.get("progress", {"applied_steps": max(steps)})
    manifest = {"progress": progress, "groups": groups, "tensors": tensors}
    text = bytearray(json.dumps(manifest), "ascii")
    write_arrays(
        Path(path), arrays | {"manifest": torch.frombuffer(text, dtype=torch.uint8)}
    )


def to_torch(path: str | Path, names: Sequence[str] | None = None) -> Json:
    """Read a checkpoint. `names` orders the parameters, and so their groups."""
    arrays = read_arrays(Path(path))
    manifest = json.loads(arrays["manifest"].numpy().tobytes())
    members = manifest["tensors"]
    used = {member["group"] for member in members}
    rules = {index: _torch_rule(manifest["groups"][index]["rule"]) for index in used}
    if len({rule for rule, _ in rules.values()}) != 1:
        raise ValueError("a torch.optim optimizer needs tensors, all with one rule")
    if names is not None:
        by_name = {member["name"]: member for member in members}
        if sorted(names) != sorted(by_name):
            raise ValueError(f"the names differ in {set(names) ^ set(by_name)}")
        members = [by_name[name] for name in names]

    run: Json = {"model": {}, "average": {}, "progress": manifest["progress"]}
    groups: dict[int, Json] = {
        m["group"]: rules[m["group"]][1] | {"params": []} for m in members
    }
    states = {}
    for member in members:
        name, shape = member["name"], member["shape"]
        own = {
            kind: arrays[f"{kind}/{name}"]
            for kind in ("weights", "master", "average")
            if f"{kind}/{name}" in arrays
        }
        if "weights" in own:
            run["model"][name] = _full_weights(own)
        if "average" in own:
            average = own["average"]
            started = average.view(torch.int32) != 0
            if "weights" in own:
                run["average"][name] = average.where(started, run["model"][name])
            elif started.all():
                run["average"][name] = average
        param = torch.empty(shape, device="meta")
        groups[member["group"]]["params"].append((name, param))
        options = manifest["groups"][member["group"]]["rule"]
        states[param] = _torch_state(options, arrays, name, param.shape)

    rule, defaults = rules[min(used)]
    optimizer = RULES[rule](list(groups.values()), **defaults)
    optimizer.state.update({param: state for param, state in states.items() if state})
    return run | {"optimizer": optimizer.state_dict()}


def _names(run: Json) -> list[str]:
    groups = run["optimizer"]["param_groups"]
    if all("param_names" in group for group in groups):
        return [name for group in groups for name in group["param_names"]]
    if len(groups) == 1 and len(groups[0]["params"]) == len(run["model"]):
        return list(run["model"])
    raise ValueError("the optimizer's parameters have no names: give them in its order")


def _options(rule: str, group: Json) -> Json:
    defaults = default_options(rule)
    if missing := set(defaults) - set(group) - {"decoupled_weight_decay", "maximize"}:
        raise ValueError(f"the optimizer is not {rule}: it lacks {sorted(missing)}")
    if rule == "adamw" and not group.get("decoupled_weight_decay", True):
        raise ValueError("the optimizer is adam, not adamw")
    options = {key: plain_option(group.get(key, x)) for key, x in defaults.items()}
    return {"rule": rule} | options


def _torch_rule(options: Json) -> tuple[str, Json]:
    options = {k: tuple(x) if isinstance(x, list) else x for k, x in options.items()}
    rule = options.pop("rule")
    if rule == "momentum":
        beta = options.pop("beta")
        return "sgd", options | {"momentum": beta, "dampening": beta}
    if rule not in RULES:
        raise ValueError(f"torch.optim has no {rule}")
    return rule, options


def _state_names(options: Json) -> list[str]:
    rule = options["rule"]
    keeps = {
        "exp_avg": rule in ("adam", "adamw"),
        "exp_avg_sq": rule in ("adam", "adamw"),
        "max_exp_avg_sq": options.get("amsgrad"),
        "momentum_buffer": rule == "momentum" or options.get("momentum"),
        "square_avg": rule == "rmsprop",
        "grad_avg": options.get("centered"),
        "sum": rule == "adagrad",
    }
    return [name for name, kept in keeps.items() if kept]


def _state_arrays(options: Json, state: Json, weights: Tensor) -> dict[str, Tensor]:
    initial = options.get("initial_accumulator_value", 0)
    fresh = torch.full(weights.shape, float(initial))
    return {
        kind: state[kind].float() if state else fresh for kind in _state_names(options)
    }


def _torch_state(
    options: Json, arrays: dict[str, Tensor], name: str, shape: torch.Size
) -> dict[str, Tensor]:
    stored = {kind: arrays[f"{kind}/{name}"] for kind in _state_names(options)}
    if f"scales/{name}" in arrays:
        moments = _decode_int8(arrays[f"scales/{name}"], *stored.values())
        stored = {
            kind: moment.flatten()[: shape.numel()].reshape(shape)
            for kind, moment in zip(stored, moments)
        }
    state = {kind: array.float() for kind, array in stored.items()}
    step = arrays[f"step/{name}"].float()
    if options["rule"] == "sgd" and step == 0:
        return {}  # PyTorch tells the first step by the missing buffer.
    return state if options["rule"] in ("sgd", "momentum") else state | {"step": step}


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


def _full_weights(own: dict[str, Tensor]) -> Tensor:
    """A master weight counts only while it rounds to the stored weight."""
    weights = own["weights"]
    if "master" not in own:
        return weights
    largest = torch.finfo(weights.dtype).max
    rounded = own["master"].clamp(-largest, largest).to(weights.dtype)
    current = rounded.view(torch.int16) == weights.view(torch.int16)
    return own["master"].where(current, weights.float())


def _checksum(data: mmap.mmap) -> tuple[slice, bytes]:
    """Where the checksum is, and what it should be."""
    body = 8 + int.from_bytes(data[:8], "little")
    offsets = json.loads(data[8:body])["checksum"]["data_offsets"]
    start, end = (body + offset for offset in offsets)
    with memoryview(data) as view:
        crc = zlib.crc32(view[end:], zlib.crc32(view[:start]))
    return slice(start, end), crc.to_bytes(4, "little")


def read_arrays(path: Path) -> dict[str, Tensor]:
    opened: Any = safe_open(path, "pt")
    if opened.metadata() != VERSION:
        raise ValueError(f"{path} is not a fusestep checkpoint of version 1")
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        place, checksum = _checksum(data)
        if data[place] != checksum:
            raise ValueError(f"{path} is corrupted: the checksum does not match")
    return {key: opened.get_tensor(key) for key in opened.offset_keys()}


def write_arrays(path: Path, arrays: dict[str, Tensor]) -> None:
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "partial")
        partial.touch()  # To learn the usual permissions, which `save_file` narrows.
        mode = (path if path.exists() else partial).stat().st_mode
        blank = torch.zeros(4, dtype=torch.uint8)
        save_file(arrays | {"checksum": blank}, partial, VERSION)
        with partial.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            place, checksum = _checksum(data)
            data[place] = checksum
            data.flush()
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)


def _load(path: Path) -> Json:
    try:
        run = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling a foreign file can raise anything.
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"torch.load cannot read {path}: {cause}") from error
    if not isinstance(run, dict):
        raise TypeError(f'{path} is not a dict with "model" and "optimizer"')
    return run


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("direction", choices=["from-torch", "to-torch"])
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rule", choices=RULES, help="needed by from-torch")
    parser.add_argument("--names", nargs="+", help="in the optimizer's order")
    args = parser.parse_args()
    try:
        if args.direction == "to-torch":
            torch.save(to_torch(args.input, args.names), args.output)
        elif args.rule is None:
            parser.error("from-torch needs --rule, which a state dict does not record")
        else:
            from_torch(_load(args.input), args.rule, args.output, args.names)
    except KeyError as error:
        parser.error(f"{args.input} has no {error}")
    except (OSError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
