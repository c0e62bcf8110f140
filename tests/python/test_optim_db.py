"""Every configuration in PyTorch's own table of optimizer tests passes or is refused."""

import json
import subprocess

import pytest
import torch
from record_case import (
    MUON,
    RULES,
    SCHEDULE_FREE,
    Recorder,
    default_options,
    plain_option,
)
from support import FUSESTEP, fusestep
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

# Muon takes only matrices, and PyTorch iterates it in bf16.
NAMES = {cls: name for name, cls in RULES.items() if name not in (MUON, SCHEDULE_FREE)}
TABLE = [info for info in optim_db if info.optim_cls in NAMES]
SHAPES = [(5, 12), (2, 3, 4), (19,), ()]


def mathematical(rule, options):
    known = default_options(rule)
    return {key: plain_option(x) for key, x in options.items() if key in known}


@pytest.mark.parametrize("info", TABLE, ids=lambda info: NAMES[info.optim_cls])
def test_every_configuration_replays(info, tmp_path):
    # The inputs for CUDA include those for the CPU. They share one case, to save time.
    rule, optimizers, params = NAMES[info.optim_cls], [], {}
    torch.manual_seed(0)
    for index, given in enumerate(info.optim_inputs_func(device="cuda")):
        own = {f"{index} {given.desc} {x}": torch.randn(x).double() for x in SHAPES}
        params |= {name: x.requires_grad_() for name, x in own.items()}
        optimizers.append(RULES[rule](own.values(), **mathematical(rule, given.kwargs)))
    recorder = Recorder(optimizers, params.items())
    for _ in range(20):
        for param in params.values():
            param.grad = torch.randn(param.shape).double()
        recorder.record_step()
        for optimizer in optimizers:
            optimizer.step()
    recorder.save(tmp_path / "case.json")
    for device in ("cpu", "software"):
        assert fusestep("replay", tmp_path / "case.json", "--device", device)["passed"]


@pytest.mark.parametrize("info", TABLE, ids=lambda info: NAMES[info.optim_cls])
def test_every_option_out_of_range_is_refused(info, tmp_path):
    rule, refused = NAMES[info.optim_cls], 0
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = error.optimizer_error_input
        # The others are about Python's types and PyTorch's switches.
        is_about_range = (
            error.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR
            and given.params is None
            and given.kwargs.keys() <= default_options(rule).keys()
            and "Tensor" not in error.error_regex
            and "floats" not in error.error_regex
        )
        if is_about_range:
            options = {"rule": rule} | mathematical(rule, given.kwargs)
            case = {"optimizer": options, "tensors": [{"name": "w", "values": [1]}]}
            (tmp_path / "case.json").write_text(json.dumps(case | {"steps": []}))
            command = [FUSESTEP, "replay", tmp_path / "case.json", "--device", "cpu"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode == 2, given.desc
            assert any(key in done.stderr for key in given.kwargs), done.stderr
            refused += 1
    assert refused > 0
