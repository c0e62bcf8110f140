#!/usr/bin/env python3
"""Rewrite tests/fixtures/stages.safetensors: the run of examples/stages, shortened, in PyTorch.

It runs in float64, and steps with gradients that f32 holds exactly.
"""

import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

STEPS = 12


def scattered(rows: int, columns: int, seed: float) -> Tensor:
    index = torch.arange(1, rows * columns + 1, dtype=torch.float64)
    return (0.5 * torch.sin(seed * index**2)).float().double().reshape(rows, columns)


def main() -> None:
    inputs = scattered(128, 4, 1.0)
    wanted = 4 * inputs[:, 0] * inputs[:, 1] + inputs[:, 2]
    body, head = scattered(16, 4, 2.0), torch.zeros(1, 16, dtype=torch.float64)
    down, up = scattered(2, 4, 3.0), torch.zeros(16, 2, dtype=torch.float64)
    model = {
        "body.weight": body,
        "head.weight": head,
        "adapter.down": down,
        "adapter.up": up,
    }
    for weights in model.values():
        weights.requires_grad_()

    optimizer = torch.optim.AdamW([{"params": [head], "peak": 0.02}])
    recorded = {}
    for step in range(STEPS):
        if step == STEPS // 3:
            optimizer.add_param_group(
                {"params": [down, up], "peak": 0.01, "weight_decay": 0.0}
            )
        if step == 2 * STEPS // 3:
            optimizer.add_param_group({"params": [body], "peak": 0.02 * 0.25})
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * (
                0.1 + 0.45 * (1 + math.cos(math.pi * step / STEPS))
            )

        hidden = torch.nn.functional.softsign(inputs @ (body + up @ down).T + 0.5)
        loss = ((hidden @ head.T)[:, 0] - wanted).square().mean()
        grads = torch.autograd.grad(loss, list(model.values()))
        for (name, weights), grad in zip(model.items(), grads, strict=True):
            recorded[f"grad/{step}/{name}"] = grad
            weights.grad = grad.float().double()
        trained = [
            weights for group in optimizer.param_groups for weights in group["params"]
        ]
        torch.nn.utils.clip_grad_norm_(trained, 0.1)
        optimizer.step()

    for name, weights in model.items():
        arrays = {"weights": weights, **optimizer.state[weights]}
        recorded.update({f"{array}/{name}": values for array, values in arrays.items()})
    save_file(
        {key: values.detach().float().contiguous() for key, values in recorded.items()},
        Path(__file__).resolve().parents[1] / "fixtures" / "stages.safetensors",
        metadata={"torch": str(torch.__version__)},
    )


if __name__ == "__main__":
    main()
