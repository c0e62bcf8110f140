"""Times one rule on one workload: fusestep's modes in turns with PyTorch's."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from processes import Failure, Json, Worker, run
from suites import Job, Mode, Peer, Suite


def same_card(adapters: list[Json], card: dict[str, str]) -> str:
    """The `--device` that gives fusestep PyTorch's card, out of `fusestep devices`."""
    gpus = [adapter for adapter in adapters if adapter["kind"] == "gpu"]
    if card["pci"] and any(gpu["pci"] == card["pci"] for gpu in gpus):
        return card["pci"]
    named = [gpu for gpu in gpus if card["device"].lower() in gpu["device"].lower()]
    # Each backend lists the card again, and fusestep takes the first.
    backends = [gpu["driver"].split(",")[0] for gpu in named]
    is_alone = bool(named) and backends.count(backends[0]) == 1
    if is_alone and not (card["pci"] and named[0]["pci"]):
        return card["device"]
    offered = ", ".join(f"{gpu['device']} at {gpu['pci']}" for gpu in gpus)
    raise Failure(
        f"PyTorch uses {card['device']} at {card['pci'] or None}, and no adapter is known "
        f"to be the same card; fusestep has {offered or 'no hardware GPU'}"
    )


@dataclass
class Setup:
    """What all comparisons of a run share."""

    binary: str
    # fusestep's `--device`.
    device: str
    # "cuda" or "cpu"; None where PyTorch cannot take part.
    torch_device: str | None
    rounds: int
    seconds: float
    compiles: bool = True
    # The kernel shape for each `Mode.narrowest` that has been tuned.
    kernel_shapes: dict[str, str] = field(default_factory=dict)
    # Runs all of PyTorch's modes that need no compiling.
    eager: Worker = field(default_factory=Worker)

    def adapters(self, deadline: float) -> list[Json]:
        return run([self.binary, "devices", "--json"], deadline).checked_records()

    def join_pytorch(self, deadline: float) -> dict[str, str]:
        """Moves fusestep to PyTorch's card, if that is a GPU, and describes PyTorch."""
        torch: dict[str, str] = self.eager.call(deadline, "describe", self.torch_device)
        if self.torch_device == "cuda":
            self.device = same_card(self.adapters(deadline), torch)
        return torch

    def pytorch_copy_gb_per_s(self, deadline: float) -> float:
        arguments = (self.torch_device, self.seconds * self.rounds)
        speed = float(self.eager.call(deadline, "copy_gb_per_s", *arguments))
        self.free_pytorch_memory(deadline)
        return speed

    def free_pytorch_memory(self, deadline: float) -> None:
        if self.eager.process:
            # A worker that fails is ended, which frees its memory too.
            with contextlib.suppress(Failure):
                self.eager.call(deadline, "forget")


@dataclass
class Contestant:
    """One of PyTorch's modes in one format, and how it has done."""

    format: str
    peer: Peer
    worker: Worker
    # For each round, the time of one step among many and of one alone.
    times: list[tuple[float, float]] = field(default_factory=list)
    problem: str | None = None

    @property
    def best_ms(self) -> float:
        return min(ms for ms, _ in self.times)


class Comparison:
    """Call `start_compiling`, `await_compiled` and `measure`, and then `stop_compilers`.

    They are separate so that a run can compile for all its comparisons at once.
    """

    def __init__(self, setup: Setup, suite: Suite, rule: str, tensors: str) -> None:
        self.setup, self.suite, self.rule, self.tensors = setup, suite, rule, tensors
        self.workload = ["--model" if Path(tensors).exists() else "--tensors", tensors]
        self.reports: dict[Mode, list[Json]] = {mode: [] for mode in suite.modes}
        self.problems: dict[Mode, str] = {}
        # Compiling may take too long, so it has processes that can be given up.
        self.compilers = {format: Worker() for format in suite.peer_formats}
        self.contestants = [
            Contestant(
                format, peer, compiler if peer.recipe == "compiled" else setup.eager
            )
            for format, compiler in self.compilers.items()
            for peer in suite.peers
            if setup.torch_device == "cuda" or not peer.graphed
        ]
        self.shapes: tuple[tuple[int, tuple[int, ...]], ...] | None = None

    def job(self, format: str, deadline: float) -> Job:
        """Gives PyTorch the very shapes that `fusestep bench` takes."""
        if self.setup.torch_device is None:
            raise Failure("PyTorch is not available on this device")
        if self.shapes is None:
            command = [self.setup.binary, "bench", "--list", *self.workload]
            command += self.suite.modes[0].flags.split()
            (listing,) = run(command, deadline).checked_records()
            self.shapes = tuple((n, tuple(shape)) for n, shape in listing["shapes"])
        return Job(self.setup.torch_device, self.rule, format, self.shapes)

    def give_up(self, contestant: Contestant, problem: object) -> None:
        """A compiler's other modes go with it: they would have to compile again."""
        shares_fate = contestant.worker is not self.setup.eager
        for other in self.contestants:
            if other is contestant or (
                shares_fate and other.worker is contestant.worker
            ):
                other.problem = other.problem or str(problem)

    def to_compile(self) -> list[Contestant]:
        return [
            c for c in self.contestants if c.peer == Peer("compiled") and not c.problem
        ]

    def start_compiling(self, deadline: float) -> None:
        for contestant in self.to_compile():
            try:
                if not self.setup.compiles:
                    raise Failure("compiling is switched off")
                job = self.job(contestant.format, deadline)
                contestant.worker.send("prepare", job, contestant.peer)
            except Failure as failure:
                self.give_up(contestant, failure)

    def await_compiled(self, deadline: float) -> None:
        for contestant in self.to_compile():
            try:
                contestant.worker.receive(deadline)
            except Failure as failure:
                self.give_up(contestant, failure)

    def measure(self, deadline: float) -> None:
        for _ in range(self.setup.rounds):
            for mode in self.suite.modes:
                if mode not in self.problems:
                    self.time_fusestep(mode, deadline)
            for contestant in self.contestants:
                if not contestant.problem:
                    self.time_pytorch(contestant, deadline)

    def time_fusestep(self, mode: Mode, deadline: float) -> None:
        setup = self.setup
        command = [setup.binary, "bench", "--json", "--device", setup.device]
        command += ["--rule", self.rule, "--seconds", str(setup.seconds)]
        command += [*self.workload, *mode.flags.split()]
        if shape := setup.kernel_shapes.get(mode.narrowest):
            command += ["--shape", shape]
        try:
            self.reports[mode] += run(command, deadline).checked_records()
        except Failure as failure:
            self.problems[mode] = str(failure)

    def time_pytorch(self, contestant: Contestant, deadline: float) -> None:
        try:
            job = self.job(contestant.format, deadline)
            arguments = (job, contestant.peer, self.setup.seconds)
            times = contestant.worker.call(deadline, "time_peer", *arguments)
            contestant.times.append(times)
        except Failure as failure:
            self.give_up(contestant, failure)

    def stop_compilers(self) -> None:
        for compiler in self.compilers.values():
            compiler.close()

    def result(self, mode: Mode, format: str) -> Json:
        """Without fusestep's times it has only `problem`, and without PyTorch's no `peer`."""
        peers = [c for c in self.contestants if c.format == format]
        result = {
            "rule": self.rule,
            "tensors": self.tensors,
            "mode": mode.name,
            "problem": self.problems.get(mode),
            "peer_format": format,
            "peers": {c.peer.name: c.best_ms for c in peers if c.times},
            "peer_problems": {
                c.peer.name: c.problem or "not reached" for c in peers if not c.times
            },
        }
        return result | summarise(self.reports[mode], [c for c in peers if c.times])

    def results(self) -> list[Json]:
        formats = self.suite.peer_formats
        return [
            self.result(mode, format) for mode in self.reports for format in formats
        ]


def sustained_ms(report: Json) -> float:
    """A loop of steps is as slow as the device, or as the host that records them."""
    return float(max(report["median_ms"], report["host_ms"] or 0))


KEPT = "device shape params dispatches bytes_per_param fits_cache gb_per_s latency_ms"


def summarise(reports: list[Json], peers: list[Contestant]) -> Json:
    """Each side's best round: a disturbed round is slower, and would flatter the other."""
    if not reports:
        return {}
    best = min(reports, key=sustained_ms)
    summary = {key: best[key] for key in KEPT.split()} | {
        "median_ms": sustained_ms(best),
        "ceiling_share": min(r["ceiling_ms"] for r in reports) / best["median_ms"],
    }
    if not peers:
        return summary
    fastest = min(peers, key=lambda peer: peer.best_ms)
    ratios = [ms / sustained_ms(r) for r, (ms, _) in zip(reports, fastest.times)]
    return summary | {
        "peer": fastest.peer.name,
        "peer_ms": fastest.best_ms,
        "peer_latency_ms": min(alone for peer in peers for _, alone in peer.times),
        "speedup": fastest.best_ms / sustained_ms(best),
        "speedup_range": f"{min(ratios):.2f} to {max(ratios):.2f}",
    }


def describe_peers(result: Json) -> str:
    """All of PyTorch's modes in a result, the fastest first."""
    times = sorted(result["peers"].items(), key=lambda pair: pair[1])
    parts = [f"{name} {ms:.4g} ms" for name, ms in times]
    parts += [
        f"{name} gave no time ({why})" for name, why in result["peer_problems"].items()
    ]
    return "; ".join(parts)
