#!/usr/bin/env python3
"""Write a case for `fusestep replay` from a `torch.optim` run.

Import `Recorder` to capture your own training loop, or run this file to record
random gradients. docs/cases.md describes both, and the format.
"""

import argparse
import inspect
import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, optim

Json = dict[str, Any]

RULES: dict[str, type[optim.Optimizer]] = {
    "sgd": optim.SGD,
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
    "adamax": optim.Adamax,
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
    "adadelta": optim.Adadelta,
    "asgd": optim.ASGD,
    "rprop": optim.Rprop,
    "adafactor": optim.Adafactor,
}
SCHEDULE_FREE = "schedule_free_adamw"
with suppress(ImportError):
    from schedulefree import AdamWScheduleFree

    RULES[SCHEDULE_FREE] = AdamWScheduleFree
MUON = "muon"
# Older releases of PyTorch lack it.
with suppress(AttributeError):
    RULES[MUON] = optim.Muon
_RULE_NAMES = {cls: name for name, cls in RULES.items()} | {optim.SparseAdam: "adam"}
_NOT_MATHEMATICAL = {"params", "foreach", "fused", "capturable", "differentiable"}


def state_arrays(optimizer: optim.Optimizer, param: Tensor) -> dict[str, Tensor]:
    """The state that `optimizer` keeps for `param`, besides the step count."""
    state = optimizer.state.get(param, {})
    return {key: x for key, x in state.items() if key != "step" and x is not None}


class Recorder:
    """Captures a run from its start. `settings` are top-level keys of the case."""

    def __init__(
        self,
        optimizers: optim.Optimizer | Sequence[optim.Optimizer],
        named_params: Iterable[tuple[str, Tensor]],
        **settings: Any,
    ) -> None:
        if isinstance(optimizers, optim.Optimizer):
            optimizers = [optimizers]
        self._optimizers = optimizers
        self._names = {param: name for name, param in named_params}
        self._settings = settings
        self._steps: list[Json] = []
        # The options that a replay starts with and would now hold, for each group.
        self._first: list[Json] = [
            options | {"lr": plain_option(group.get("initial_lr", group["lr"]))}
            for _, group, options in self._groups()
        ]
        self._replayed = self._first
        self._tensors = [
            [self._tensor(optimizer, param) for param in group["params"]]
            for optimizer, group, _ in self._groups()
        ]

    def record_step(self, **keys: Any) -> None:
        """Call after `backward`, before unscaling, clipping and `step`."""
        grads, visible = {}, {}
        for optimizer, name, param in self._params():
            if param.grad is None:
                continue
            grads[name] = _numbers(param.grad.to_dense())
            if isinstance(optimizer, optim.SparseAdam):
                rows = set(param.grad.coalesce().indices()[0].tolist())
                visible[name] = [int(row in rows) for row in range(len(param))]
        step = {"grads": grads} | self._option_changes() | keys
        self._steps.append(step | ({"visible": visible} if visible else {}))

    def case(self, **keys: Any) -> Json:
        """The case so far, expecting the present weights and state, plus `keys`."""
        if not all(group.get("train_mode", True) for _, group, _ in self._groups()):
            raise ValueError("a case expects the training weights: call train() first")
        has_muon = any(options["rule"] == MUON for options in self._first)
        if has_muon and "tolerance" not in self._settings | keys:
            raise ValueError("PyTorch's Muon iterates in bf16: give a tolerance")
        expect, expect_state = {}, {}
        for optimizer, name, param in self._params():
            expect[name] = param
            if state := state_arrays(optimizer, param):
                expect_state[name] = state
        first, tensors = self._first[0], []
        for options, members in zip(self._first, self._tensors):
            same_rule = options["rule"] == first["rule"]
            base = first if same_rule else default_options(options["rule"])
            own = _differences(options, base)
            tensors += [
                tensor | ({"options": own} if own else {}) for tensor in members
            ]
        case: Json = {"optimizer": _differences(first, default_options(first["rule"]))}
        case |= self._settings
        case |= {"tensors": tensors, "steps": self._steps, "expect": expect}
        case |= {"expect_state": expect_state} if expect_state else {}
        plain: Json = json.loads(json.dumps(case | keys, default=_numbers))
        return plain

    def save(self, path: str | Path, **keys: Any) -> None:
        """Write `case(**keys)` to `path`."""
        write_case(path, self.case(**keys))

    def _groups(self) -> Iterable[tuple[optim.Optimizer, Json, Json]]:
        for optimizer in self._optimizers:
            rule = _RULE_NAMES.get(type(optimizer))
            if rule is None:
                raise ValueError(f"no rule matches {type(optimizer).__name__}")
            for group in optimizer.param_groups:
                options = {
                    key: plain_option(group.get(key, default))
                    for key, default in default_options(rule).items()
                }
                dtype = next((x.dtype for x in group["params"]), torch.float32)
                yield optimizer, group, as_in_f32({"rule": rule} | options, dtype)

    def _params(self) -> Iterable[tuple[optim.Optimizer, str, Tensor]]:
        for optimizer, group, _ in self._groups():
            for param in group["params"]:
                yield optimizer, self._names[param], param

    def _tensor(self, optimizer: optim.Optimizer, param: Tensor) -> Json:
        if param not in self._names:
            raise ValueError(f"a parameter of shape {list(param.shape)} has no name")
        name = self._names[param]
        state = optimizer.state.get(param, {})
        if state.get("step", len(state)) != 0:
            raise ValueError(f"{name} has been stepped: a case starts from fresh state")
        tensor: Json = {"name": name, "values": _numbers(param)}
        if param.dim() != 1:
            tensor["shape"] = list(param.shape)
        if not param.requires_grad:
            tensor["frozen"] = True
        return tensor

    def _option_changes(self) -> Json:
        """The step keys that bring a replay's options level with the optimizers'."""
        now = [options for _, _, options in self._groups()]
        if len(now) != len(self._replayed):
            raise ValueError("a case cannot gain a parameter group midway")
        if "schedule" not in self._settings and not any(
            x["lr"] for x in self._replayed
        ):
            self._take_first_rates(now)
        changed: Json = {}
        for options, replayed in zip(now, self._replayed):
            changed |= _differences(options, replayed)
        if "schedule" in self._settings:
            changed.pop("lr", None)
        keys: Json = {}
        # Setting every rate to zero would lose the ratios between the groups.
        rates = {options["lr"] for options in now}
        if "lr" in changed and (len(rates) > 1 or rates == {0}):
            del changed["lr"]
            keys["lr_scale"] = _common_rate_factor(now, self._replayed)
        for key, value in changed.items():
            if any(options.get(key) != value for options in now):
                raise ValueError(f"{key} must change to the same value in every group")
        self._replayed = [replayed | changed for replayed in self._replayed]
        return keys | ({"options": changed} if changed else {})

    def _take_first_rates(self, now: list[Json]) -> None:
        """In a warm-up from zero, only a later step shows the groups' rates."""
        rates = [{"lr": options["lr"]} for options in now]
        self._first = [options | rate for options, rate in zip(self._first, rates)]
        self._replayed = [old | rate for old, rate in zip(self._replayed, rates)]
        if any(rate["lr"] for rate in rates):
            self._steps = [step | {"lr_scale": 0} for step in self._steps]


def write_case(path: str | Path, case: Json) -> None:
    """Write JSON with a line per key, tensor and step, so that diffs stay readable."""
    lines = []
    for key, value in case.items():
        text = json.dumps(value)
        if isinstance(value, list):
            text = "[\n" + ",\n".join(f"  {json.dumps(x)}" for x in value) + "\n ]"
        lines.append(f" {json.dumps(key)}: {text}")
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make_optimizer(rule: str, params: Iterable[Any], **options: Any) -> optim.Optimizer:
    """An optimizer of `rule` that is ready to step."""
    optimizer: Any = RULES[rule](params, **options)
    if rule == SCHEDULE_FREE:
        optimizer.train()
    ready: optim.Optimizer = optimizer
    return ready


def default_options(rule: str) -> Json:
    parameters = inspect.signature(RULES[rule]).parameters
    return {
        key: plain_option(parameter.default)
        for key, parameter in parameters.items()
        if key not in _NOT_MATHEMATICAL
    }


def as_in_f32(options: Json, dtype: torch.dtype) -> Json:
    """Adafactor's first `eps` defaults to that of the dtype, and in fusestep of f32."""
    if options["rule"] != "adafactor" or dtype == torch.float32:
        return options
    first, second = options["eps"]
    return options | {
        "eps": [torch.finfo(dtype).eps if first is None else first, second]
    }


def plain_option(option: Any) -> Any:
    if isinstance(option, tuple | list):
        return [plain_option(x) for x in option]
    return option.item() if isinstance(option, Tensor) else option


def _differences(options: Json, base: Json) -> Json:
    return {key: value for key, value in options.items() if base.get(key) != value}


def _common_rate_factor(now: list[Json], before: list[Json]) -> float:
    rates = [(old["lr"], new["lr"]) for old, new in zip(before, now)]
    largest, scaled = max(rates)
    factor: float = scaled / largest if largest else 0.0
    if not all(math.isclose(old * factor, new) for old, new in rates):
        raise ValueError("lr must change by the same factor in every group")
    return factor


def _numbers(tensor: Tensor) -> list[float | str]:
    # Nine digits identify every f32.
    values = tensor.detach().flatten().tolist()
    return [float(f"{x:.9g}") if math.isfinite(x) else str(x) for x in values]


def main() -> None:
    parser = argparse.ArgumentParser(description="Record a rule on random gradients.")
    parser.add_argument("output", type=Path, help="the case file to write")
    on_vectors = [rule for rule in RULES if rule != MUON]
    parser.add_argument("--rule", type=str.lower, choices=on_vectors, default="adam")
    parser.add_argument(
        "--options", type=json.loads, default={}, help="such as '{\"lr\": 0.1}'"
    )
    parser.add_argument("--elements", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.elements < 0 or args.steps < 0:
        parser.error("--elements and --steps cannot be negative")

    torch.manual_seed(args.seed)
    weights = torch.randn(args.elements).double().requires_grad_()
    try:
        optimizer = make_optimizer(args.rule, [weights], **args.options)
        recorder = Recorder(optimizer, [("w", weights)])
        for _ in range(args.steps):
            weights.grad = torch.randn(args.elements).double()
            recorder.record_step()
            optimizer.step()
        recorder.save(args.output)
    except (TypeError, ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
