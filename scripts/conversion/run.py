"""Finds the parts of a saved PyTorch run, whatever they are called."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from record_case import Json
from torch import Tensor

_MODEL_KEYS = ("model", "model_state_dict", "state_dict", "model_state")


def plain_name(key: str) -> str:
    """A name without the wrappers that `torch.compile` adds."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


@dataclass
class Order:
    """Names in an order that each of the optimizer's groups is known to keep."""

    names: list[str]
    # How the trainer would divide them into groups, if that is known.
    groups: list[list[str]] | None = None


class Run:
    """A view of a saved dict. Changing a part in place changes that dict."""

    def __init__(self, saved: Any, find_order: Callable[[], Order] | None = None):
        if not isinstance(saved, dict):
            raise TypeError('the run is not a dict with "model" and "optimizer"')
        self.saved, self.find_order = saved, find_order
        models = [key for key in _MODEL_KEYS if isinstance(saved.get(key), dict)]
        if len(models) != 1:
            raise ValueError(
                f"the run needs its model's state dict under one of {_MODEL_KEYS},"
                f" but has the keys {list(saved)}"
            )
        tensors = {k: x for k, x in saved[models[0]].items() if isinstance(x, Tensor)}
        self.model = {plain_name(key): x for key, x in tensors.items()}
        self.model_keys = {plain_name(key): key for key in tensors}

        optimizer = self._part("optimizer", {"param_groups"})
        if optimizer is None:
            raise ValueError(f"the run has no optimizer among its keys {list(saved)}")
        self.optimizer: Json = optimizer
        self.groups: list[Json] = optimizer["param_groups"]
        self.scaler = self._part("scaler", {"_growth_tracker"})
        self.schedulers = self._parts({"last_epoch", "_schedulers"})

    def _parts(self, marks: set[str]) -> list[Json]:
        """The dicts that have one of these keys. Lightning keeps some in lists."""
        lists = (x if isinstance(x, list) else [x] for x in self.saved.values())
        dicts = (x for values in lists for x in values if isinstance(x, dict))
        return [x for x in dicts if marks & x.keys()]

    def _part(self, what: str, marks: set[str]) -> Json | None:
        parts = self._parts(marks)
        if len(parts) > 1:
            raise ValueError(f"the run has {len(parts)} {what}s: save it with only one")
        return parts[0] if parts else None

    def extra(self, key: str, kind: type) -> Any:
        """An entry that `to_torch` adds. A program's own of that name does not count."""
        return self.saved[key] if isinstance(self.saved.get(key), kind) else kind()

    def progress(self) -> Json:
        """How far the run has come, in the terms of a checkpoint's manifest."""
        states = self.optimizer["state"].values()
        counts = [int(state["step"]) for state in states if "step" in state]
        # Schedule-Free counts for each group.
        counts += [group["k"] for group in self.groups if "train_mode" in group]
        position = max(map(scheduler_position, self.schedulers), default=0)
        calls = int(self.saved.get("global_step", 0))
        given: Json = self.extra("progress", dict)
        # SGD keeps no count, so the trainer's or the scheduler's must do.
        applied = max(counts, default=max(calls, position, int(any(states))))
        applied = given.get("applied_steps", applied)
        progress = {
            "applied_steps": applied,
            "skipped_steps": max(calls - applied, 0) if self.scaler else 0,
            # A scheduler also counts skipped steps, unless it counts only epochs.
            "schedule_steps": max(position, applied),
        } | given
        if self.scaler:
            progress["loss_scale"] = float(self.scaler["scale"])
            progress["good_steps"] = int(self.scaler["_growth_tracker"])
        return progress


def scheduler_position(scheduler: Json) -> int:
    """A `ChainedScheduler` leaves the counting to its parts."""
    if "last_epoch" in scheduler:
        return int(scheduler["last_epoch"])
    return scheduler_position(scheduler["_schedulers"][0])


def advance_scheduler(scheduler: Json, steps: int, rates: list[float]) -> None:
    """Moves a scheduler's state dict on by `steps`, to where it gives `rates`."""
    scheduler["_last_lr"] = rates
    if "T_cur" in scheduler:
        # Before its turn in a sequence, it stands at epoch -1 but already at `T_cur` 0.
        scheduler["T_cur"] += steps + min(scheduler["last_epoch"], 0)
        while scheduler["T_cur"] >= scheduler["T_i"]:
            scheduler["T_cur"] -= scheduler["T_i"]
            scheduler["T_i"] *= scheduler["T_mult"]
    for count in scheduler.keys() & {"last_epoch", "_step_count"}:
        scheduler[count] += steps
    parts = scheduler.get("_schedulers", [])
    if "_milestones" in scheduler:
        starts, position = [0, *scheduler["_milestones"]], scheduler["last_epoch"]
        turn = bisect_right(starts, position) - 1
        parts, steps = (
            [parts[turn]],
            position - starts[turn] - parts[turn]["last_epoch"],
        )
    for part in parts:
        advance_scheduler(part, steps, rates)
