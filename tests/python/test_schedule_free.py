"""Schedule-Free follows its authors' package, in either of that package's modes."""

import pytest
import torch
from convert_checkpoint import from_torch, load_into, to_torch
from record_case import SCHEDULE_FREE, Recorder, make_optimizer
from support import case_tensors, fusestep, resume, train
from torch import nn

SETTINGS = [
    {"lr": 0.1},
    {"lr": 0.1, "warmup_steps": 7, "r": 0.5, "weight_lr_power": 1, "weight_decay": 0.2},
]


def run_for(steps, options):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    model.unused = nn.Parameter(torch.ones(4), requires_grad=False)
    optimizer = make_optimizer(SCHEDULE_FREE, model.named_parameters(), **options)
    train(optimizer, list(model.parameters()), range(steps))
    return model, optimizer


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("options", SETTINGS)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_detour_ends_as_the_unbroken_run(mode, options, tmp_path):
    path = tmp_path / "run.safetensors"
    model, optimizer = run_for(5, options)
    getattr(optimizer, mode)()
    run = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    from_torch(run, None, path)
    steps = []
    for step in range(5, 10):
        torch.manual_seed(step)
        grads = {name: torch.randn_like(x) for name, x in model.named_parameters()}
        steps.append({"grads": {name: grads[name] for name in ("weight", "bias")}})
    case = {"optimizer": {"rule": SCHEDULE_FREE} | options, "steps": steps}
    resume(path, case | {"tensors": case_tensors(model.state_dict())})

    halfway, its_optimizer = run_for(10, options)
    its_optimizer.eval()
    run = to_torch(path)
    assert_close(run["model"], dict(halfway.state_dict()))
    assert not run["optimizer"]["param_groups"][0]["train_mode"]

    load_into(path, model, optimizer)
    assert optimizer.param_groups[0]["train_mode"] == (mode == "train")
    optimizer.train()
    train(optimizer, list(model.parameters()), range(10, 15))
    expected, unbroken = run_for(15, options)
    assert_close(model.state_dict(), expected.state_dict())
    assert_close(optimizer.state[model.bias], unbroken.state[expected.bias])


def test_tensors_with_different_counts_do_not_share_a_group(tmp_path):
    path = tmp_path / "run.safetensors"
    model, optimizer = run_for(2, {})
    run = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    from_torch(run, None, path)
    case = {
        "optimizer": {"rule": SCHEDULE_FREE},
        "steps": [{"grads": {"bias": [1, 2]}}],
    }
    resume(path, case | {"tensors": case_tensors(model.state_dict())})
    groups = to_torch(path)["optimizer"]["param_groups"]
    assert [(x["param_names"][0], x["k"]) for x in groups] == [
        ("weight", 2),
        ("bias", 3),
    ]
    with pytest.raises(ValueError, match="share a group.*'k'"):
        load_into(path, model, optimizer)


@pytest.mark.parametrize("options", SETTINGS)
def test_a_recorded_run_replays_and_needs_the_training_weights(options, tmp_path):
    model, optimizer = run_for(0, options)
    recorder = Recorder(optimizer, model.double().named_parameters())
    for _ in range(300):
        for param in (model.weight, model.bias):
            param.grad = torch.randn(param.shape).double()
        recorder.record_step()
        optimizer.step()
    recorder.save(tmp_path / "case.json")
    assert fusestep("replay", tmp_path / "case.json", "--device", "cpu")["passed"]
    optimizer.eval()
    with pytest.raises(ValueError, match="training weights"):
        recorder.case()
