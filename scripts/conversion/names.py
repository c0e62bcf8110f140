"""Tells which of a model's tensors each of an optimizer's parameters is.

PyTorch saves state by position. Two tensors of one shape could be swapped without any
error, so they are told apart only by names or by an order that is known.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from record_case import Json
from torch import Size, Tensor

from .rules import SCALARS
from .run import Order, Run, plain_name

_BUFFERS = ("running_mean", "running_var")
# What DDP and PEFT add to a parameter's name, but leave out of a saved model.
_WRAPPERS = re.compile(r"^module\.|(?<=\.)modules_to_save\.default\.|\.default(?=\.|$)")
# The shapes of a group's parameters. One that has no state has no known shape.
Shapes = list[Size | None]


class Ambiguous(ValueError):
    def __init__(self, problem: str, knows_order: bool) -> None:
        advice = "give their names in the optimizer's order with --names"
        if not knows_order:
            advice += ", or --model-order if each group lists them in the model's order"
        super().__init__(f"the parameters have no names, and {problem}: {advice}")


def match(
    run: Run, names: Sequence[str] | None, model_order: bool
) -> list[dict[str, Json]]:
    """For each of the run's groups, its parameters' states by name, in its order."""
    given = None if names is None else _in_groups(run, list(map(plain_name, names)))
    saved = [_saved_names(run, group) for group in run.groups]
    states = _states(run, [own or x for own, x in zip(saved, given or saved)])
    shapes = [[_shape(state) for state in group] for group in states]
    found = [_in_model(run, own, group) for own, group in zip(saved, shapes)]
    groups = [group for group in found if group is not None]
    if len(groups) == len(found) and _are_distinct(groups):
        if given not in (None, groups):
            raise ValueError(f"the names differ from those in the file: {groups}")
    elif given is not None:
        groups = given
    elif run.find_order:
        groups = _by_order(run, shapes, run.find_order())
    elif model_order:
        groups = _by_order(run, shapes, Order(_parameters(run)))
    elif any(saved):
        raise ValueError(
            f"the optimizer's names, such as {next(filter(None, saved))[0]!r}, do not"
            " each fit one of the model's tensors: give --names or --model-order"
        )
    else:
        groups = _by_shape(run, shapes)
    for name in (name for group in groups for name in group if name not in run.model):
        raise ValueError(f"the parameter {name!r} is not in the model")
    return [dict(zip(*pair, strict=True)) for pair in zip(groups, states)]


def _are_distinct(groups: list[list[str]]) -> bool:
    return len({name for group in groups for name in group}) == sum(map(len, groups))


def _in_groups(run: Run, names: list[str]) -> list[list[str]]:
    sizes = [len(group["params"]) for group in run.groups]
    if not sum(sizes) == len(names) == len(set(names)):
        raise ValueError(
            f"give one name for each of the {sum(sizes)} optimized parameters"
        )
    left = iter(names)
    return [list(islice(left, size)) for size in sizes]


def _saved_names(run: Run, group: Json) -> list[str] | None:
    ids, state = group["params"], run.optimizer["state"]

    def is_name(key: object) -> bool:
        return isinstance(key, str) and (not key.isdigit() or key in run.model)

    if "param_names" in group:
        return list(map(plain_name, group["param_names"]))
    if all(map(is_name, ids)):
        return list(map(plain_name, ids))
    if len(run.groups) == 1 and len(state) == len(ids) and all(map(is_name, state)):
        return list(map(plain_name, state))
    return None


def _states(run: Run, names: list[list[str] | None]) -> list[list[Json]]:
    """State may be keyed by a parameter's number, that number as text, or its name."""
    left = {plain_name(str(key)): x for key, x in run.optimizer["state"].items()}
    ids = [[plain_name(str(key)) for key in group["params"]] for group in run.groups]
    by_id = left.keys() <= {key for group in ids for key in group}
    keys = ids if by_id else [own or group for own, group in zip(names, ids)]
    states = [[left.pop(key, {}) for key in group] for group in keys]
    if any(left.values()):
        lost = next(key for key, state in left.items() if state)
        raise ValueError(f"the state of {lost!r} belongs to no parameter: give --names")
    return states


def _shape(state: Json) -> Size | None:
    if "row_var" in state and "col_var" in state:
        return Size([*state["row_var"].shape[:-1], *state["col_var"].shape[-1:]])
    arrays = (
        x for key, x in state.items() if key not in SCALARS and isinstance(x, Tensor)
    )
    return next((array.shape for array in arrays), None)


def _fits(run: Run, names: list[str], shapes: Shapes) -> bool:
    return len(names) == len(shapes) and all(
        name in run.model and shape in (None, run.model[name].shape)
        for name, shape in zip(names, shapes)
    )


def _in_model(run: Run, names: list[str] | None, shapes: Shapes) -> list[str] | None:
    """The model's names for these, which may be relative to one of its parts."""
    if names is None or all(name in run.model for name in names):
        return names
    names = [_WRAPPERS.sub("", name) for name in names]
    ends = (key for key in run.model if f".{key}".endswith(f".{names[0]}"))
    prefixes = (key.removesuffix(names[0]) for key in ends)
    options = ([prefix + name for name in names] for prefix in prefixes)
    fitting = [option for option in options if _fits(run, option, shapes)]
    return fitting[0] if len(fitting) == 1 else None


def _parameters(run: Run) -> list[str]:
    """The model's tensors that can be parameters, with tied ones only once."""
    first: dict[object, str] = {}
    for name, x in run.model.items():
        if x.is_floating_point() and not name.endswith(_BUFFERS):
            first.setdefault((x.data_ptr(), x.shape) if x.numel() else name, name)
    return list(first.values())


def _by_shape(run: Run, shapes: list[Shapes]) -> list[list[str]]:
    parameters = _parameters(run)
    by_shape = defaultdict(list)
    for name in parameters:
        by_shape[run.model[name].shape].append(name)
    known = [shape for group in shapes for shape in group if shape is not None]
    for shape in known:
        if len(by_shape[shape]) > 1:
            first, second = by_shape[shape][:2]
            raise Ambiguous(f"{first!r} and {second!r} have the same shape", False)
    taken = set(known)
    if len(taken) < len(known) or not all(by_shape[shape] for shape in known):
        raise ValueError("the shapes of the optimizer's state do not fit the model")
    rest = [name for name in parameters if run.model[name].shape not in taken]
    # Within one group, parameters that have no state have nothing to swap.
    unknown = [count for group in shapes if (count := group.count(None))]
    if unknown not in ([], [len(rest)]):
        raise Ambiguous("some have no state to tell them by", False)
    left = iter(rest)
    return [[next(left) if x is None else by_shape[x][0] for x in g] for g in shapes]


def _by_order(run: Run, shapes: list[Shapes], order: Order) -> list[list[str]]:
    """Succeeds only if there is just one way to pick each group from `order`."""
    usual = order.groups or []
    if len(usual) == len(shapes) and all(_fits(run, *x) for x in zip(usual, shapes)):
        return usual
    found: dict[int, list[str]] = {}
    left = order.names
    while len(found) < len(shapes):
        # Each group that is settled narrows the choice for the others.
        for index in (index for index in range(len(shapes)) if index not in found):
            earliest = _pick(run, shapes[index], left)
            latest = _pick(run, shapes[index][::-1], left[::-1])[::-1]
            if earliest == latest:
                found[index], taken = earliest, set(earliest)
                left = [name for name in left if name not in taken]
                break
        else:
            first, second = next(x for x in zip(earliest, latest) if x[0] != x[1])
            raise Ambiguous(f"one could be {first!r} or {second!r}", True)
    return [found[index] for index in range(len(shapes))]


def _pick(run: Run, shapes: Shapes, names: list[str]) -> list[str]:
    """For each shape in turn, the next name that fits it."""
    left, picked = iter(names), []
    for shape in shapes:
        name = next((name for name in left if _fits(run, [name], [shape])), None)
        if name is None:
            raise Ambiguous("their shapes are not in the model's order", True)
        picked.append(name)
    return picked
