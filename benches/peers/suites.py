"""What is compared: fusestep's modes, PyTorch's modes, and the workloads for both."""

from dataclasses import dataclass

MAX_NORM = 1
ROWS, ROW_LEN, ACTIVE_ROWS = 1_000_000, 48, 0.1
FUSED_RULES = ("sgd", "momentum", "adam", "adamw")
# PyTorch has no fused kernel for these.
OTHER_RULES = ("nadam", "radam", "adamax", "adadelta", "asgd", "rprop", "adafactor")
RULES = FUSED_RULES + OTHER_RULES


@dataclass(frozen=True)
class Mode:
    """A way for fusestep to step."""

    name: str
    flags: str = ""
    # Its narrowest format, by which it gets a tuned kernel shape and a target.
    narrowest: str = "f32"

    def full_step(self) -> "Mode":
        flags = f"{self.flags} --clip {MAX_NORM} --loss-scale 1024"
        name = f"{self.name} clip+scale" if self.flags else "clip+scale"
        return Mode(name, flags, self.narrowest)


F32 = Mode("f32")
BF16 = Mode("bf16", "--params bf16 --grads bf16 --state bf16", "bf16")
INT8 = Mode("bf16+int8", "--params bf16 --grads bf16 --state int8", "int8")


@dataclass(frozen=True)
class Peer:
    """A way for PyTorch to step: a key of `steps.RECIPES`, maybe under a CUDA graph."""

    recipe: str
    graphed: bool = False

    @property
    def name(self) -> str:
        return f"{self.recipe}+graph" if self.graphed else self.recipe


@dataclass(frozen=True)
class Job:
    """The tensors and the rule that PyTorch is given."""

    device: str
    rule: str
    format: str
    # Runs of equal tensors, as their count and their dimensions.
    shapes: tuple[tuple[int, tuple[int, ...]], ...]


BARE_STEP = (
    Peer("default"),
    Peer("fused"),
    Peer("fused", graphed=True),
    Peer("compiled"),
    Peer("compiled", graphed=True),
)
FULL_STEP = (
    Peer("scaler+default"),
    Peer("scaler+fused"),
    Peer("lean"),
    Peer("lean", graphed=True),
)


@dataclass(frozen=True)
class Suite:
    """Every rule on every workload, in each mode beside PyTorch in each format."""

    rules: tuple[str, ...]
    workloads: tuple[str, ...]
    modes: tuple[Mode, ...] = (F32,)
    peers: tuple[Peer, ...] = BARE_STEP
    peer_formats: tuple[str, ...] = ("f32",)


SUITES = {
    "core": Suite(FUSED_RULES, ("1x16777216", "gpt2", "1000x1024")),
    "small": Suite(
        FUSED_RULES, ("1x1000", "1x100000", "10000x7", "resnet18", "minilm")
    ),
    "rules": Suite(
        OTHER_RULES, ("gpt2", "1000x1024"), peers=(Peer("loop"), Peer("foreach"))
    ),
    "training": Suite(
        ("adamw",), ("gpt2",), (F32.full_step(), BF16.full_step()), FULL_STEP
    ),
    "compact": Suite(("adamw",), ("gpt2",), (BF16, INT8), peer_formats=("f32", "bf16")),
    "muon": Suite(("muon",), ("gpt2-inner", "200x64x64"), peers=(Peer("default"),)),
    "sparse": Suite(
        ("adam",),
        (f"1x{ROWS * ROW_LEN}",),
        (
            Mode(
                f"{ACTIVE_ROWS:.0%} rows",
                f"--row-len {ROW_LEN} --active-rows {ACTIVE_ROWS}",
            ),
        ),
        (Peer("SparseAdam"),),
    ),
}
