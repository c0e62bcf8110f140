"""From a checkpoint to a PyTorch run: a new one, or one that is brought up to date."""

from collections.abc import Sequence
from itertools import islice

import torch
from record_case import MUON, RULES, SCHEDULE_FREE, Json, plain_option
from torch import Tensor

from . import schedule_free
from .checkpoint import Checkpoint
from .rules import (
    STATE,
    options_for_torch,
    options_from_torch,
    state_shapes,
    with_tuples,
)
from .run import Run, advance_scheduler, plain_name, scheduler_position

_PLAIN_SCHEDULE = {"warmup_steps": 0, "decay": "constant"}


class Export:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.manifest = checkpoint, checkpoint.manifest
        self.members = {member["name"]: member for member in self.manifest["tensors"]}
        self.options = {name: self._own_options(name) for name in self.members}
        rules = {options["rule"] for options in self.options.values()}
        if len(rules) != 1:
            raise ValueError("a torch.optim optimizer needs tensors, all with one rule")
        self.rule: str = rules.pop()
        for name, member in self.members.items():
            if self.rule == MUON and len(member["shape"]) != 2:
                raise ValueError(
                    f"{name!r} has more dimensions than PyTorch's Muon takes"
                )
        self.origin: Json = self.manifest.get("origin") or {}
        if self.rule == SCHEDULE_FREE:
            self._add_group_counts()

    def _add_group_counts(self) -> None:
        """A tensor that has never trained takes the counts of one that has."""
        first: dict[tuple[int, float], Json] = {}
        for name in sorted(self.members, key=self._steps, reverse=True):
            scalars = self.checkpoint.state(name, [], list(STATE[self.rule].scalars))
            steps, options = self._steps(name), self.options[name]
            counts = schedule_free.group_counts(options, steps, scalars)
            shared = first.setdefault(self._kind(name), counts)
            options |= counts if steps else shared

    def _steps(self, name: str) -> int:
        return int(self.checkpoint.arrays[f"step/{name}"].long())

    def _kind(self, name: str) -> tuple[int, float]:
        return self.members[name]["group"], self._lr_scale(name)

    def _own_options(self, name: str) -> Json:
        """Those of the tensor's group, with the tensor's own factor on the rate."""
        options = options_for_torch(self._saved_rule(name))
        weights = self.checkpoint.arrays.get(f"weights/{name}")
        if options["rule"] == "adafactor" and weights is not None:
            # PyTorch's default is the epsilon of the weights' dtype, and ours of f32.
            first, second = options["eps"]
            first = torch.finfo(torch.float32).eps if first is None else first
            # With master weights, the model that takes them may have either dtype.
            has_master = f"master/{name}" in self.checkpoint.arrays
            is_default = first == torch.finfo(weights.dtype).eps and not has_master
            options["eps"] = None if is_default else first, second
        return options | {"lr": options["lr"] * self._lr_scale(name)}

    def _saved_rule(self, name: str) -> Json:
        rule: Json = self.manifest["groups"][self.members[name]["group"]]["rule"]
        return rule

    def _lr_scale(self, name: str) -> float:
        return float(self.members[name].get("lr_scale", 1))

    def original_names(self) -> list[str] | None:
        """The order of the optimizer that the run came from, if it still applies."""
        names = [x for group in self.origin.get("groups", []) for x in group["names"]]
        return names if sorted(names) == sorted(self.members) else None

    def new_run(self, names: Sequence[str] | None) -> Json:
        """`names` orders the parameters, and so their groups."""
        layout = self._layout(list(names or self.original_names() or self.members))
        defaults = RULES[self.rule]([torch.zeros(1, 1)]).defaults
        ids = iter(range(len(self.members)))
        groups = [
            defaults
            | with_tuples(options)
            | {"params": list(islice(ids, len(own)))}
            | ({"param_names": own} if own else {})
            for options, own in layout
        ]
        if self.rule == SCHEDULE_FREE:
            # The model then has the weights to use, and a step fails until train().
            groups = [group | {"train_mode": False} for group in groups]
        names_by_group, keys = [own for _, own in layout], self.origin.get("keys", {})
        optimizer = self._state_dict(groups, names_by_group)
        weights = self._weights(optimizer, names_by_group)
        model = {keys.get(x, x): weights[x] for x in self.members if x in weights}
        run = {"model": model, "optimizer": optimizer} | self._extras()
        return run | ({"scaler": scaler} if (scaler := self._scaler()) else {})

    def update(self, run: Run, names: list[list[str]], with_weights: bool) -> int:
        """Puts the checkpoint into `run`, and gives the steps that it has moved on."""
        own = {plain_name(name): name for name in self.members}
        if different := {name for group in names for name in group} ^ own.keys():
            raise ValueError(f"only one of the two has {sorted(different)}")
        for group in run.groups:
            options_from_torch(self.rule, group)
            # Any PyTorch that runs this script gives RAdam the option that Adamax lacks.
            if self.rule == "radam" and "decoupled_weight_decay" not in group:
                raise ValueError("the optimizer is adamax, not radam")
        for plain, name in own.items():
            if run.schedulers and self._lr_scale(name) != 1:
                raise ValueError(
                    f"{name!r} has an lr_scale, which the run's scheduler would undo:"
                    " convert without the scheduler, and make a new one"
                )
            if list(run.model[plain].shape) != self.members[name]["shape"]:
                raise ValueError(f"{name!r} has another shape in the checkpoint")
            if with_weights and f"weights/{name}" not in self.checkpoint.arrays:
                raise ValueError(f"the checkpoint lacks the weights of {name!r}")
        before, now = run.progress(), self.manifest["progress"]
        names = [[own[name] for name in group] for group in names]
        optimizer = self._state_dict(run.groups, names)
        weights = self._weights(optimizer, names) if with_weights else {}

        run.optimizer.update(optimizer)
        with torch.no_grad():
            # In place, so that tied weights follow under all their names.
            for name, values in weights.items():
                run.model[plain_name(name)].copy_(values)
        if run.scaler:
            run.scaler.update(self._scaler())
        extras = self._extras().items()
        run.saved.update({k: x for k, x in extras if run.extra(k, type(x))})
        applied, skipped = (
            now.get(key, 0) - before[key] for key in ("applied_steps", "skipped_steps")
        )
        rates = [group["lr"] for group in optimizer["param_groups"]]
        for scheduler in run.schedulers:
            position = scheduler_position(scheduler)
            # One that is behind the optimizer counts epochs, which a checkpoint does not.
            if position >= before["applied_steps"]:
                steps = applied if position else now.get("schedule_steps", 0)
                advance_scheduler(scheduler, steps, rates)
        return int(applied + skipped)

    def _layout(self, names: list[str]) -> list[tuple[Json, list[str]]]:
        """Each group's further options and its names, as they came if that still fits."""
        if sorted(names) != sorted(self.members):
            raise ValueError(f"the names differ in {set(names) ^ set(self.members)}")
        left = iter(names)
        original = self.origin["groups"] if self.original_names() else []
        layout = [(x["options"], list(islice(left, len(x["names"])))) for x in original]
        if layout and all(self._odd_one(own) is None for _, own in layout):
            return layout
        by_group: dict[object, list[str]] = {}
        for name in names:
            key = self._kind(name), str(self.options[name])
            by_group.setdefault(key, []).append(name)
        return [({}, own) for own in by_group.values()]

    def _odd_one(self, names: list[str]) -> str | None:
        """The first of these tensors that cannot share a group with the first."""
        odd = (x for x in names if self.options[x] != self.options[names[0]])
        return next(odd, None)

    def _differences(self, first: str, second: str) -> list[str]:
        own, other = self.options[first], self.options[second]
        scaled = self._lr_scale(first) != self._lr_scale(second)
        keys = [key for key in own if own[key] != other.get(key)]
        return ["lr_scale" if key == "lr" and scaled else key for key in keys]

    def _weights(self, optimizer: Json, names: list[list[str]]) -> dict[str, Tensor]:
        """The saved weights, as a model must hold them beside `optimizer`."""
        found = {}
        for group, own in zip(optimizer["param_groups"], names):
            for key, name in zip(group["params"], own):
                if (weights := self.checkpoint.weights(name)) is None:
                    continue
                if self.rule == SCHEDULE_FREE:
                    state = optimizer["state"].get(key, {})
                    weights = schedule_free.from_training(group, state, weights)
                found[name] = weights
        return found

    def _state_dict(self, groups: list[Json], names: list[list[str]]) -> Json:
        """`groups` with the checkpoint's options, and the state of their parameters."""
        updated, state = [], {}
        for group, own in zip(groups, names, strict=True):
            if (odd := self._odd_one(own)) is not None:
                raise ValueError(
                    f"{own[0]!r} and {odd!r} share a group in PyTorch, but differ in"
                    f" {self._differences(own[0], odd)} in fusestep"
                )
            updated.append(group | (self._group_options(group, own[0]) if own else {}))
            for key, name in zip(group["params"], own, strict=True):
                if arrays := self._state(name):
                    state[key] = arrays
        # An empty group follows the others' schedule, since a trainer may log its rate.
        leader = next(group for group in updated if group["params"])
        for group in (x for x in updated if not x["params"] and leader["initial_lr"]):
            base = group.get("initial_lr", group["lr"])
            group |= {
                "lr": leader["lr"] / leader["initial_lr"] * base,
                "initial_lr": base,
            }
        return {"state": state, "param_groups": updated}

    def _group_options(self, group: Json, name: str) -> Json:
        options = {k: x for k, x in self.options[name].items() if k != "rule"}
        schedule = (self.manifest.get("options") or {}).get("schedule", _PLAIN_SCHEDULE)
        # Without a schedule here, the rate may be one that PyTorch had scheduled.
        initial = options["lr"]
        if schedule == _PLAIN_SCHEDULE and self._lr_scale(name) == 1:
            initial = plain_option(group.get("initial_lr", initial))
        rate = options["lr"] * self.checkpoint.rate_factor()
        # A captured or compiled step needs its rate to stay a tensor.
        if isinstance(group["lr"], Tensor):
            rate = torch.full_like(group["lr"], rate)
        return options | {"lr": rate, "initial_lr": initial}

    def _state(self, name: str) -> dict[str, Tensor]:
        shape, options = self.members[name]["shape"], self.options[name]
        declared, shapes = STATE[self.rule], state_shapes(options, shape)
        state = self.checkpoint.state(name, shape, list(shapes))
        step = self.checkpoint.arrays[f"step/{name}"].float()
        own_rule = self._saved_rule(name)["rule"]
        is_fresh = own_rule == "sgd" or not any(
            x.any() for kind, x in state.items() if kind not in declared.scalars
        )
        # PyTorch makes state in the first step, and SGD treats that step differently.
        if step == 0 and is_fresh and own_rule != "momentum" and not declared.starts:
            return {}
        if self.rule == SCHEDULE_FREE:
            return schedule_free.torch_state(name, state, self.checkpoint.weights(name))
        for kind in shapes.keys() - state.keys():
            start = options[declared.starts[kind]] if declared.starts else 0
            state[kind] = torch.full(shapes[kind], float(start))
        return state | {"step": step} if declared.counts_steps else state

    def _scaler(self) -> Json:
        progress = self.manifest["progress"]
        if progress.get("loss_scale") is None:
            return {}
        options = (self.manifest.get("options") or {}).get("loss_scale")
        options = dict(options or self.manifest.get("scaler", {}))
        options.pop("init_scale", None)
        scale = {
            "scale": progress["loss_scale"],
            "_growth_tracker": progress.get("good_steps", 0),
        }
        defaults: Json = torch.amp.GradScaler("cpu").state_dict()
        return defaults | options | scale

    def _extras(self) -> Json:
        """What a state dict has no place for."""
        return {
            "average": _present({x: self.checkpoint.average(x) for x in self.members}),
            "progress": self.manifest["progress"],
            "frozen": [x for x, member in self.members.items() if member.get("frozen")],
        }


def _present(tensors: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: x for name, x in tensors.items() if x is not None}
