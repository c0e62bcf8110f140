#!/usr/bin/env python3
"""Rewrite tests/cases/pytorch/*.json from seeded `torch.optim` runs.

Each case runs in float64 on inputs that f32 holds exactly. It runs again in float32,
and is written only if PyTorch's own f32 error leaves room within the tolerance.
"""

import math
import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import lr_scheduler, swa_utils

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "scripts"))
from record_case import SCHEDULE_FREE, Json, Recorder, make_optimizer, write_case

TOLERANCE = {"rel": 2e-6, "abs": 1e-6}
LARGEST_SHARE_FOR_PYTORCH = 1 / 3
FOREVER = 10**9


@dataclass
class Case:
    """A run to record. Dictionaries keyed by an integer count steps from 0."""

    about: str
    optimizer: Json
    settings: Json = field(default_factory=dict)
    steps: int = 6
    shapes: dict[str, list[int]] = field(default_factory=lambda: {"a": [7], "b": [2]})
    tensor_options: dict[str, Json] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    masked: bool = False
    missing: dict[int, list[str]] = field(default_factory=dict)
    poison: dict[int, float] = field(default_factory=dict)
    changes: dict[int, Json] = field(default_factory=dict)
    rate_factors: dict[int, float] = field(default_factory=dict)
    step_keys: dict[int, Json] = field(default_factory=dict)
    # PyTorch's scheduler for a `schedule` that has segments.
    scheduler: Callable[[optim.Optimizer], lr_scheduler.LRScheduler] | None = None


class Run:
    """The PyTorch training loop that a case stands for."""

    def __init__(self, name: str, case: Case, dtype: torch.dtype) -> None:
        self.case, self.settings, self.dtype = case, case.settings, dtype
        self.random = random.Random(name)
        self.model = nn.ParameterDict()
        for key, shape in case.shapes.items():
            self.model[key] = nn.Parameter(self.draw(shape), key not in case.frozen)
        self.optimizers = [self.make_optimizer(key) for key in case.shapes]
        self.schedulers = [
            case.scheduler(optimizer)
            if case.scheduler
            else make_scheduler(optimizer, self.settings["schedule"])
            for optimizer in self.optimizers
            if "schedule" in self.settings
        ]
        scale = self.settings.get("loss_scale")
        dynamic = isinstance(scale, dict)
        self.scaler = torch.amp.GradScaler(
            "cpu", enabled=dynamic, **(scale if isinstance(scale, dict) else {})
        )
        self.fixed_scale = scale if isinstance(scale, int | float) else 1
        self.scaler.scale(torch.ones(()))  # The scaler starts on its first use.
        self.average = swa_utils.AveragedModel(
            self.model,
            multi_avg_fn=swa_utils.get_ema_multi_avg_fn(  # type: ignore[no-untyped-call]
                self.settings.get("ema_decay", 0)
            ),
        )
        self.report: Json = {"applied_steps": 0, "skipped_steps": 0}

    def draw(self, shape: list[int], size: float = 1) -> Tensor:
        values = [self.random.uniform(-size, size) for _ in range(math.prod(shape))]
        return torch.tensor(values, dtype=torch.float32).to(self.dtype).view(shape)

    def make_optimizer(self, name: str) -> optim.Optimizer:
        own = self.case.tensor_options.get(name, {})
        options = dict(own) if "rule" in own else self.case.optimizer | own
        rule, params = options.pop("rule"), [self.model[name]]
        if self.case.masked:
            return optim.SparseAdam(params, **options)
        return make_optimizer(rule, params, **options)

    def backward(self, step: int) -> None:
        # Sizes rise and fall, so that AMSGrad's maximum and clipping come and go.
        size = (1, 2, 0.25, 0.125, 1.5, 0.5)[step % 6]
        scale = self.fixed_scale * self.scaler.get_scale()
        for name, param in self.model.items():
            grad = self.draw(list(param.shape), size * scale)
            if self.scaler.is_enabled():
                grad = grad.half().to(self.dtype)  # Overflows as an f16 backward does.
            if name == "a" and step in self.case.poison:
                grad.view(-1)[-1] = self.case.poison[step]
            if self.case.masked:
                hidden = self.random.sample(range(len(grad)), len(grad) // 2)
                grad[hidden] = 0
                grad = grad.to_sparse(1)
            param.grad = None if name in self.case.missing.get(step, []) else grad

    def change_options(self, step: int) -> None:
        for optimizer in self.optimizers:
            group = optimizer.param_groups[0]
            group.update(self.case.changes.get(step, {}))
            group["lr"] *= self.case.rate_factors.get(step, 1)

    @torch.no_grad()
    def step(self, column_rates: dict[str, list[float]]) -> None:
        params = [param for param in self.model.values() if param.grad is not None]
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        for param in params:
            param.grad *= self.settings.get("grad_scale", 1) / self.fixed_scale
        self.report.pop("grad_norm", None)
        if all(param.grad.to_dense().isfinite().all() for param in params):
            self.clip(params)
            self.update(column_rates)
            self.report["applied_steps"] += 1
        else:
            self.report["skipped_steps"] += 1
        self.scaler.update()
        if self.settings.get("zero_grads"):
            self.model.zero_grad(set_to_none=False)

    def clip(self, params: list[Tensor]) -> None:
        if "max_grad_norm" in self.settings:
            norm = nn.utils.clip_grad_norm_(params, self.settings["max_grad_norm"])
            self.report["grad_norm"] = norm.item()
        if "max_grad_value" in self.settings:
            nn.utils.clip_grad_value_(params, self.settings["max_grad_value"])

    def update(self, column_rates: dict[str, list[float]]) -> None:
        before = {name: self.model[name].clone() for name in column_rates}
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        # PyTorch has no rate per column, but a step's length is linear in the rate.
        for name, factors in column_rates.items():
            weight = torch.tensor(factors, dtype=self.dtype)
            self.model[name].copy_(before[name].lerp(self.model[name], weight))
        for scheduler in self.schedulers:
            scheduler.step()
        self.average.update_parameters(self.model)

    def record(self) -> Json:
        recorder = Recorder(self.optimizers, self.model.items(), **self.settings)
        for step in range(self.case.steps):
            keys = self.case.step_keys.get(step, {})
            self.change_options(step)
            self.backward(step)
            recorder.record_step(**keys)
            # The file keeps a frozen tensor's gradient, which a replay must ignore.
            for name in self.case.frozen:
                self.model[name].grad = None
            for _ in range(keys.get("repeat", 1)):
                self.step(keys.get("column_rates", {}))
        expected: Json = {"expect_report": self.report, "tolerance": TOLERANCE}
        if "loss_scale" in self.settings:
            self.report["loss_scale"] = self.fixed_scale * self.scaler.get_scale()
        if "ema_decay" in self.settings:
            expected["expect_average"] = dict(self.average.module.named_parameters())
        return {"about": self.case.about} | recorder.case(**expected)


def make_scheduler(
    optimizer: optim.Optimizer, schedule: Json
) -> lr_scheduler.LRScheduler:
    warmup, rate = schedule["warmup_steps"], optimizer.param_groups[0]["lr"]
    phases: list[lr_scheduler.LRScheduler] = []
    starts = []
    if warmup:
        phases.append(lr_scheduler.LinearLR(optimizer, 1 / warmup, 1, warmup - 1))
        starts.append(warmup)
    match schedule["decay"]:
        case "constant":
            phases.append(lr_scheduler.ConstantLR(optimizer, 1))
        case {"linear": {"steps": steps, "end_factor": end}}:
            phases.append(lr_scheduler.LinearLR(optimizer, 1, end, steps))
        case {"cosine": {"steps": steps, "end_factor": end}}:
            phases.append(lr_scheduler.CosineAnnealingLR(optimizer, steps, rate * end))
            # PyTorch's cosine would climb again.
            phases.append(lr_scheduler.ConstantLR(optimizer, end, FOREVER))
            starts.append(warmup + steps)
        case {"exponential": {"gamma": gamma}}:
            phases.append(lr_scheduler.ExponentialLR(optimizer, gamma))
    return lr_scheduler.SequentialLR(optimizer, phases, starts)


def rule_cases() -> Iterable[tuple[str, Case]]:
    """Every rule with its defaults, each option apart, and all options at once."""
    common: dict[str, Json] = {
        "weight-decay": {"weight_decay": 0.3},
        "maximize": {"maximize": True},
    }
    eps = {"eps": {"eps": 0.05}}
    adam: dict[str, Json] = eps | {
        "betas": {"betas": (0.7, 0.8)},
        "amsgrad": {"amsgrad": True, "betas": (0.7, 0.8)},
    }
    variants: dict[str, dict[str, Json]] = {
        "sgd": {
            "dampening": {"momentum": 0.8, "dampening": 0.4},
            "momentum": {"momentum": 0.8},
            "nesterov": {"momentum": 0.8, "nesterov": True, "dampening": 0},
        },
        "adam": adam
        | {"decoupled": {"decoupled_weight_decay": True, "weight_decay": 0.3}},
        "adamw": adam,
        "rmsprop": eps
        | {
            "alpha": {"alpha": 0.8},
            "momentum": {"momentum": 0.7, "alpha": 0.8},
            "centered": {"centered": True, "alpha": 0.8},
        },
        "adagrad": eps
        | {
            "lr-decay": {"lr_decay": 0.2},
            "initial-accumulator": {"initial_accumulator_value": 0.5},
        },
    }
    for rule, own in variants.items():
        yield f"{rule}-defaults", Case("No option is given.", {"rule": rule})
        everything = base = {"rule": rule, "lr": 0.2}
        for name, options in (common | own).items():
            everything = everything | options
            yield f"{rule}-{name}", Case(f"Sets {', '.join(options)}.", base | options)
        yield f"{rule}-all-options", Case("The options work together.", everything)


def further_rule_cases() -> Iterable[tuple[str, Case]]:
    """The other rules with their defaults, and with all options at once."""
    decayed: Json = {"lr": 0.2, "eps": 0.05, "weight_decay": 0.3}
    adam = decayed | {"betas": (0.7, 0.8), "maximize": True}
    options: dict[str, Json] = {
        "nadam": adam | {"momentum_decay": 0.5, "decoupled_weight_decay": True},
        "radam": adam | {"betas": (0.7, 0.9)},
        "adamax": adam,
        "adadelta": decayed | {"rho": 0.7, "maximize": True},
        "asgd": {"lr": 0.2, "lambd": 0.3, "alpha": 0.6, "t0": 3, "weight_decay": 0.1},
        "rprop": {"lr": 0.1, "etas": (0.4, 1.5), "step_sizes": (0.03, 0.2)},
        "adafactor": decayed
        | {"lr": 0.8, "eps": (0.2, 0.6), "d": 1.1, "maximize": True},
        SCHEDULE_FREE: decayed | {"warmup_steps": 3, "r": 0.5, "weight_lr_power": 1},
    }
    for rule, own in options.items():
        yield f"{rule}-defaults", Case("No option is given.", {"rule": rule}, steps=9)
        about = "The options work together, and the rate changes on the way."
        case = Case(about, {"rule": rule} | own, steps=9, rate_factors={4: 0.5})
        if rule == "adafactor":
            case.shapes = {"a": [3, 4], "b": [5], "c": [2, 3, 2], "d": []}
        yield f"{rule}-all-options", case


SGD = {"rule": "sgd", "lr": 0.2, "momentum": 0.8, "weight_decay": 0.1}
ADAMW = {"rule": "adamw", "lr": 0.2, "betas": (0.7, 0.8), "weight_decay": 0.3}
ADAM = {"rule": "adam", "lr": 0.2, "betas": (0.7, 0.8), "eps": 1e-15}
RMSPROP = {"rule": "rmsprop", "lr": 0.1, "alpha": 0.8, "momentum": 0.5}
ADAGRAD = {"rule": "adagrad", "lr": 0.3, "lr_decay": 0.2}
COSINE = {"warmup_steps": 3, "decay": {"cosine": {"steps": 5, "end_factor": 0.1}}}
DECAYS = {
    "constant": "constant",
    "linear": {"linear": {"steps": 5, "end_factor": 0.2}},
    "cosine": COSINE["decay"],
    "exponential": {"exponential": {"gamma": 0.7}},
}


def group_cases() -> Iterable[tuple[str, Case]]:
    """Options that differ between tensors or steps, and tensors that sit out."""
    yield from {
        "groups-options": Case(
            "A tensor's options override the optimizer's and inherit the rest.",
            ADAMW,
            tensor_options={"b": {"lr": 0.05, "weight_decay": 0, "amsgrad": True}},
        ),
        "groups-rules": Case(
            "Four rules share one norm, and each starts from its own defaults.",
            ADAMW,
            {"max_grad_norm": 1},
            shapes={"a": [5], "b": [3], "c": [2], "d": [1]},
            tensor_options={"b": {"rule": "sgd"}, "c": RMSPROP, "d": ADAGRAD},
        ),
        "groups-lr-scale": Case(
            "lr_scale multiplies each tensor's own rate.",
            ADAMW,
            tensor_options={"b": {"lr": 0.05}},
            rate_factors={1: 0.5, 3: 2, 4: 1.5},
        ),
        "changing-adamw": Case(
            "New options hold from their step on, in the bias correction too.",
            ADAMW,
            changes={2: {"lr": 0.1, "betas": (0.5, 0.9)}, 4: {"weight_decay": 0}},
        ),
        "changing-sgd": Case(
            "New options hold from their step on, and the velocity carries over.",
            SGD,
            changes={2: {"momentum": 0.5, "dampening": 0.3}, 4: {"maximize": True}},
        ),
        "frozen": Case("A frozen tensor ignores its gradient.", ADAMW, frozen=("b",)),
        "frozen-outside-norm": Case(
            "A frozen tensor's gradient does not count toward the norm.",
            SGD,
            {"max_grad_norm": 0.5},
            frozen=("b",),
        ),
    }.items()
    for optimizer in (SGD | {"dampening": 0.4}, ADAMW, RMSPROP, ADAGRAD):
        about = "Without a gradient a tensor keeps its weights, state and step count."
        case = Case(about, optimizer, missing={0: ["b"], 2: ["a"], 3: ["b"]})
        yield f"missing-gradients-{optimizer['rule']}", case


def training_cases() -> Iterable[tuple[str, Case]]:
    """Clipping, scaling, schedules and averages. SGD shows a wrong scale best."""
    clip_both = {"max_grad_norm": 1, "max_grad_value": 0.4}
    scaler = {"init_scale": 32768, "growth_interval": 2}
    factors = {"growth_factor": 4, "backoff_factor": 0.125}
    yield from {
        "clip-norm": Case("Clips the larger steps only.", SGD, {"max_grad_norm": 1}),
        "clip-norm-missing-gradient": Case(
            "An earlier step's gradient does not count toward the norm.",
            SGD,
            {"max_grad_norm": 0.5},
            missing={2: ["a"], 5: ["b"]},
        ),
        "clip-value": Case("Clips before weight decay.", SGD, {"max_grad_value": 0.4}),
        "clip-both": Case("Clips by norm, then by value.", SGD, clip_both),
        "grad-scale": Case("Scales before weight decay.", SGD, {"grad_scale": 0.25}),
        "grad-scale-clip": Case(
            "Scales before clipping.", SGD, clip_both | {"grad_scale": 0.5}
        ),
        "loss-scale-fixed": Case(
            "A fixed scale stays as it is after a skipped step.",
            SGD,
            {"loss_scale": 1000},
            poison={2: -math.inf},
        ),
        "loss-scale-dynamic": Case(
            "GradScaler grows and backs off as f16 gradients overflow.",
            SGD,
            {"loss_scale": scaler},
            steps=14,
        ),
        "loss-scale-dynamic-factors": Case(
            "GradScaler with other factors, under a clipped norm.",
            SGD,
            {"loss_scale": scaler | factors, "max_grad_norm": 1},
            steps=15,
        ),
        "loss-scale-dynamic-restart": Case(
            "An overflow restarts the count toward growth.",
            SGD,
            {"loss_scale": {"init_scale": 64, "growth_interval": 3}},
            steps=8,
            poison={2: math.inf},
        ),
        "loss-scale-dynamic-defaults": Case(
            "GradScaler starts at 65536 and halves.",
            SGD,
            {"loss_scale": {}},
            poison={3: math.nan},
        ),
        "skip-non-finite": Case(
            "One bad element skips the step for every tensor.",
            ADAMW,
            {"skip_non_finite": True},
            poison={0: math.nan, 3: math.inf},
        ),
        "zero-grads": Case(
            "Repeats see zeros, after a skipped step too.",
            ADAMW,
            {"zero_grads": True, "skip_non_finite": True},
            steps=3,
            poison={1: math.inf},
            step_keys={0: {"repeat": 3}, 1: {"repeat": 2}},
        ),
        "ema": Case("The first step copies the weights.", ADAMW, {"ema_decay": 0.7}),
        "everything": Case(
            "Skipped steps, the first among them, advance no schedule or average.",
            ADAMW | {"eps": 0.05},
            clip_both
            | {"loss_scale": scaler, "grad_scale": 0.5}
            | {"schedule": COSINE, "ema_decay": 0.7},
            steps=15,
            tensor_options={"b": SGD},
            poison={0: math.inf},
        ),
    }.items()
    for name, decay in DECAYS.items():
        settings = {"schedule": {"warmup_steps": 3, "decay": decay}}
        about = f"Warm-up, then {name} decay."
        yield f"schedule-{name}", Case(about, ADAMW, settings, steps=11)
    settings = {"schedule": COSINE | {"warmup_steps": 0}}
    yield "schedule-no-warmup", Case("Decay starts at the full rate.", SGD, settings)
    cosine = {"cosine": {"steps": 2, "from": 1, "to": 0.1}}
    restarts = {"segments": [cosine], "restarts": {"stretch": 2}}
    case = Case(
        "CosineAnnealingWarmRestarts, with a skipped step where a cycle would start.",
        SGD,
        {"schedule": restarts, "skip_non_finite": True},
        steps=11,
        poison={2: math.inf},
        scheduler=lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 2, 2, 0.02),
    )
    yield "schedule-restarts", case
    stages = [{"constant": {"steps": 2, "factor": x}} for x in (1, 0.5, 0.25)]
    case = Case("MultiStepLR.", ADAMW, {"schedule": {"segments": stages}}, steps=8)
    case.scheduler = lambda x: lr_scheduler.MultiStepLR(x, [2, 4], 0.5)
    yield "schedule-multi-step", case


def row_cases() -> Iterable[tuple[str, Case]]:
    """Masks, against SparseAdam, and rates per column."""
    for rows, columns in ((9, 1), (6, 3), (4, 10)):
        about = "SparseAdam with a negligible eps: hidden rows keep weights and state."
        case = Case(about, ADAM, shapes={"a": [rows, columns]}, masked=True)
        yield f"masked-adam-rows-of-{columns}", case
    rates = {1: [2, 0.5, 0], 2: [0.25, 1, 3], 4: [1, 1, 0.125]}
    keys = {step: {"column_rates": {"a": row}} for step, row in rates.items()}
    about = "PyTorch's step, stretched per column in three of the steps."
    shapes = {"a": [3, 3], "b": [2]}
    yield "column-rates", Case(about, ADAM, shapes=shapes, step_keys=keys)


def share_of_tolerance(got: Any, expected: Any) -> float:
    """The worst error in two like JSON values, where 1 is the tolerance."""
    if isinstance(expected, dict):
        return max(share_of_tolerance(got[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return max(map(share_of_tolerance, got, expected))
    error: float = abs(got - expected)
    return error / float(TOLERANCE["abs"] + TOLERANCE["rel"] * abs(expected))


def main() -> None:
    recorded, shares = {}, {}
    kinds = (rule_cases, further_rule_cases, group_cases, training_cases, row_cases)
    for name, case in (named for kind in kinds for named in kind()):
        exact = recorded[name] = Run(name, case, torch.float64).record()
        single = Run(name, case, torch.float32).record()
        expected = {key: exact[key] for key in exact if key.startswith("expect")}
        shares[name] = share_of_tolerance(single, expected)
    worst = max(shares, key=lambda name: shares[name])
    print(f"PyTorch in f32 uses up to {shares[worst]:.0%} of the tolerance ({worst}).")
    if shares[worst] > LARGEST_SHARE_FOR_PYTORCH:
        sys.exit("That case is too ill-conditioned to judge by. Nothing was written.")
    for stale in (HERE / "pytorch").glob("*.json"):
        stale.unlink()
    for name, contents in recorded.items():
        write_case(HERE / "pytorch" / f"{name}.json", contents)
    print(f"Wrote {len(recorded)} cases with PyTorch {torch.__version__}.")


if __name__ == "__main__":
    main()
