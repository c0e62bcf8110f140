"""Recorded runs replay."""

import pytest
import torch
from record_case import Recorder
from support import fusestep
from torch import optim


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_warm_up_from_zero_keeps_the_groups_rates_and_a_scalar_its_shape(
    by_hand, tmp_path
):
    torch.manual_seed(0)
    shapes, rates = {"scalar": (), "vector": (1,)}, (0.1, 0.02)
    params = {
        name: torch.randn(x).double().requires_grad_() for name, x in shapes.items()
    }
    groups = [{"params": [x], "lr": lr} for x, lr in zip(params.values(), rates)]
    optimizer = optim.AdamW(groups)
    factors = [0, 0, 0.5, 1, 0.5, 0, 0.25]
    if not by_hand:
        optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    recorder = None
    for factor in factors:
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate * factor
            group["params"][0].grad = torch.randn_like(group["params"][0])
        recorder = recorder or Recorder(optimizer, params.items())
        recorder.record_step()
        optimizer.step()
    case, checkpoint = tmp_path / "case.json", tmp_path / "run.safetensors"
    recorder.save(case)

    assert (
        fusestep("replay", case, "--device", "cpu", "--save", checkpoint)["checked"]
        == 6
    )
    assert [x["shape"] for x in fusestep("inspect", checkpoint)["tensors"]] == [[], [1]]
