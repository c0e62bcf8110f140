#!/usr/bin/env python3
"""Measure PyTorch's f32 error against its f64 run, the yardstick of `fusestep verify`.

The error of an array is max|f32 - f64| / max|f64|, printed in units of 2^-24.
Weights and each step's fresh gradients are uniform in [-1, 1).
"""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from record_case import MUON, RULES, Json, state_arrays

ELEMENTS = 4099
RATE = 0.01
CHECKPOINTS = (1, 10, 20, 100, 1000)
COMMON = {"weight_decay": 0.1, "maximize": True}
# SGD appears twice because Nesterov and dampening exclude each other.
ALL_OPTIONS: list[tuple[str, str, Json]] = [
    ("sgd", "all, nesterov", {"momentum": 0.9, "nesterov": True}),
    ("sgd", "all, dampening", {"momentum": 0.9, "dampening": 0.1}),
    ("adam", "all", {"amsgrad": True}),
    ("adamw", "all", {"amsgrad": True}),
    ("rmsprop", "all", {"momentum": 0.9, "centered": True}),
    ("adagrad", "all", {"lr_decay": 0.01, "initial_accumulator_value": 0.1}),
]


def uniform() -> Tensor:
    return torch.rand(ELEMENTS) * 2 - 1


def errors(rule: str, options: Json, seed: int) -> dict[str, list[float]]:
    """Each array's error at each checkpoint."""
    torch.manual_seed(seed)
    single = uniform()
    params = (single, single.double())
    options = options | {"lr": RATE}
    optimizer = RULES[rule](params, **options)
    found = defaultdict(list)
    for step in range(1, CHECKPOINTS[-1] + 1):
        grad = uniform()
        for param in params:
            param.grad = grad.to(param.dtype)
        optimizer.step()
        if step in CHECKPOINTS:
            got, exact = ({"weights": p} | state_arrays(optimizer, p) for p in params)
            for name, reference in exact.items():
                error = (got[name] - reference).abs().max() / reference.abs().max()
                found[name].append(error.item() * 2**24)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="runs to take a median of")
    seeds = parser.parse_args().seeds
    if seeds < 1:
        parser.error("--seeds must be at least 1")
    print(f"PyTorch {torch.__version__}, median of {seeds} seeds, after N steps:\n")
    print("| rule | options | array |", " | ".join(map(str, CHECKPOINTS)), "|")
    print("| --- | --- | --- |" + " ---: |" * len(CHECKPOINTS))
    # Muon iterates in bf16, whatever the dtype of its weights.
    for rule in (rule for rule in RULES if rule != MUON):
        variants: dict[str, Json] = {"defaults": {}}
        variants |= {name: COMMON | own for of, name, own in ALL_OPTIONS if of == rule}
        for label, options in variants.items():
            runs = [errors(rule, options, seed) for seed in range(seeds)]
            for array in runs[0]:
                columns = zip(*(run[array] for run in runs))
                cells = " | ".join(f"{statistics.median(x):.1f}" for x in columns)
                print(f"| {rule} | {label} | {array} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
