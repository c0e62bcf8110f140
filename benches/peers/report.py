"""Judges a hardware run against the project's targets, and writes it up in Markdown."""

import json
import math
import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from comparison import Comparison, describe_peers
from processes import Json

MIN_SHARE = 0.9
# Speed-ups over PyTorch's fastest mode in f32. Its bf16 optimizers round to nearest and
# so lose small updates; they are shown, but are not what a compact mode replaces.
MIN_SPEEDUP = {"f32": 1.0, "bf16": 1.8, "int8": 2.2}
MIN_SPEEDUP_ON_MANY_SMALL = 3.0

MET, MISSED, UNMEASURED = "met", "MISSED", "not measured"
# The ratio is high enough, but a mode of PyTorch's that might be faster gave no time.
UNPROVEN = "met against the modes that ran"


@dataclass
class Part:
    name: str
    # None until the part has ended.
    seconds: float | None = None
    problems: list[str] = field(default_factory=list)
    log: str = ""

    @property
    def status(self) -> str:
        if self.seconds is None:
            return "not finished"
        return "FAILED" if self.problems else "done"


@dataclass
class Target:
    case: str
    figure: str
    least: float
    value: float | None
    lacks_peers: bool = False

    @property
    def verdict(self) -> str:
        if self.value is None:
            return UNMEASURED
        if not self.value >= self.least:
            return MISSED
        return UNPROVEN if self.lacks_peers else MET


def case_name(result: Json) -> str:
    return f"{result['rule']} {result['mode']} on {result['tensors']}"


def targets_of(comparison: Comparison, many_small: bool) -> list[Target]:
    targets = []
    for mode in comparison.suite.modes:
        result = comparison.result(mode, "f32")
        name = case_name(result)
        # Launches, not memory, limit many small tensors.
        if not many_small:
            share = result.get("ceiling_share")
            figure = "share of the ceiling" + " (in cache)" * result.get(
                "fits_cache", 0
            )
            targets.append(Target(name, figure, MIN_SHARE, share))
        if comparison.suite.peers:
            least = (
                MIN_SPEEDUP_ON_MANY_SMALL if many_small else MIN_SPEEDUP[mode.narrowest]
            )
            speedup, lacks_peers = result.get("speedup"), bool(result["peer_problems"])
            targets.append(Target(name, "speed-up", least, speedup, lacks_peers))
    return targets


def plain(text: object) -> str:
    """Keeps a name or a message from being read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(text).split()))


def table(headings: str, rows: list[list[object]]) -> str:
    lines = [headings.split(", "), ["---"] * len(headings.split(", "))]
    lines += [[plain(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def verbatim(text: str) -> str:
    return textwrap.indent(text.strip(), "    ")


def rounded_down(value: float | None) -> str:
    """A value just short of its target must not be shown as the target."""
    return "-" if value is None else f"{math.floor(value * 100 + 1e-9) / 100:.2f}"


def cells(result: Json, keys: str) -> list[object]:
    values = (result.get(key, "-") for key in keys.split())
    return [f"{value:.4g}" if isinstance(value, float) else value for value in values]


class Report:
    """It is written again after every piece of work, so a run that is killed leaves one."""

    def __init__(self, path: Path, is_rehearsal: bool) -> None:
        self.path, self.is_rehearsal = path, is_rehearsal
        self.parts: list[Part] = []
        self.comparisons: list[tuple[Comparison, bool]] = []

    def expect(self, comparison: Comparison, many_small: bool) -> None:
        """Lists a comparison's targets, which count as not measured until it has run."""
        self.comparisons.append((comparison, many_small))

    def targets(self) -> list[Target]:
        return [target for entry in self.comparisons for target in targets_of(*entry)]

    def passed(self) -> bool:
        """A rehearsal need only measure everything."""
        fine = {MET, UNPROVEN, MISSED} if self.is_rehearsal else {MET}
        verdicts = {target.verdict for target in self.targets()}
        return verdicts <= fine and all(part.status == "done" for part in self.parts)

    def summary(self) -> str:
        done = sum(part.status == "done" for part in self.parts)
        counts = Counter(target.verdict for target in self.targets())
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"{done} of {len(self.parts)} parts worked. Targets: {verdicts}."

    def sections(self) -> list[str]:
        results = [
            r for comparison, _ in self.comparisons for r in comparison.results()
        ]
        sections = ["# Hardware run", self.summary()]
        if self.is_rehearsal:
            sections.append(
                "**This is a rehearsal on a software adapter, beside PyTorch on the CPU. "
                "Its times and verdicts say nothing about a GPU.**"
            )
        sections += [
            "## Targets",
            "Speed-ups are over PyTorch's fastest mode in f32.",
            table(
                "Case, Figure, Target, Measured, Verdict",
                [
                    [t.case, t.figure, t.least, rounded_down(t.value), t.verdict]
                    for t in self.targets()
                ],
            ),
            "## fusestep's times",
            table(
                "Case, Kernel shape, ms, Latency ms, GB/s, Dispatches",
                [
                    [
                        case_name(r),
                        *cells(r, "shape median_ms latency_ms gb_per_s dispatches"),
                    ]
                    for r in results
                    if r["peer_format"] == "f32"
                ],
            ),
            "## PyTorch's times",
            table(
                "Case, Format, Speed-up, Over rounds, Best latency ms, Modes",
                [
                    [
                        case_name(r),
                        *cells(r, "peer_format speedup speedup_range peer_latency_ms"),
                        describe_peers(r),
                    ]
                    for r in results
                    if r["peers"] or r["peer_problems"]
                ],
            ),
        ]
        for part in self.parts:
            took = "" if part.seconds is None else f" in {part.seconds:.0f} s"
            sections.append(f"## {part.name}: {part.status}{took}")
            sections.append(verbatim("\n".join([*part.problems, "", part.log])))
        reports = [
            json.dumps(
                {key: report[key] for key in report.keys() - {"sizes", "shapes"}},
                sort_keys=True,
            )
            for comparison, _ in self.comparisons
            for rounds in comparison.reports.values()
            for report in rounds
        ]
        return [
            *sections,
            "## Every round of `fusestep bench`",
            verbatim("\n".join(reports)),
        ]

    def write(self) -> None:
        text = "\n\n".join(filter(None, self.sections())) + "\n"
        self.path.write_text(text, encoding="utf-8", errors="replace")
