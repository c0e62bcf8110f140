"""From a PyTorch run to a checkpoint."""

from collections.abc import Collection

import torch
from record_case import SCHEDULE_FREE, Json, as_in_f32, plain_option
from torch import Tensor

from . import pickles, schedule_free
from .checkpoint import Checkpoint
from .rules import json_options, options_from_torch, state_shapes
from .run import Run, plain_name

_FORMATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_SCALER_OPTIONS = ("growth_factor", "backoff_factor", "growth_interval")


def to_checkpoint(
    run: Run, rule: str, members: list[dict[str, Json]], frozen: Collection[str] | None
) -> Checkpoint:
    """`members` has the states of each group's parameters by name."""
    names = [name for group in members for name in group]
    if not names:
        raise ValueError("the optimizer has no parameters")
    if rule == SCHEDULE_FREE:
        members = [
            {name: schedule_free.own_state(group, x) for name, x in states.items()}
            for group, states in zip(run.groups, members)
        ]
    frozen = _frozen(run, members) if frozen is None else set(map(plain_name, frozen))
    for name in set(frozen) - set(names):
        raise ValueError(f"{name!r} is given as frozen, but is not in the optimizer")
    averages = {plain_name(k): x for k, x in run.extra("average", dict).items()}
    groups: list[Json] = []
    tensors = []
    arrays: dict[str, Tensor] = {}
    for group, states in zip(run.groups, members):
        options = options_from_torch(rule, group)
        saved = {"rule": options, "initial_lr": plain_option(group.get("initial_lr"))}
        for key in (options.keys() | {"initial_lr"}) & group.keys() - json_options(
            group
        ).keys():
            raise ValueError(f"the option {key} is no plain number; {pickles.ADVICE}")
        by_format: dict[str, int] = {}
        for name, state in states.items():
            weights = run.model[name]
            if weights.dtype not in _FORMATS:
                raise ValueError(f"{name!r} is {weights.dtype}: cast it to float32")
            if rule == SCHEDULE_FREE:
                weights = schedule_free.to_training(group, state, weights)
            stored = _FORMATS[weights.dtype]
            if by_format.setdefault(stored, len(groups)) == len(groups):
                precision = {"params": stored, "grads": stored}
                own = {
                    "rule": as_in_f32(options, weights.dtype),
                    "precision": precision,
                }
                groups.append(saved | own)
            member = {
                "name": name,
                "shape": list(weights.shape),
                "frozen": name in frozen,
            }
            tensors.append(member | {"group": by_format[stored]})
            arrays |= _arrays(name, weights, options, state, averages.get(name))

    manifest: Json = {"progress": run.progress(), "groups": groups, "tensors": tensors}
    if run.scaler:
        manifest["scaler"] = {key: run.scaler[key] for key in _SCALER_OPTIONS}
    # What fusestep has no use for, but the way back needs.
    manifest["origin"] = {
        "groups": [
            {"options": json_options(group), "names": list(states)}
            for group, states in zip(run.groups, members)
        ],
        "keys": {x: run.model_keys[x] for x in names if run.model_keys[x] != x},
    }
    return Checkpoint(manifest, arrays)


def _steps(state: Json) -> int:
    """SGD and Muon keep no count, and need to know only whether they have stepped."""
    return int(state.get("step", any(x is not None for x in state.values())))


def _frozen(run: Run, members: list[dict[str, Json]]) -> Collection[str]:
    """PyTorch passes over a parameter without a gradient, whereas fusestep decays it."""
    steps = {name: _steps(x) for group in members for name, x in group.items()}
    if listed := run.extra("frozen", list):
        return set(map(plain_name, listed)) & steps.keys()
    if all(isinstance(run.model[name], torch.nn.Parameter) for name in steps):
        return {name for name in steps if not run.model[name].requires_grad}
    most = max(steps.values())
    for group, names in zip(run.groups, members):
        behind = [name for name in names if 0 < steps[name] < most]
        if behind and group.get("weight_decay"):
            raise ValueError(
                f"{behind[0]!r} has taken {steps[behind[0]]} of {most} steps, so it may"
                " be frozen by now, and must then not decay: list the frozen parameters"
                " after --frozen, or give --frozen alone if there are none"
            )
    return {name for name, count in steps.items() if count == 0 < most}


def _arrays(
    name: str, weights: Tensor, options: Json, state: Json, average: Tensor | None
) -> dict[str, Tensor]:
    shapes = state_shapes(options, list(weights.shape))
    held = {key for key, x in state.items() if x is not None}
    if held and held - {"step"} != shapes.keys():
        raise ValueError(
            f"{name!r} has the state {sorted(held)}, but its options need {list(shapes)}"
        )
    own = {"weights": weights}
    # A parameter that has never stepped gets its state in its first step.
    if _steps(state):
        own |= {kind: torch.as_tensor(state[kind]).float() for kind in shapes}
    if average is not None:
        # All-zero bits would mean that there is no average yet.
        own["average"] = average.float().masked_fill(average == 0, -0.0)
    arrays = {f"step/{name}": torch.tensor(_steps(state), dtype=torch.uint32)}
    for kind, array in own.items():
        if list(array.shape) != shapes.get(kind, list(weights.shape)):
            raise ValueError(f"{kind} does not fit the shape of {name!r}")
        array = array.detach().cpu().to_dense().contiguous().clone()
        if not array.isfinite().all():
            raise ValueError(f"{name!r} has an infinity or a NaN in its {kind}")
        arrays[f"{kind}/{name}"] = array
    return arrays
