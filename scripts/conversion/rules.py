"""What the converter knows about each rule."""

import json
from dataclasses import dataclass, field

from record_case import RULES, Json, default_options, plain_option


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
    "adam": _ADAM,
    "adamw": _ADAM,
    "nadam": State({"exp_avg": None, "exp_avg_sq": None}, ("mu_product",)),
    "rmsprop": State(
        {"momentum_buffer": "momentum", "square_avg": None, "grad_avg": "centered"}
    ),
    "adagrad": State({"sum": None}, starts={"sum": "initial_accumulator_value"}),
}
SCALARS = {"step"}.union(*(state.scalars for state in STATE.values()))
# Older releases of PyTorch do not save these.
_NEWER_OPTIONS = {"decoupled_weight_decay", "maximize"}


def state_shapes(options: Json, shape: list[int]) -> dict[str, list[int]]:
    """The state that a rule with these options keeps for a parameter of `shape`."""
    state = STATE[options["rule"]]
    kept = (x for x, switch in state.arrays.items() if not switch or options[switch])
    return {name: shape for name in kept} | {name: [] for name in state.scalars}


def _missing_options(rule: str, group: Json) -> list[str]:
    return sorted(set(default_options(rule)) - set(group) - _NEWER_OPTIONS)


def rule_of(groups: list[Json]) -> str:
    """A state dict does not record its rule, but its options usually give it away."""
    rules = [rule for rule in RULES if not _missing_options(rule, groups[0])]
    decoupled = {group.get("decoupled_weight_decay") for group in groups}
    if rules == ["adam", "adamw"] and None not in decoupled:
        return "adamw" if decoupled == {True} else "adam"
    if not rules:
        raise ValueError(f"no rule has the options {sorted(groups[0])}")
    if len(rules) > 1:
        raise ValueError(f"the optimizer could be any of {rules}: give --rule")
    return rules[0]


def options_from_torch(rule: str, group: Json) -> Json:
    """A parameter group's options, as a checkpoint holds them."""
    if missing := _missing_options(rule, group):
        raise ValueError(f"the optimizer is not {rule}: it lacks {missing}")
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
    if options["rule"] not in RULES:
        raise ValueError(f"torch.optim has no {options['rule']}")
    return options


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
