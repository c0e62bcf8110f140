#!/usr/bin/env python3
"""Convert between a fusestep checkpoint and a PyTorch run.

The run is a checkpoint folder of Hugging Face's Trainer, a Lightning .ckpt, or a
`torch.save` of a dict such as

    {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

which may also hold a scheduler's and a GradScaler's state dict.
docs/checkpoints.md describes what carries over, and the format.
"""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from conversion import pickles
from conversion.checkpoint import Checkpoint, replacing
from conversion.exporting import Export
from conversion.importing import to_checkpoint
from conversion.names import Ambiguous, match
from conversion.rules import rule_of
from conversion.run import Run
from conversion.trainer import Folder
from record_case import RULES, Json
from safetensors import SafetensorError


def from_torch(
    run: Json | Run,
    rule: str | None,
    path: str | Path,
    names: Sequence[str] | None = None,
    *,
    model_order: bool = False,
    frozen: Collection[str] | None = None,
) -> list[str]:
    """Write `run` as a checkpoint, and give the names that it marks as frozen.

    The arguments mean what the command's options of the same names do.
    """
    run = run if isinstance(run, Run) else Run(run)
    rule = (
        rule.lower() if rule else rule_of(run.groups, run.optimizer["state"].values())
    )
    checkpoint = to_checkpoint(run, rule, match(run, names, model_order), frozen)
    checkpoint.write(Path(path))
    return [x["name"] for x in checkpoint.manifest["tensors"] if x["frozen"]]


def to_torch(path: str | Path, names: Sequence[str] | None = None) -> Json:
    """Read a checkpoint as a dict of state dicts. `names` orders the parameters."""
    return Export(Checkpoint.read(Path(path))).new_run(names)


def load_into(
    path: str | Path,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    scaler: torch.amp.GradScaler | None = None,
    *,
    weights: bool = True,
) -> None:
    """Continue from a checkpoint in PyTorch. Parameters are matched by name.

    Pass a scheduler only if it steps with the optimizer. With `weights` off, the
    model stays as it is.
    """
    given = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    parts: dict[str, Any] = {key: x for key, x in given.items() if x is not None}
    saved = {key: x.state_dict() for key, x in parts.items()}
    run = Run(saved | {"model": dict(model.named_parameters())})
    names = {param: name for name, param in run.model.items()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(param not in names for group in groups for param in group):
        raise ValueError("the optimizer has a parameter that is not in the model")
    export = Export(Checkpoint.read(Path(path)))
    export.update(run, [[names[param] for param in group] for group in groups], weights)
    for key, part in parts.items():
        part.load_state_dict(saved[key])


def _write_like(args: argparse.Namespace) -> None:
    export = Export(Checkpoint.read(args.input))
    folder, run = _open(args.like, args)
    try:
        members = match(run, args.names, args.model_order)
    except Ambiguous:
        if export.original_names() is None:
            raise
        members = match(run, export.original_names(), False)
    steps = export.update(run, [list(group) for group in members], True)
    if folder:
        folder.write(args.output, steps)
    else:
        _save(run.saved, args.output)


def _open(path: Path, args: argparse.Namespace) -> tuple[Folder | None, Run]:
    if path.is_dir():
        folder = Folder(path, args.trust_pickle, args.base)
        return folder, folder.run
    return None, Run(pickles.load(path, args.trust_pickle))


def _save(saved: Json, path: Path) -> None:
    with replacing(path) as partial:
        torch.save(saved, partial)


def _convert(args: argparse.Namespace) -> None:
    if args.output.exists() and args.output.samefile(args.input):
        raise ValueError("the output would overwrite the input")
    if args.direction == "from-torch":
        if args.like:
            raise ValueError("--like is for to-torch")
        frozen = from_torch(
            _open(args.input, args)[1],
            args.rule,
            args.output,
            args.names,
            model_order=args.model_order,
            frozen=args.frozen,
        )
        if frozen:
            print("frozen:", *frozen)
    elif args.like:
        _write_like(args)
    else:
        _save(to_torch(args.input, args.names), args.output)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="@FILE stands for the arguments in FILE, one on each line.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        fromfile_prefix_chars="@",
    )
    add = parser.add_argument
    add("direction", choices=["from-torch", "to-torch"])
    add("input", type=Path)
    add("output", type=Path)
    add("--rule", type=str.lower, choices=RULES, help="if the options do not tell")
    add("--names", nargs="+", help="the parameters, in the optimizer's order")
    add("--model-order", action="store_true", help="each group is in the model's order")
    add("--frozen", nargs="*", help="by default, those that have never stepped")
    add("--like", type=Path, help="write a copy of this run, brought up to date")
    add("--base", help="an adapter's base model, if it is not where the adapter says")
    add("--trust-pickle", action="store_true", help="let the file run any code")
    args = parser.parse_args(arguments)
    try:
        _convert(args)
    except KeyError as error:
        parser.exit(2, f"error: the input has no {error}\n")
    except (OSError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
