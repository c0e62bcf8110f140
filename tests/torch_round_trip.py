#!/usr/bin/env python3
"""Check that a PyTorch run which takes a detour through fusestep ends as an unbroken one.

Usage: python tests/torch_round_trip.py path/to/fusestep [device]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import TestCase

import torch
from safetensors.torch import load_file
from torch import Tensor, optim

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "scripts"))
from convert_checkpoint import from_torch, to_torch, write_arrays
from record_case import RULES, Json

LEG = 5
SHAPES = {"matrix": (3, 4), "bias": (5,), "late": (2,), "scalar": ()}
SETTINGS: list[tuple[str, Json]] = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.3}),
    ("adam", {"weight_decay": 0.1}),
    ("adamw", {"amsgrad": True, "betas": (0.8, 0.9)}),
    ("rmsprop", {"momentum": 0.5, "centered": True}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
]
Params = dict[str, Tensor]


def random(seed: int) -> Params:
    torch.manual_seed(seed)
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


def grads(step: int) -> Params:
    """One tensor has no gradient, and so no state, until it is in fusestep."""
    return {name: x for name, x in random(step).items() if name != "late" or step > LEG}


def start(rule: str, options: Json, params: Params) -> optim.Optimizer:
    first, *others = params.items()
    groups: list[Json] = [{"params": [first], "lr": 0.03}, {"params": others}]
    arguments: Json = {"lr": 0.01} | options
    return RULES[rule](groups, **arguments)


def train(optimizer: optim.Optimizer, params: Params, steps: range) -> None:
    for step in steps:
        for name, param in params.items():
            param.grad = grads(step).get(name)
        optimizer.step()


def replay(rule: str, options: Json, steps: range, checkpoint: Path) -> None:
    tensors: list[Json] = [
        {"name": name, "shape": x.shape, "values": [0] * x.numel()}
        for name, x in random(0).items()
    ]
    tensors[0]["options"] = {"lr": 0.03}
    case = {
        "optimizer": {"rule": rule, "lr": 0.01} | options,
        "tensors": tensors,
        "steps": [{"grads": grads(step)} for step in steps],
    }
    path = checkpoint.with_suffix(".json")
    path.write_text(json.dumps(case, default=lambda x: x.flatten().tolist()))
    device = sys.argv[2] if len(sys.argv) > 2 else "auto"
    command = [sys.argv[1], "replay", str(path), "--device", device]
    command += ["--load", str(checkpoint), "--save", str(checkpoint)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def round_trip(rule: str, options: Json, checkpoint: Path) -> None:
    expected, params = random(100), random(100)
    unbroken, optimizer = start(rule, options, expected), start(rule, options, params)
    train(unbroken, expected, range(3 * LEG))
    train(optimizer, params, range(LEG))

    from_torch({"model": params, "optimizer": optimizer.state_dict()}, rule, checkpoint)
    replay(rule, options, range(LEG, 2 * LEG), checkpoint)
    run = to_torch(checkpoint)

    params = run["model"]
    optimizer = start(rule, {}, params)
    optimizer.load_state_dict(run["optimizer"])
    train(optimizer, params, range(2 * LEG, 3 * LEG))
    for name, param in params.items():
        got = optimizer.state[param] | {"weights": param}
        want = unbroken.state[expected[name]] | {"weights": expected[name]}
        torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-6)


def reads_the_fixture_as_the_library_does(checkpoint: Path) -> None:
    """Covers 8-bit state, master weights and averages, one rule at a time."""
    fixtures = HERE / "fixtures"
    expected = json.loads((fixtures / "version-1.json").read_text())
    arrays = load_file(fixtures / "version-1.safetensors")
    manifest = json.loads(arrays["manifest"].numpy().tobytes())
    # An average that has not started, and a master weight that is out of date.
    arrays["average/amsgrad"][0, 0], arrays["master/amsgrad"][0, 0] = 0.0, 9.0
    stored = arrays["weights/amsgrad"][0, 0].float().view(torch.uint32).item()
    expected["average of amsgrad"][0] = expected["weights of amsgrad"][0] = stored
    for member in manifest["tensors"]:
        # The other groups stay, with other rules but no tensors.
        alone = manifest | {"tensors": [member]}
        text = bytearray(json.dumps(alone), "ascii")
        arrays["manifest"] = torch.frombuffer(text, dtype=torch.uint8)
        write_arrays(checkpoint, arrays)
        run, name = to_torch(checkpoint), member["name"]
        got = run["optimizer"]["state"][0]
        got |= {"weights": run["model"][name], "average": run["average"][name]}
        assert got.pop("step", 3) == expected[f"step of {name}"][0]
        for kind, array in got.items():
            bits = array.float().flatten().view(torch.uint32).tolist()
            assert bits == expected[f"{kind} of {name}"], (kind, name)

    run["average"][name][0, 0] = 0.0
    from_torch(run, "sgd", checkpoint)
    assert load_file(checkpoint)[f"average/{name}"][0, 0].signbit()


def refuses_wrong_names_and_values(checkpoint: Path) -> None:
    model = {name: torch.zeros(2) for name in ("frozen", "a", "b")}
    optimizer = optim.Adam([model["a"], model["b"]])
    run = {"model": model, "optimizer": optimizer.state_dict()}
    for names in (["frozen", "a", "b"], ["a", "a"], ["a"]):
        with TestCase().assertRaisesRegex(ValueError, "one name for each of the 2"):
            from_torch(run, "adam", checkpoint, names)
    model["b"][1] = torch.nan
    with TestCase().assertRaisesRegex(ValueError, "'b' has .* in its weights"):
        from_torch(run, "adam", checkpoint, ["a", "b"])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "run.safetensors")
        reads_the_fixture_as_the_library_does(checkpoint)
        refuses_wrong_names_and_values(checkpoint)
        for rule, options in SETTINGS:
            round_trip(rule, options, checkpoint)
            print("matches:", rule, options)


if __name__ == "__main__":
    main()
