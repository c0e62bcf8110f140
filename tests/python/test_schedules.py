"""Every step's rate is the one that PyTorch's or transformers' own scheduler gives."""

import json

import pytest
import torch
import transformers
from convert_checkpoint import from_torch, to_torch
from support import case_tensors, fusestep, resume
from torch import nn, optim
from torch.optim import lr_scheduler

RATE, STEPS, WARMUP = 0.5, 40, 6
REST = STEPS - WARMUP


def segment(curve, steps, start, end=None, **more):
    keys = {"steps": steps, "from": start, "to": end} | more
    return {curve: {key: x for key, x in keys.items() if x is not None}}


def constant(steps, factor):
    return {"constant": {"steps": steps, "factor": factor}}


def schedule(*segments, **restarts):
    return {"segments": segments} | ({"restarts": restarts} if restarts else {})


def trainers(name, **options):
    return lambda x: transformers.get_scheduler(name, x, WARMUP, STEPS, options)


def wsd(curve, name):
    options = {"warmup_type": name, "decay_type": name, "min_lr_ratio": 0.1}
    return trainers("warmup_stable_decay", num_decay_steps=10, **options), schedule(
        segment(curve, WARMUP, 0.1, 1),
        constant(REST - 10, 1),
        segment(curve, 10, 1, 0.1),
    )


RISE = segment("linear", WARMUP, 0, 1)
PAIRS = {
    "constant_with_warmup": (trainers("constant_with_warmup"), schedule(RISE)),
    "linear": (trainers("linear"), schedule(RISE, segment("linear", REST, 1, 0))),
    "cosine": (trainers("cosine"), schedule(RISE, segment("cosine", REST, 1, 0))),
    "cosine_with_min_lr": (
        trainers("cosine_with_min_lr", min_lr_rate=0.2),
        schedule(RISE, segment("cosine", REST, 1, 0.2)),
    ),
    "cosine_with_restarts": (
        trainers("cosine_with_restarts", num_cycles=2),
        schedule(RISE, segment("cosine", REST // 2, 1, 0), first_segment=1, cycles=2),
    ),
    "polynomial": (
        trainers("polynomial", lr_end=0.01, power=2.5),
        schedule(RISE, segment("polynomial", REST, 1, 0.01 / RATE, power=2.5)),
    ),
    "inverse_sqrt": (
        trainers("inverse_sqrt"),
        schedule(RISE, segment("inverse_sqrt", None, 1, timescale=WARMUP)),
    ),
    "wsd-linear": wsd("linear", "linear"),
    "wsd-cosine": wsd("cosine", "cosine"),
    "wsd-sqrt": wsd("sqrt", "1-sqrt"),
    "StepLR": (
        lambda x: lr_scheduler.StepLR(x, 7, 0.3),
        schedule(constant(7, 1), gamma=0.3),
    ),
    "MultiStepLR": (
        lambda x: lr_scheduler.MultiStepLR(x, [5, 20], 0.1),
        schedule(constant(5, 1), constant(15, 0.1), constant(0, 0.01)),
    ),
    "ConstantLR": (
        lambda x: lr_scheduler.ConstantLR(x, 0.25, 9),
        schedule(constant(9, 0.25), constant(0, 1)),
    ),
    "LinearLR": (
        lambda x: lr_scheduler.LinearLR(x, 0.25, 0.75, 9),
        schedule(segment("linear", 9, 0.25, 0.75)),
    ),
    "ExponentialLR": (
        lambda x: lr_scheduler.ExponentialLR(x, 0.9),
        schedule(segment("exponential", None, 1, gamma=0.9)),
    ),
    "PolynomialLR": (
        lambda x: lr_scheduler.PolynomialLR(x, 30, 0.9),
        schedule(segment("polynomial", 30, 1, 0, power=0.9)),
    ),
    "CosineAnnealingWarmRestarts": (
        lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 3, 2, 0.05),
        schedule(segment("cosine", 3, 1, 0.05 / RATE), stretch=2),
    ),
    "CyclicLR": (
        lambda x: lr_scheduler.CyclicLR(x, RATE, 4 * RATE, 3, 5, cycle_momentum=False),
        schedule(segment("linear", 3, 1, 4), segment("linear", 5, 4, 1), stretch=1),
    ),
    "OneCycleLR": (
        lambda x: lr_scheduler.OneCycleLR(x, 25 * RATE, 50, cycle_momentum=False),
        schedule(segment("cosine", 14, 1, 25), segment("cosine", 35, 25, 1e-4)),
    ),
}
# PyTorch's one cycle ends with an error, and transformers' cosine climbs again.
LENGTHS = {"OneCycleLR": 49, "cosine": STEPS + 1, "cosine_with_min_lr": STEPS + 1}


def run_for(steps, name):
    """Gives the run's parts, and the rate of each step."""
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters(), RATE)
    scheduler, rates = PAIRS[name][0](optimizer), []
    for _ in range(steps):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, rates


@pytest.mark.parametrize("device", ["cpu", "software"])
@pytest.mark.parametrize("name", PAIRS)
def test_every_rate_is_the_schedulers(name, device, tmp_path):
    _, rates = run_for(LENGTHS.get(name, STEPS + 5), name)
    # Each step moves one weight of its own, from zero to its rate.
    case = {
        "optimizer": {"rule": "sgd", "lr": RATE},
        "schedule": PAIRS[name][1],
        "tensors": [{"name": "w", "values": [0] * len(rates)}],
        "steps": [{"grads": {"w": x}} for x in (-torch.eye(len(rates))).tolist()],
        "expect": {"w": rates},
        "tolerance": {"rel": 2e-6, "abs": 1e-12},
    }
    path = tmp_path / "case.json"
    path.write_text(json.dumps(case))
    assert fusestep("replay", path, "--device", device)["checked"] == len(rates)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(("leaves", "returns"), [(0, 3), (2, 25)])
def test_a_moved_run_stays_on_its_schedule(name, leaves, returns, tmp_path):
    parts, _ = run_for(leaves, name)
    _, rates = run_for(returns + 1, name)
    path = tmp_path / "run.safetensors"
    from_torch({key: part.state_dict() for key, part in parts.items()}, None, path)
    case = {
        "optimizer": {"rule": "sgd", "lr": RATE},
        "schedule": PAIRS[name][1],
        "tensors": case_tensors(parts["model"].state_dict()),
        "steps": [{"repeat": returns - leaves}],
    }
    assert resume(path, case)["report"]["lr"] == pytest.approx(rates[-2])
    [group] = to_torch(path)["optimizer"]["param_groups"]
    assert (group["lr"], group["initial_lr"]) == pytest.approx((rates[-1], RATE))
