"""A PyTorch run that takes a detour through fusestep ends as an unbroken one."""

import json

import pytest
import torch
from conversion.checkpoint import Checkpoint
from conversion.rules import STATE
from convert_checkpoint import from_torch, to_torch
from record_case import MUON, RULES, SCHEDULE_FREE, make_optimizer
from safetensors.torch import load_file, save_file
from support import ROOT, case_tensors, fusestep, manifest, resume

LEG = 5
FIXTURE = ROOT / "tests/fixtures/version-1.safetensors"
SHAPES = {"matrix": (3, 4), "bias": (5,), "late": (2,), "scalar": ()}
SETTINGS = [
    *((rule, {}) for rule in RULES),
    ("sgd", {"momentum": 0.9, "dampening": 0.3}),
    ("adam", {"weight_decay": 0.1}),
    ("adamw", {"amsgrad": True, "betas": (0.8, 0.9)}),
    ("nadam", {"momentum_decay": 0.5, "decoupled_weight_decay": True}),
    ("rmsprop", {"momentum": 0.5, "centered": True}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("radam", {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("adamax", {"weight_decay": 0.1}),
    ("adadelta", {"rho": 0.7, "eps": 0.01}),
    ("asgd", {"lambd": 0.5, "t0": 3}),
    ("rprop", {"etas": (0.4, 1.5), "step_sizes": (0.005, 0.05)}),
    ("adafactor", {"beta2_decay": -0.5, "eps": (0.3, 0.8), "weight_decay": 0.1}),
]
# Schedule-Free counts for whole groups and Muon takes only matrices, so they have
# tests of their own.
SETTINGS = [x for x in SETTINGS if x[0] not in (SCHEDULE_FREE, MUON)]


def random(seed):
    torch.manual_seed(seed)
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


def grads(step):
    """One tensor has no gradient, and so no state, until it is in fusestep."""
    return {name: x for name, x in random(step).items() if name != "late" or step > LEG}


def start(rule, options, params):
    first, *others = params.items()
    groups = [{"params": [first], "lr": 0.03}, {"params": others}]
    return make_optimizer(rule, groups, **{"lr": 0.01} | options)


def train(optimizer, params, steps):
    for step in steps:
        for name, param in params.items():
            param.grad = grads(step).get(name)
        optimizer.step()


def test_the_converter_knows_every_rule_of_the_recorder():
    assert STATE.keys() == RULES.keys()


@pytest.mark.parametrize(("rule", "options"), SETTINGS)
def test_a_detour_ends_as_the_unbroken_run(rule, options, tmp_path):
    checkpoint = tmp_path / "run.safetensors"
    expected, params = random(100), random(100)
    unbroken, optimizer = start(rule, options, expected), start(rule, options, params)
    train(unbroken, expected, range(3 * LEG))
    train(optimizer, params, range(LEG))

    from_torch({"model": params, "optimizer": optimizer.state_dict()}, None, checkpoint)
    assert manifest(checkpoint)["groups"][0]["rule"]["rule"] == rule
    tensors = case_tensors(params)
    tensors[0]["options"] = {"lr": 0.03}
    steps = [{"grads": grads(step)} for step in range(LEG, 2 * LEG)]
    case = {"optimizer": {"rule": rule, "lr": 0.01} | options, "tensors": tensors}
    resume(checkpoint, case | {"steps": steps})
    run = to_torch(checkpoint)

    params = run["model"]
    optimizer = start(rule, {}, params)
    optimizer.load_state_dict(run["optimizer"])
    train(optimizer, params, range(2 * LEG, 3 * LEG))
    for name, param in params.items():
        got = optimizer.state[param] | {"weights": param}
        want = unbroken.state[expected[name]] | {"weights": expected[name]}
        torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("rule", dict(SETTINGS))
def test_a_tensor_that_never_trained_has_no_state_on_either_side(rule, tmp_path):
    checkpoint = tmp_path / "run.safetensors"
    expected, params = random(100), random(100)
    options = dict(SETTINGS)[rule]
    unbroken, optimizer = start(rule, options, expected), start(rule, options, params)
    train(unbroken, expected, range(2 * LEG))
    train(optimizer, params, range(LEG))

    from_torch({"model": params, "optimizer": optimizer.state_dict()}, rule, checkpoint)
    late = {key for key in load_file(checkpoint) if key.endswith("/late")}
    assert late == {"weights/late", "step/late"}
    tensors = case_tensors(params)
    tensors[0]["options"] = {"lr": 0.03}
    case = {"optimizer": {"rule": rule, "lr": 0.01} | options, "tensors": tensors}
    resume(checkpoint, case | {"steps": [{"grads": grads(LEG)}]})
    assert late == {key for key in load_file(checkpoint) if key.endswith("/late")}

    run = to_torch(checkpoint)
    optimizer = start(rule, {}, run["model"])
    optimizer.load_state_dict(run["optimizer"])
    train(optimizer, run["model"], range(LEG + 1, 2 * LEG))
    torch.testing.assert_close(run["model"], expected, rtol=2e-6, atol=1e-6)


def test_version_1_is_read_as_the_library_reads_it(tmp_path):
    """Covers 8-bit state, master weights and averages, one rule at a time."""
    path, fixture = tmp_path / "run.safetensors", Checkpoint.read(FIXTURE)
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())
    arrays = fixture.arrays
    # An average that has not started, and a master weight that is out of date.
    arrays["average/amsgrad"][0, 0], arrays["master/amsgrad"][0, 0] = 0.0, 9.0
    stored = arrays["weights/amsgrad"][0, 0].float().view(torch.uint32).item()
    expected["average of amsgrad"][0] = expected["weights of amsgrad"][0] = stored
    for member in fixture.manifest["tensors"]:
        # The other groups stay, with other rules but no tensors.
        Checkpoint(fixture.manifest | {"tensors": [member]}, arrays).write(path)
        run, name = to_torch(path), member["name"]
        got = {"weights": run["model"][name], "average": run["average"][name]}
        got |= run["optimizer"]["state"][0]
        assert got.pop("step", 3) == expected[f"step of {name}"][0]
        for kind, array in got.items():
            bits = array.float().flatten().view(torch.uint32).tolist()
            assert bits == expected[f"{kind} of {name}"], (kind, name)

    run["average"][name][0, 0] = 0.0
    from_torch(run, "sgd", path)
    assert load_file(path)[f"average/{name}"][0, 0].signbit()


def test_a_file_that_python_saved_again_loads_and_a_changed_one_does_not(tmp_path):
    path, again = tmp_path / "run.safetensors", tmp_path / "again.safetensors"
    save_file(load_file(FIXTURE), again)
    assert fusestep("inspect", again)["parameters"] == 142

    params = random(0)
    run = {"model": params, "optimizer": start("adam", {}, params).state_dict()}
    from_torch(run, "adam", path)
    case = {"optimizer": {"rule": "adam"}, "tensors": case_tensors(params), "steps": []}
    resume(path, case)
    arrays = load_file(path)
    save_file(arrays, again)
    assert fusestep("inspect", again)["version"] == 2
    torch.testing.assert_close(to_torch(again)["model"], params, rtol=0, atol=0)
    save_file(arrays | {"weights/late": arrays["weights/late"] + 1}, again)
    with pytest.raises(ValueError, match="corrupted"):
        to_torch(again)
