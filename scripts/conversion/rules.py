"""What the converter knows about each rule."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from record_case import MUON, RULES, SCHEDULE_FREE, Json, default_options, plain_option


@dataclass(frozen=True)
class State:
    """What a rule keeps for each parameter."""

    # Each array's name, with the option that switches it on if there is one.
    arrays: dict[str, str | None]
    # The names of its running scalars.
    scalars: tuple[str, ...] = ()
    # For state that PyTorch makes before the first step, the option that gives its start.
    starts: dict[str, str] = field(default_factory=dict)
    counts_steps: bool = True


_ADAM = State({"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"})
STATE = {
    "sgd": State({"momentum_buffer": "momentum"}, counts_steps=False),
    MUON: State({"momentum_buffer": None}, counts_steps=False),
    "adam": _ADAM,
    "adamw": _ADAM,
    "nadam": State({"exp_avg": None, "exp_avg_sq": None}, ("mu_product",)),
    "radam": State({"exp_avg": None, "exp_avg_sq": None}),
    "adamax": State({"exp_avg": None, "exp_inf": None}),
    "rmsprop": State(
        {"momentum_buffer": "momentum", "square_avg": None, "grad_avg": "centered"}
    ),
    "adagrad": State({"sum": None}, starts={"sum": "initial_accumulator_value"}),
    "adadelta": State({"square_avg": None, "acc_delta": None}),
    "asgd": State({"ax": None}, ("eta", "mu")),
    "rprop": State({"prev": None, "step_size": None}),
    "adafactor": State({"variance": None}),
    SCHEDULE_FREE: State({"exp_avg_sq": None, "z": None}, ("lr_max", "averaged_steps")),
}
SCALARS = {"step"}.union(*(state.scalars for state in STATE.values()))
# Older releases of PyTorch do not save these.
_NEWER_OPTIONS = {"decoupled_weight_decay", "maximize"}


def state_shapes(options: Json, shape: list[int]) -> dict[str, list[int]]:
    """The state that a rule with these options keeps for a parameter of `shape`."""
    state = STATE[options["rule"]]
    if options["rule"] == "adafactor" and len(shape) > 1 and all(shape):
        *stack, rows, columns = shape
        return {"row_var": [*stack, rows, 1], "col_var": [*stack, 1, columns]}
    kept = (x for x, switch in state.arrays.items() if not switch or options[switch])
    return {name: shape for name in kept} | {name: [] for name in state.scalars}


def _needed_options(rule: str) -> set[str]:
    return set(default_options(rule)) - _NEWER_OPTIONS


def _fitting_rules(group: Json) -> list[str]:
    """One rule's options may be among another's, so the fullest matches count."""
    fitting = {x: _needed_options(x) for x in RULES if _needed_options(x) <= set(group)}
    # These two differ only in an option that older releases do not save.
    if "decoupled_weight_decay" in group:
        fitting.pop("adamax", None)
    return [
        x for x, own in fitting.items() if not any(own < y for y in fitting.values())
    ]


def rule_of(groups: list[Json], states: Iterable[Json]) -> str:
    """A state dict does not record its rule, but its options usually give it away."""
    if "train_mode" in groups[0]:
        _check_installed(SCHEDULE_FREE)
    if "ns_steps" in groups[0]:
        _check_installed(MUON)
    rules = _fitting_rules(groups[0])
    decoupled = {group.get("decoupled_weight_decay") for group in groups}
    if rules == ["adam", "adamw"] and None not in decoupled:
        return "adamw" if decoupled == {True} else "adam"
    if rules == ["radam", "adamax"] and (held := set().union(*states)):
        return "adamax" if "exp_inf" in held else "radam"
    if not rules:
        raise ValueError(f"no rule has the options {sorted(groups[0])}")
    if len(rules) > 1:
        raise ValueError(f"the optimizer could be any of {rules}: give --rule")
    return rules[0]


def options_from_torch(rule: str, group: Json) -> Json:
    """A parameter group's options, as a checkpoint holds them."""
    if missing := sorted(_needed_options(rule) - set(group)):
        raise ValueError(f"the optimizer is not {rule}: it lacks {missing}")
    if rule not in (others := _fitting_rules(group)):
        raise ValueError(f"the optimizer is {others[0]}, not {rule}")
    if rule == "adamw" and not group.get("decoupled_weight_decay", True):
        raise ValueError("the optimizer is adam, not adamw")
    defaults = default_options(rule)
    options = {key: plain_option(group.get(key, x)) for key, x in defaults.items()}
    return {"rule": rule} | options


def options_for_torch(options: Json) -> Json:
    """A checkpoint's options, for the rule of `torch.optim` that does the same."""
    options = with_tuples(options)
    if options["rule"] == "momentum":
        beta = options.pop("beta")
        return options | {"rule": "sgd", "momentum": beta, "dampening": beta}
    _check_installed(options["rule"])
    if options.pop("row_moments", False):
        raise ValueError("torch.optim has no Adam with row_moments")
    if options["rule"] == SCHEDULE_FREE and options.pop("maximize", False):
        raise ValueError("schedulefree has no maximize")
    return options


def _check_installed(rule: str) -> None:
    if rule == SCHEDULE_FREE and rule not in RULES:
        raise ValueError(f"{rule} needs the package schedulefree")
    if rule not in RULES:
        raise ValueError(f"torch.optim has no {rule}")


def with_tuples(options: Json) -> Json:
    """JSON turns PyTorch's tuples into lists."""
    return {key: tuple(x) if isinstance(x, list) else x for key, x in options.items()}


def json_options(group: Json) -> Json:
    """All of a group's options that JSON can hold, whether or not a rule has them."""
    kept = {}
    for key in group.keys() - {"params", "param_names"}:
        try:
            kept[key] = json.loads(
                json.dumps(plain_option(group[key]), allow_nan=False)
            )
        except (TypeError, ValueError, RuntimeError):
            continue
    return dict(sorted(kept.items()))
