"""Where `schedulefree.AdamWScheduleFree` keeps its state in another way than fusestep.

It counts for each group instead of each parameter, and its model holds either the
training or the evaluation weights, as the group's `train_mode` says.
"""

from record_case import Json
from torch import Tensor

# In fusestep a smaller `z` has not started, and stands for the weight.
_LEAST = 2.0**-120


def _step_weight(options: Json, step: int, lr_max: float) -> float:
    return float(step ** options["r"] * lr_max ** options["weight_lr_power"])


def own_state(group: Json, state: Json) -> Json:
    """A parameter's state as fusestep keeps it."""
    if "z" not in state:
        return state
    step, lr_max, z = group["k"], max(float(group["lr_max"]), 0), state["z"].float()
    weight = _step_weight(group, step, lr_max)
    return state | {
        "z": z.masked_fill(z.abs() < _LEAST, _LEAST),
        "step": step,
        "lr_max": lr_max,
        "averaged_steps": float(group["weight_sum"]) / weight if weight else 1.0,
    }


def group_counts(options: Json, step: int, state: dict[str, Tensor]) -> Json:
    """The other way round: what the group of a tensor with this state must hold."""
    if not step:
        return {"k": 0, "lr_max": -1.0, "weight_sum": 0.0}
    lr_max = float(state["lr_max"])
    weight_sum = float(state["averaged_steps"]) * _step_weight(options, step, lr_max)
    return {"k": step, "lr_max": lr_max, "weight_sum": weight_sum}


def torch_state(name: str, state: Json, weights: Tensor | None) -> Json:
    """A tensor's state without the counts, and with all of `z` started."""
    z = state["z"]
    if (waiting := z.abs() < _LEAST).any():
        if weights is None:
            raise ValueError(f"the checkpoint lacks the weights of {name!r}")
        z = z.where(~waiting, weights.float())
    return {"z": z, "exp_avg_sq": state["exp_avg_sq"]}


def to_training(group: Json, state: Json, weights: Tensor) -> Tensor:
    """The training weights, from those that a model holds beside `group`."""
    return _moved(group, state, weights, 1 - group["betas"][0])


def from_training(group: Json, state: Json, weights: Tensor) -> Tensor:
    """The weights that a model must hold beside `group`."""
    return _moved(group, state, weights, 1 - 1 / group["betas"][0])


def _moved(group: Json, state: Json, weights: Tensor, share: float) -> Tensor:
    if group["train_mode"] or "z" not in state:
        return weights
    z = state["z"].to(weights.device).float()
    return weights.float().lerp(z, share).to(weights.dtype)
