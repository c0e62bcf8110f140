"""Runs the `fusestep` command, and reads what the converter writes."""

import json
import os
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
FUSESTEP = os.environ.get("FUSESTEP", ROOT / "target/debug/fusestep")


def fusestep(*arguments):
    command = [FUSESTEP, *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def resume(checkpoint, case, device="cpu"):
    """Runs a case's steps from a checkpoint, and saves the result in its place."""

    def numbers(tensor):
        return [x if abs(x) < torch.inf else "inf" for x in tensor.flatten().tolist()]

    path = checkpoint.with_suffix(".json")
    path.write_text(json.dumps(case, default=numbers))
    files = ["--load", checkpoint, "--save", checkpoint]
    return fusestep("replay", path, "--device", device, *files)


def case_tensors(params):
    """Their values come from the checkpoint."""
    return [
        {"name": name, "shape": x.shape, "values": [0] * x.numel()}
        for name, x in params.items()
    ]


def manifest(checkpoint):
    return json.loads(load_file(checkpoint)["manifest"].numpy().tobytes())


def train(optimizer, params, steps, scheduler=None):
    """Gives every parameter that requires one a seeded gradient."""
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            grad = torch.randn_like(param)
            param.grad = grad if param.requires_grad else None
        optimizer.step()
        if scheduler:
            scheduler.step()
