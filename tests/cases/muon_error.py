#!/usr/bin/env python3
"""Measure how far Muon's first step is from the same iteration in f64, beside PyTorch's."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

SHAPES = ((64, 64), (512, 128), (768, 3072))


def gradients(rows: int, columns: int) -> dict[str, Tensor]:
    def of_rank(rank: int) -> Tensor:
        return torch.randn(rows, rank) @ torch.randn(rank, columns)

    return {
        "Gaussian": torch.randn(rows, columns),
        "rank 8": of_rank(8),
        "rank 1": of_rank(1),
        "constant": torch.full((rows, columns), 0.3),
    }


def exact_step(grad: Tensor) -> Tensor:
    rows, columns = grad.shape
    x = grad.double() / grad.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    step: Tensor = -(max(1, rows / columns) ** 0.5) * x
    return step


def pytorch_step(grad: Tensor) -> Tensor:
    weights = torch.zeros_like(grad)
    weights.grad = grad.clone()
    torch.optim.Muon([weights], lr=1).step()
    return weights


def our_step(grad: Tensor, binary: str, device: str) -> Tensor:
    case = {
        "optimizer": {"rule": "muon", "lr": 1},
        "tensors": [{"name": "w", "shape": grad.shape, "values": [0] * grad.numel()}],
        "steps": [{"grads": {"w": grad.flatten().tolist()}}],
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.json")
        path.write_text(json.dumps(case))
        command = [binary, "replay", "--json", "--device", device, str(path)]
        output = subprocess.check_output(command)
    return torch.tensor(json.loads(output)["params"]["w"]).view_as(grad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="a release build of fusestep")
    parser.add_argument("--devices", nargs="+", default=["cpu", "software"])
    args = parser.parse_args()
    torch.manual_seed(0)
    print("shape", "gradient", *args.devices, "PyTorch", sep="\t")
    for shape in SHAPES:
        for name, grad in gradients(*shape).items():
            steps = [our_step(grad, args.binary, device) for device in args.devices]
            exact = exact_step(grad)
            errors = [
                (x - exact).norm() / exact.norm() for x in (*steps, pytorch_step(grad))
            ]
            print(shape, name, *(f"{error:.1e}" for error in errors), sep="\t")


if __name__ == "__main__":
    main()
