#!/usr/bin/env python3
"""Time fusestep beside PyTorch on the same workloads, and print the ratios.

The two sides take turns over several rounds, and every time is the median of
that side's best round. A speed-up above 1 means that fusestep is faster.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, optim

Json = dict[str, Any]

MANIFEST = Path(__file__).resolve().parents[2] / "Cargo.toml"
MAX_NORM, LOSS_SCALE = 1, 1024
ROWS, ROW_LEN, ACTIVE_ROWS = 1_000_000, 48, 0.1
COPY_BYTES = 1 << 29  # Well past any cache.
MIN_SAMPLES = 3
OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
}


@dataclass
class Timed:
    """Work to time, and what must precede each run of it outside the timing."""

    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None


def random_params(
    sizes: list[int], dtype: torch.dtype = torch.float32
) -> tuple[list[Tensor], list[Tensor]]:
    params = [torch.empty(size, dtype=dtype).uniform_(-1, 1) for size in sizes]
    grads = [torch.empty_like(param).uniform_(-1, 1) for param in params]
    for param, grad in zip(params, grads):
        param.grad = grad
    return params, grads


def bare_step(
    rule: str, sizes: list[int], fused: bool | None, dtype: torch.dtype = torch.float32
) -> Timed:
    params, _ = random_params(sizes, dtype)
    return Timed(OPTIMIZERS[rule](params, fused=fused).step)


def training_step(rule: str, sizes: list[int], fused: bool | None) -> Timed:
    params, grads = random_params(sizes)
    scaled = [grad * LOSS_SCALE for grad in grads]
    optimizer = OPTIMIZERS[rule](params, fused=fused)
    scaler = torch.amp.GradScaler(params[0].device.type, init_scale=LOSS_SCALE)
    scaler.scale(torch.ones(()))  # The scaler starts on its first use.

    def restore_grads() -> None:
        # Unscaling in place would shrink them into subnormals, which are slow.
        for grad, original in zip(grads, scaled):
            grad.copy_(original)

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM)
        scaler.step(optimizer)
        scaler.update()

    return Timed(step, restore_grads)


def sparse_step(_rule: str, sizes: list[int]) -> Timed:
    (elements,) = sizes
    table = torch.empty(elements // ROW_LEN, ROW_LEN).uniform_(-1, 1)
    visible = torch.rand(len(table), 1) < ACTIVE_ROWS
    table.grad = (torch.empty_like(table).uniform_(-1, 1) * visible).to_sparse(1)
    return Timed(optim.SparseAdam([table]).step)


@dataclass
class Suite:
    """Every rule on every workload, in each of our modes beside each peer."""

    rules: list[str]
    workloads: list[str]
    modes: dict[str, str]
    peers: dict[str, Callable[[str, list[int]], Timed]]


def fused_and_default(step: Callable[..., Timed]) -> dict[str, Callable[..., Timed]]:
    return {"fused": partial(step, fused=True), "default": partial(step, fused=None)}


SUITES = {
    "core": Suite(
        list(OPTIMIZERS),
        ["1x16777216", "gpt2", "1000x1024"],
        {"f32": ""},
        fused_and_default(bare_step),
    ),
    "small": Suite(
        list(OPTIMIZERS),
        ["1x1000", "1x100000", "10000x7", "resnet18", "minilm"],
        {"f32": ""},
        fused_and_default(bare_step),
    ),
    "training": Suite(
        ["adamw"],
        ["gpt2"],
        {"clip+scale": f"--clip {MAX_NORM} --loss-scale {LOSS_SCALE}"},
        fused_and_default(training_step),
    ),
    "compact": Suite(
        ["adamw"],
        ["gpt2"],
        {
            "bf16": "--params bf16 --grads bf16 --state bf16",
            "bf16+int8": "--params bf16 --grads bf16 --state int8",
        },
        {
            "fused f32": partial(bare_step, fused=True),
            "fused bf16": partial(bare_step, fused=True, dtype=torch.bfloat16),
        },
    ),
    "sparse": Suite(
        ["adam"],
        [f"1x{ROWS * ROW_LEN}"],
        {f"{ACTIVE_ROWS:.0%} rows": f"--row-len {ROW_LEN} --active-rows {ACTIVE_ROWS}"},
        {"SparseAdam": sparse_step},
    ),
}

# Key in a result, heading, alignment and width, number format.
COLUMNS = [
    ("rule", "rule", "<8", ""),
    ("tensors", "tensors", "<10", ""),
    ("mode", "mode", "<10", ""),
    ("median_ms", "ours ms", ">8", ".4g"),
    ("ceiling_share", "of ceiling", ">10", ".0%"),
    ("gb_per_s", "GB/s", ">7", ".1f"),
    ("copy_share", "of copy", ">7", ".0%"),
    ("dispatches", "dispatches", ">10", ""),
    ("bytes_per_param", "B/param", ">7", ".2f"),
    ("peer", "PyTorch", "<10", ""),
    ("peer_ms", "its ms", ">8", ".4g"),
    ("speedup", "speed-up", ">8", ".2f"),
    ("speedup_range", "over rounds", "<", ""),
]


def synchronize() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
        torch.cuda.synchronize()


def median_ms(work: Timed, seconds: float) -> float:
    """Time `work` to completion. The first run allocates state and is left out."""
    samples: list[float] = []
    deadline = float("inf")
    while len(samples) <= MIN_SAMPLES or time.perf_counter() < deadline:
        work.prepare()
        synchronize()
        start = time.perf_counter()
        work.run()
        synchronize()
        end = time.perf_counter()
        samples.append((end - start) * 1e3)
        deadline = min(deadline, end + seconds)
    return statistics.median(samples[1:])


def copy_gb_per_s(device: torch.device, seconds: float) -> float:
    """PyTorch's copy bandwidth, counting bytes read and bytes written."""
    source = torch.rand(COPY_BYTES // 4, device=device)
    copy = Timed(partial(torch.empty_like(source).copy_, source))
    return 2 * COPY_BYTES / median_ms(copy, seconds) / 1e6


def output_of(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def build() -> str:
    print("Building fusestep with cargo...", file=sys.stderr)
    cargo = "cargo build --release --locked --bin fusestep"
    command = [*cargo.split(), "--message-format=json-render-diagnostics"]
    lines = output_of([*command, "--manifest-path", str(MANIFEST)]).splitlines()
    executables = (json.loads(line).get("executable") for line in lines)
    return str(next(filter(None, executables)))


def compare(
    args: argparse.Namespace, suite: Suite, rule: str, tensors: str
) -> list[Json]:
    """One result for each pair of our mode and a peer."""
    bench = [args.binary, "bench", "--json", "--device", args.device, "--rule", rule]
    bench += ["--tensors", tensors, "--seconds", str(args.seconds)]
    ours: dict[str, list[Json]] = {mode: [] for mode in suite.modes}
    theirs: dict[str, list[float]] = {peer: [] for peer in suite.peers}
    steps: dict[str, Timed] = {}
    for _ in range(args.rounds):
        for mode, flags in suite.modes.items():
            report = json.loads(output_of(bench + flags.split()))
            ours[mode].append(report)
        sizes = [size for count, size in report["sizes"] for _ in range(count)]
        if not steps:
            # A default device hooks every call, so it must not reach the timed part.
            with args.torch_device:
                steps = {peer: make(rule, sizes) for peer, make in suite.peers.items()}
        for peer, step in steps.items():
            theirs[peer].append(median_ms(step, args.seconds))
    return [
        {"rule": rule, "tensors": tensors, "mode": mode, "peer": peer}
        | summarise(reports, times)
        for mode, reports in ours.items()
        for peer, times in theirs.items()
    ]


def summarise(reports: list[Json], peer_times: list[float]) -> Json:
    """Each side's best round: a disturbed round is slower, and would flatter the other."""
    best, peer_ms = min(reports, key=lambda r: r["median_ms"]), min(peer_times)
    ratios = [ms / report["median_ms"] for report, ms in zip(reports, peer_times)]
    kept = (
        "device",
        "params",
        "dispatches",
        "bytes_per_param",
        "median_ms",
        "gb_per_s",
    )
    return {key: best[key] for key in kept} | {
        "ceiling_share": min(r["ceiling_ms"] for r in reports) / best["median_ms"],
        "peer_ms": peer_ms,
        "speedup": peer_ms / best["median_ms"],
        "speedup_range": f"{min(ratios):.2f} to {max(ratios):.2f}",
    }


def print_heading(device: torch.device, first: Json) -> None:
    where = f"the CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        where = torch.cuda.get_device_name()
    print(f"fusestep on {first['device']}; PyTorch {torch.__version__} on {where}")
    print(f"PyTorch copies {first['copy_gb_per_s']:.1f} GB/s (read plus written)\n")
    print("  ".join(format(heading, width) for _, heading, width, _ in COLUMNS))


def print_row(result: Json) -> None:
    cells = (format(format(result[key], how), width) for key, _, width, how in COLUMNS)
    print("  ".join(cells), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--device",
        choices=["cpu", "gpu", "software"],
        default="cpu",
        help="fusestep's device; PyTorch uses CUDA for gpu, else the CPU (default cpu)",
    )
    add("--binary", type=Path, help="a prebuilt fusestep; without it, cargo builds one")
    add("--suite", nargs="+", choices=[*SUITES, "all"], default=["core"])
    add("--rule", nargs="+", choices=OPTIMIZERS, help="only these rules")
    add("--tensors", nargs="+", metavar="SPEC", help="only these workloads")
    add("--rounds", type=int, default=3, help="turns for each side (default 3)")
    add("--seconds", type=float, default=0.3, help="timing per turn (default 0.3)")
    add("--json", action="store_true", help="print one object per line")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.seconds < float("inf"):
        parser.error("--rounds and --seconds must be positive")
    if args.device == "gpu" and not torch.cuda.is_available():
        parser.error("--device gpu needs CUDA, and this PyTorch finds none")
    args.torch_device = torch.device("cuda" if args.device == "gpu" else "cpu")
    return args


def select(args: argparse.Namespace) -> list[tuple[Suite, str, str]]:
    suites = [s for name, s in SUITES.items() if {name, "all"} & set(args.suite)]
    selected = [
        (suite, rule, tensors)
        for suite in suites
        for tensors in suite.workloads
        for rule in suite.rules
        if rule in (args.rule or [rule]) and tensors in (args.tensors or [tensors])
    ]
    found = {part for _, rule, tensors in selected for part in (rule, tensors)}
    if unmatched := {*(args.rule or []), *(args.tensors or [])} - found:
        offered = "".join(
            f"\n  {name}: {', '.join(suite.rules)} on {', '.join(suite.workloads)}"
            for name, suite in SUITES.items()
        )
        names = ", ".join(sorted(unmatched))
        sys.exit(f"Nothing in the chosen suites matches {names}. The suites:{offered}")
    return selected


def main() -> None:
    args = parse_arguments()
    selected = select(args)
    args.binary = str(args.binary.resolve()) if args.binary else build()
    torch.manual_seed(0)
    copy = copy_gb_per_s(args.torch_device, args.seconds * args.rounds)
    for index, comparison in enumerate(selected):
        # Cached blocks would take GPU memory from fusestep's process.
        torch.cuda.empty_cache()
        results = [
            result | {"copy_gb_per_s": copy, "copy_share": result["gb_per_s"] / copy}
            for result in compare(args, *comparison)
        ]
        if index == 0 and not args.json:
            print_heading(args.torch_device, results[0])
        for result in results:
            if args.json:
                print(json.dumps(result), flush=True)
            else:
                print_row(result)


if __name__ == "__main__":
    main()
