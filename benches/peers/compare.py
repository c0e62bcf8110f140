#!/usr/bin/env python3
"""Time fusestep beside PyTorch's fastest mode on the same workloads, and print the ratios.

The two sides take turns over several rounds, and every time is the median of
that side's best round. A speed-up above 1 means that fusestep is faster.
"""

import argparse
import json
import sys
import time
from contextlib import closing
from pathlib import Path

from comparison import Comparison, Setup, describe_peers
from processes import NEVER, Failure, Json, exit_on_sigterm, run
from suites import RULES, SUITES, Suite

MANIFEST = Path(__file__).resolve().parents[2] / "Cargo.toml"

# Key in a result, heading, alignment and width, number format.
COLUMNS = [
    ("rule", "rule", "<9", ""),
    ("tensors", "tensors", "<11", ""),
    ("mode", "mode", "<15", ""),
    ("median_ms", "ours ms", ">8", ".4g"),
    ("latency_ms", "latency", ">8", ".4g"),
    ("ceiling_share", "of ceiling", ">10", ".0%"),
    ("gb_per_s", "GB/s", ">7", ".1f"),
    ("copy_share", "of copy", ">7", ".0%"),
    ("dispatches", "dispatches", ">10", ""),
    ("bytes_per_param", "B/param", ">7", ".2f"),
    ("peer", "PyTorch's best", "<14", ""),
    ("peer_ms", "its ms", ">8", ".4g"),
    ("peer_latency_ms", "latency", ">8", ".4g"),
    ("speedup", "speed-up", ">8", ".2f"),
    ("speedup_range", "over rounds", "<", ""),
]


def build() -> str:
    print("Building fusestep with cargo...", file=sys.stderr)
    cargo = "cargo build --release --locked --bin fusestep"
    command = [*cargo.split(), "--message-format=json-render-diagnostics"]
    messages = run(
        [*command, "--manifest-path", str(MANIFEST)], NEVER
    ).checked_records()
    return str(next(filter(None, (message.get("executable") for message in messages))))


def print_heading(setup: Setup, torch: dict[str, str], copy: float) -> None:
    where = f"{torch['device']} {torch['pci']}".strip()
    print(f"fusestep on {setup.device}; PyTorch {torch['version']} on {where}")
    print(f"PyTorch copies {copy:.1f} GB/s (read plus written)")
    print("A workload with a * may stay in a cache\n")
    print("  ".join(format(heading, width) for _, heading, width, _ in COLUMNS))


def print_row(result: Json) -> None:
    if result.get("fits_cache"):
        result = result | {"tensors": result["tensors"] + "*"}
    cells = (
        format(format(result[key], how) if key in result else "-", width)
        for key, _, width, how in COLUMNS
    )
    print("  ".join(cells))
    if result["problem"]:
        print(f"    fusestep failed: {result['problem']}")
    print(
        f"    PyTorch in {result['peer_format']}: {describe_peers(result)}", flush=True
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--device",
        choices=["cpu", "gpu", "software"],
        default="cpu",
        help="for gpu, both sides use PyTorch's first CUDA card, which "
        "CUDA_VISIBLE_DEVICES chooses; else PyTorch uses the CPU (default cpu)",
    )
    add("--binary", type=Path, help="a prebuilt fusestep; without it, cargo builds one")
    add("--suite", nargs="+", choices=[*SUITES, "all"], default=["core"])
    add("--rule", nargs="+", choices=RULES, help="only these rules")
    add("--tensors", nargs="+", metavar="SPEC", help="only these workloads")
    add(
        "--model",
        default="gpt2",
        help="in place of gpt2: a model's file, or a list as for `bench --tensors`",
    )
    add(
        "--shape", metavar="THREADSxROUNDS", help="as `fusestep bench --tune` prints it"
    )
    add("--rounds", type=int, default=3, help="turns for each side (default 3)")
    add("--seconds", type=float, default=0.3, help="timing per turn (default 0.3)")
    add(
        "--compile-seconds",
        type=float,
        default=120,
        help="the wait for each torch.compile; 0 leaves it out (default 120)",
    )
    add("--json", action="store_true", help="print one object per line")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.seconds <= 600:
        parser.error(
            "--rounds and --seconds must be positive, and --seconds at most 600"
        )
    if not 0 <= args.compile_seconds <= 86400:
        parser.error("--compile-seconds must be from 0 to 86400")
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
    return [(s, rule, args.model if t == "gpt2" else t) for s, rule, t in selected]


def compare(comparison: Comparison, compile_seconds: float) -> list[Json]:
    try:
        comparison.start_compiling(NEVER)
        comparison.await_compiled(time.monotonic() + compile_seconds)
        comparison.measure(NEVER)
    finally:
        comparison.stop_compilers()
    comparison.setup.free_pytorch_memory(NEVER)
    return comparison.results()


def main() -> bool:
    """Whether every row has a ratio."""
    args = parse_arguments()
    selected = select(args)
    setup = Setup(
        binary=str(args.binary.resolve()) if args.binary else build(),
        device=args.device,
        torch_device="cuda" if args.device == "gpu" else "cpu",
        rounds=args.rounds,
        seconds=args.seconds,
        compiles=args.compile_seconds > 0,
        kernel_shapes=dict.fromkeys(["f32", "bf16", "int8"], args.shape),
    )
    complete = True
    with closing(setup.eager):
        torch = setup.join_pytorch(NEVER)
        copy = setup.pytorch_copy_gb_per_s(NEVER)
        if not args.json:
            print_heading(setup, torch, copy)
        for choice in selected:
            for result in compare(Comparison(setup, *choice), args.compile_seconds):
                result["copy_gb_per_s"] = copy
                if "gb_per_s" in result:
                    result["copy_share"] = result["gb_per_s"] / copy
                complete &= "speedup" in result and not result["problem"]
                if args.json:
                    print(json.dumps(result), flush=True)
                else:
                    print_row(result)
    return complete


if __name__ == "__main__":
    exit_on_sigterm()
    try:
        sys.exit(0 if main() else 1)
    except Failure as failure:
        sys.exit(f"error: {failure}")
