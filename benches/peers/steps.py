"""PyTorch's side of the comparison. It runs in a `processes.Worker`."""

import gc
import statistics
import time
import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
from suites import ACTIVE_ROWS, MAX_NORM, Job, Peer
from torch import Tensor, optim

Step = Callable[[], object]

# As in `fusestep bench`, a GPU gets steps for this long between two waits.
BATCH_MS, MAX_BATCH = 5.0, 1000
MIN_SAMPLES = 3
COPY_BYTES = 1 << 29  # Well past any cache.
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
    "adamax": optim.Adamax,
    "adadelta": optim.Adadelta,
    "asgd": optim.ASGD,
    "rprop": optim.Rprop,
    "adafactor": optim.Adafactor,
    # It has only one mode.
    "muon": lambda params, fused: optim.Muon(params),
}
# PyTorch unscales gradients in place, so any other scale would shrink them to zero over
# a run of steps. The scale is a tensor, and the kernels do the same work for any value.
LOSS_SCALE = 1.0

warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


def make_optimizer(
    rule: str, params: list[Tensor], fused: bool | None = None, capturable: bool = False
) -> optim.Optimizer:
    # Adam must keep its step counts on the GPU to be captured or compiled. SGD has none.
    needs_option = capturable and params[0].is_cuda and rule in ("adam", "adamw")
    options = {"capturable": True} if needs_option else {}
    return OPTIMIZERS[rule](params, fused=fused, **options)


def bare(rule: str, params: list[Tensor], fused: bool | None) -> Step:
    step: Step = make_optimizer(rule, params, fused, capturable=bool(fused)).step
    return step


def unfused(rule: str, params: list[Tensor], foreach: bool) -> Step:
    step: Step = OPTIMIZERS[rule](params, foreach=foreach).step
    return step


def compiled(rule: str, params: list[Tensor]) -> Step:
    optimizer = make_optimizer(rule, params, capturable=True)
    # The first step makes the state. Compiling it too would double the wait.
    optimizer.step()
    step: Step = torch.compile(lambda: optimizer.step())
    return step


def with_scaler(rule: str, params: list[Tensor], fused: bool | None) -> Step:
    """The full step as PyTorch's manual has it. Fused, AdamW moves 48 bytes."""
    optimizer, device = make_optimizer(rule, params, fused), params[0].device
    scaler = torch.amp.GradScaler(device.type, LOSS_SCALE, growth_interval=2**31 - 1)
    scaler.scale(torch.ones((), device=device))  # The scaler starts on its first use.

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM)
        scaler.step(optimizer)
        scaler.update()

    return step


def lean(rule: str, params: list[Tensor]) -> Step:
    """The same step in 36 bytes: the fused kernel itself unscales, clips and skips."""
    optimizer = make_optimizer(rule, params, fused=True, capturable=True)
    grads = [param.grad for param in params if param.grad is not None]
    scale = torch.tensor(LOSS_SCALE, device=params[0].device)

    def step() -> None:
        norm = torch.nn.utils.get_total_norm(grads)
        excess = ((norm / scale + 1e-6) / MAX_NORM).clamp(min=1.0)
        # These are the attributes through which `GradScaler` talks to a fused optimizer.
        vars(optimizer).update(
            grad_scale=scale * excess, found_inf=(~norm.isfinite()).float()
        )
        optimizer.step()

    return step


def sparse(_rule: str, params: list[Tensor]) -> Step:
    for table in params:
        visible = torch.rand(len(table), 1, device=table.device) < ACTIVE_ROWS
        table.grad = (torch.empty_like(table).uniform_(-1, 1) * visible).to_sparse(1)
    step: Step = optim.SparseAdam(params).step
    return step


RECIPES: dict[str, Callable[[str, list[Tensor]], Step]] = {
    "default": partial(bare, fused=None),
    "fused": partial(bare, fused=True),
    "loop": partial(unfused, foreach=False),
    "foreach": partial(unfused, foreach=True),
    "compiled": compiled,
    "scaler+default": partial(with_scaler, fused=None),
    "scaler+fused": partial(with_scaler, fused=True),
    "lean": lean,
    "SparseAdam": sparse,
}


def random_params(job: Job) -> list[Tensor]:
    torch.manual_seed(0)
    params = [
        torch.empty(shape, dtype=DTYPES[job.format], device=job.device).uniform_(-1, 1)
        for count, shape in job.shapes
        for _ in range(count)
    ]
    for param in params:
        param.grad = torch.empty_like(param).uniform_(-1, 1)
    return params


def under_graph(step: Step) -> Step:
    # PyTorch's manual asks for a warm-up on another stream before a capture.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call, unused-ignore]
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    replay: Step = graph.replay
    return replay


@cache
def built(job: Job, peer: Peer) -> tuple[Step, list[Tensor]]:
    """A step that has run and is known to work, and the weights that it updates."""
    if peer.graphed:
        # A graph holds no references, so the cached plain step keeps its memory alive.
        step, params = built(job, Peer(peer.recipe))
        step = under_graph(step)
    else:
        params = random_params(job)
        step = RECIPES[peer.recipe](job.rule, params)
        step()
    # A step that is skipped, or a graph that captured nothing, would be very fast.
    probe = max(params, key=Tensor.numel)
    probe.zero_()
    step()
    if not (probe.any() and probe.isfinite().all()):
        raise RuntimeError("its step did not update the weights")
    probe.uniform_(-1, 1)
    return step, params


def prepare(job: Job, peer: Peer) -> None:
    built(job, peer)
    synchronize(job.device)


def forget() -> None:
    """Gives back the memory of all steps, which the other processes may need."""
    built.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def median_ms(step: Step, device: str, batch: int, seconds: float) -> float:
    """The time of one step among `batch` in a row, run to completion."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    synchronize(device)
    while len(samples) <= MIN_SAMPLES or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(batch):
            step()
        synchronize(device)
        samples.append((time.perf_counter() - start) * 1e3 / batch)
    # The first sample only refills the caches.
    return statistics.median(samples[1:])


def times_ms(step: Step, device: str, seconds: float) -> tuple[float, float]:
    """The time of one step among many, and of one alone."""
    if device == "cpu":
        alone = median_ms(step, device, 1, seconds)
        return alone, alone
    alone, batch = median_ms(step, device, 1, seconds / 4), 1
    # The first estimate includes a whole wait, so it gives too few steps.
    for _ in range(2):
        estimate = median_ms(step, device, batch, 0)
        batch = min(max(round(BATCH_MS / estimate), 1), MAX_BATCH)
    return median_ms(step, device, batch, seconds), alone


def time_peer(job: Job, peer: Peer, seconds: float) -> tuple[float, float]:
    return times_ms(built(job, peer)[0], job.device, seconds)


def copy_gb_per_s(device: str, seconds: float) -> float:
    """PyTorch's copy bandwidth, counting bytes read and bytes written."""
    source = torch.rand(COPY_BYTES // 4, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * COPY_BYTES / times_ms(copy, device, seconds)[0] / 1e6


def describe(device: str) -> dict[str, str]:
    """PyTorch's version, and the name and PCI address of its device."""
    name, pci = f"the CPU, {torch.get_num_threads()} threads", ""
    if device == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError("a GPU needs CUDA on PyTorch's side, and it finds none")
        card = torch.cuda.get_device_properties(0)
        name = card.name
        # Older releases of PyTorch do not tell the address.
        if hasattr(card, "pci_bus_id"):
            pci = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"  # type: ignore[attr-defined, unused-ignore]
    return {"version": str(torch.__version__), "device": name, "pci": pci}
