"""Muon is recorded and converted, as closely as PyTorch's bf16 iteration allows."""

import pytest
import torch
from convert_checkpoint import from_torch, to_torch
from record_case import Recorder
from support import case_tensors, fusestep, resume, train
from torch import optim

LR = 0.02
# What the manual advises for each step.
ERROR = 0.05 * LR
OPTIONS = {"lr": LR, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"}


def matrices():
    torch.manual_seed(100)
    shapes = {"tall": (24, 8), "wide": (6, 20)}
    return {name: torch.randn(x).requires_grad_() for name, x in shapes.items()}


def test_a_split_run_replays_with_a_tolerance(tmp_path):
    params, bias = matrices(), torch.ones(5, requires_grad=True)
    optimizers = [optim.Muon(params.values(), lr=LR), optim.AdamW([bias], lr=LR)]
    params["bias"] = bias
    recorder = Recorder(optimizers, params.items())
    for _ in range(5):
        for param in params.values():
            param.grad = torch.randn_like(param)
        recorder.record_step()
        for optimizer in optimizers:
            optimizer.step()
    case = tmp_path / "case.json"
    with pytest.raises(ValueError, match="give a tolerance"):
        recorder.save(case)
    recorder.save(case, tolerance={"rel": 0, "abs": 5 * ERROR})
    assert fusestep("replay", case, "--device", "cpu")["passed"]


def test_a_detour_ends_as_the_unbroken_run(tmp_path):
    checkpoint, expected, params = tmp_path / "run.safetensors", matrices(), matrices()
    unbroken, optimizer = (optim.Muon(x.items(), **OPTIONS) for x in (expected, params))
    train(unbroken, expected.values(), range(3))
    train(optimizer, params.values(), range(3))
    from_torch({"model": params, "optimizer": optimizer.state_dict()}, None, checkpoint)

    train(unbroken, expected.values(), [3])
    steps = [{"grads": {name: x.grad for name, x in expected.items()}}]
    case = {"optimizer": {"rule": "muon"} | OPTIONS, "tensors": case_tensors(params)}
    resume(checkpoint, case | {"steps": steps})
    run = to_torch(checkpoint)

    params = {name: x.requires_grad_() for name, x in run["model"].items()}
    optimizer = optim.Muon(params.items())
    optimizer.load_state_dict(run["optimizer"])
    train(unbroken, expected.values(), range(4, 6))
    train(optimizer, params.values(), range(4, 6))
    torch.testing.assert_close(params, expected, rtol=0, atol=ERROR)
    for name, param in params.items():
        torch.testing.assert_close(
            optimizer.state[param], unbroken.state[expected[name]]
        )


def test_a_tensor_of_three_dimensions_has_no_way_back(tmp_path):
    checkpoint, case = tmp_path / "run.safetensors", tmp_path / "case.json"
    case.write_text(
        '{"optimizer": {"rule": "muon"}, "steps": [],'
        ' "tensors": [{"name": "filter", "shape": [1, 1, 2], "values": [1, 2]}]}'
    )
    fusestep("replay", case, "--device", "cpu", "--save", checkpoint)
    with pytest.raises(ValueError, match="'filter' has more dimensions"):
        to_torch(checkpoint)
