#!/usr/bin/env python3
"""Verify, tune and compare a prebuilt fusestep on a GPU, and write one report.

It needs no network and no Rust. Each part has a deadline, and the run goes on past
a part that fails. The exit status is 0 if every part worked and every target is met.
"""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from comparison import Comparison, Setup
from processes import Failure, exit_on_sigterm, run, seconds_until
from report import Part, Report
from suites import BF16, F32, INT8, SUITES, Mode, Suite

MANY_SMALL = "1000x1024"
HALVES = "--params f16 --grads f16"
# AdamW's modes that the comparison leaves out. They are held to the ceiling alone.
OTHER_MODES = (
    INT8.full_step(),
    Mode("bf16, f32 state", "--params bf16 --grads bf16"),
    Mode("f16, f32 state", HALVES),
    Mode("f16+master", f"{HALVES} --master"),
    Mode("f32+int8", "--state int8", "int8"),
    Mode("ema", "--ema 0.999"),
    Mode("50% rows", "--row-len 48 --active-rows 0.5"),
)


def share(deadline: float, pieces_left: int) -> float:
    """The next piece's deadline: generous, but one that hangs leaves time for the rest."""
    return time.monotonic() + seconds_until(deadline) * 2 / (pieces_left + 1)


class HardwareRun:
    """Each part takes its deadline, and notes what it finds in its `Part`."""

    def __init__(self, setup: Setup, model: str, report: Report) -> None:
        self.setup, self.report = setup, report
        # Past any cache on a GPU; lavapipe is a thousand times slower.
        self.tuning_workload = "1x262144" if report.is_rehearsal else "1x33554432"

        def on_model(suite: Suite, *rules: str) -> list[Comparison]:
            return [Comparison(setup, suite, rule, model) for rule in rules]

        def alone(*modes: Mode) -> Suite:
            return Suite((), (), modes, peers=())

        # What matters most comes first, in case time runs short.
        rules = ("adamw", "sgd", "momentum")
        self.with_peers = [
            *on_model(SUITES["core"], *rules),
            *on_model(SUITES["compact"], "adamw"),
            *on_model(SUITES["training"], "adamw"),
            *(Comparison(setup, SUITES["core"], rule, MANY_SMALL) for rule in rules),
        ]
        self.without_peers = [
            *(on_model(alone(mode), "adamw")[0] for mode in OTHER_MODES),
            *on_model(alone(BF16), "sgd", "momentum"),
            *on_model(alone(INT8), "momentum"),
        ]
        # `verify` is not timed, so compilers may run beside it unless they would starve it.
        self.compiles_during_verify = (os.cpu_count() or 1) >= len(self.with_peers)
        for comparison in self.with_peers + self.without_peers:
            report.expect(comparison, many_small=comparison.tensors == MANY_SMALL)

    def fusestep(self, *arguments: str) -> list[str]:
        return [self.setup.binary, *arguments, "--device", self.setup.device]

    def find_devices(self, part: Part, deadline: float) -> None:
        part.log = run([self.setup.binary, "devices"], deadline).checked()
        try:
            torch = self.setup.join_pytorch(deadline)
            copy = self.setup.pytorch_copy_gb_per_s(deadline)
        except Failure as failure:
            self.setup.torch_device = None
            raise Failure(f"PyTorch cannot take part: {failure}") from None
        part.log += f"\nPyTorch {torch['version']} on {torch['device']} {torch['pci']}"
        part.log += f"\nPyTorch copies {copy:.0f} GB/s, counting bytes read and written"

    def verify(self, part: Part, deadline: float) -> None:
        if self.compiles_during_verify:
            self.start_compiling(deadline)
        output = run(self.fusestep("verify", "--json"), deadline)
        checks = output.records()
        failed = [check for check in checks if not check["passed"]]
        lines = [
            f"{len(checks) - len(failed)} checks passed, and {len(failed)} failed."
        ]
        lines += [f"{check['check']}: {check['worst']}" for check in failed]
        if output.problem and checks:
            lines.append(f"The last check to end was {checks[-1]['check']}.")
        part.log = "\n".join(lines)
        output.checked()

    def start_compiling(self, deadline: float) -> None:
        for comparison in self.with_peers:
            comparison.start_compiling(deadline)

    def await_compiled(self, _part: Part, deadline: float) -> None:
        if not self.compiles_during_verify:
            self.start_compiling(deadline)
        for comparison in self.with_peers:
            comparison.await_compiled(deadline)

    def tune(self, part: Part, deadline: float) -> None:
        modes = (F32, BF16, INT8)
        for done, mode in enumerate(modes):
            command = self.fusestep("bench", "--tune", "--seconds", "0.05")
            command += ["--tensors", self.tuning_workload, *mode.flags.split()]
            output = run(command, share(deadline, len(modes) - done))
            part.log += output.text + "\n"
            if advice := re.search(
                r"^Fastest: --shape (\w+)", output.text, re.MULTILINE
            ):
                self.setup.kernel_shapes[mode.narrowest] = advice[1]
            else:
                part.problems.append(
                    f"{mode.name} keeps its default shape: {output.problem}"
                )

    def measure(
        self, comparisons: list[Comparison], part: Part, deadline: float
    ) -> None:
        for done, comparison in enumerate(comparisons):
            comparison.measure(share(deadline, len(comparisons) - done))
            comparison.stop_compilers()
            self.setup.free_pytorch_memory(deadline)
            for mode, problem in comparison.problems.items():
                name = f"{comparison.rule} {mode.name} on {comparison.tensors}"
                part.problems.append(f"{name}: {problem}")
            self.report.write()

    def compare(self, part: Part, deadline: float) -> None:
        self.measure(self.with_peers, part, deadline)

    def time_other_modes(self, part: Part, deadline: float) -> None:
        # These have no peer to take turns with.
        self.setup.rounds = 1
        self.measure(self.without_peers, part, deadline)

    def run(self, seconds: float) -> None:
        # Each part must end by this share of the run, so it inherits what others leave.
        parts: list[tuple[str, Callable[[Part, float], None], float]] = [
            ("Devices", self.find_devices, 0.15),
            ("Verify", self.verify, 0.44),
            # Unless `verify` needs it, the time after this goes to the timings.
            ("Waiting for torch.compile", self.await_compiled, 0.36),
            ("Tuning", self.tune, 0.6),
            ("Comparison", self.compare, 0.9),
            ("Other modes", self.time_other_modes, 1.0),
        ]
        start = time.monotonic()
        self.report.parts = [Part(name) for name, _, _ in parts]
        for part, (_, work, end) in zip(self.report.parts, parts):
            self.report.write()
            began = time.monotonic()
            try:
                work(part, start + end * seconds)
            except Exception as error:  # noqa: BLE001 (the other parts may still work)
                is_expected = isinstance(error, Failure)
                part.problems.append(str(error) if is_expected else repr(error))
            part.seconds = time.monotonic() - began
            print(f"{part.name}: {part.status} ({part.seconds:.0f} s)", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("binary", type=Path, help="a fusestep that was built with --release")
    add("--out", type=Path, default=Path("hardware-report.md"), help="the report")
    add(
        "--device",
        choices=["gpu", "software"],
        default="gpu",
        help="software rehearses the run on lavapipe, with small workloads",
    )
    add(
        "--model",
        help="a model's file, or a list as for `bench --tensors` (default gpt2)",
    )
    add("--seconds", type=float, default=450, help="for the whole run (default 450)")
    args = parser.parse_args()
    if not 1 <= args.seconds <= 86400:
        parser.error("--seconds must be from 1 to 86400")
    if not args.binary.is_file():
        parser.error(f"there is no file {args.binary}")
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out must name a file in a folder that exists, not {args.out}")
    if args.out.resolve() in (args.binary.resolve(), Path(args.model or "").resolve()):
        parser.error("--out would overwrite an input")
    return args


def main() -> bool:
    args = parse_arguments()
    is_rehearsal = args.device == "software"
    torch_device = "cpu" if is_rehearsal else "cuda"
    binary = str(args.binary.resolve())
    setup = Setup(binary, args.device, torch_device, rounds=2, seconds=0.1)
    report = Report(args.out, is_rehearsal)
    model = args.model or ("4x1024x1024" if is_rehearsal else "gpt2")
    hardware_run = HardwareRun(setup, model, report)
    with ExitStack() as cleanup:
        cleanup.callback(report.write)
        cleanup.callback(setup.eager.close)
        for comparison in hardware_run.with_peers:
            cleanup.callback(comparison.stop_compilers)
        hardware_run.run(args.seconds)
    print(f"{report.summary()} The report is in {args.out}.")
    return report.passed()


if __name__ == "__main__":
    exit_on_sigterm()
    sys.exit(0 if main() else 1)
