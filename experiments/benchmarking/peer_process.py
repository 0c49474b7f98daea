"""The PyTorch side of `experiments.speed`, in a process of its own: the two bring different CUDA libraries."""

import functools
import json
import tempfile
import timeit
from collections.abc import Callable, Hashable
from pathlib import Path

import torch
import torch._functorch.config

from exgrad_jax.runs.config import Config
from experiments.benchmarking.peer import Form, Network, Source, Trainer

_steps: dict[Hashable, Callable[[], None]] = {}
_network = functools.cache(Network)


def describe(device: str) -> tuple[str, bool]:
    """PyTorch's version, and whether the device computes in bfloat16."""
    torch.backends.mha.set_fastpath_enabled(False)  # that path has no gradient
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise ValueError(f"JAX runs on {device}, but this PyTorch cannot. Give --peers with no value to go without.")
    half = torch.cuda.is_bf16_supported(False) if device == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return str(torch.__version__), half


def prepare(key: Hashable, config: Config, peer: str, source: Source, shape: tuple[int, ...], device: str) -> int:
    """Builds and warms up a step for `run`, and returns its peak memory in bytes."""
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64  # past it, a form would silently run uncompiled
    torch._functorch.config.donated_buffer = False  # the adjoint goes back through one forward pass twice
    form = Form()
    if peer != "plain":
        form = Form(True, peer == "compiled", _best_chunk(source, shape) if device == "cpu" else None)
    network = _network(source, form, device)
    batch = torch.randint(256, shape, dtype=torch.uint8, device=device), torch.arange(shape[0], device=device) % 2
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        step = functools.partial(Trainer(network, config).step, *batch)
        step()
        torch.cuda.reset_peak_memory_stats()  # tuning takes more than a step does
        step()
        peak = torch.cuda.max_memory_allocated() - before
        _steps[key] = _replayed(step) if form.compiled else step
        return peak

    # One attack step compiles and allocates all that ten do.
    trainer = Trainer(network, config.updated(attack_steps=1))
    if form.compiled:
        trainer.step(*batch)
    with tempfile.TemporaryDirectory() as folder:
        _profile(lambda: trainer.step(*batch), f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    trainer.config = trainer.config.updated(attack_steps=config.gradient_steps)
    _steps[key] = functools.partial(trainer.step, *batch)
    return max(totals) - totals[0] + 2 * sum(weight.nbytes for weight in trainer.params)


def run(key: Hashable, steps: int) -> None:
    for _ in range(steps):
        _steps[key]()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def profile(key: Hashable, path: str) -> None:
    _profile(lambda: run(key, 1), path)


def release() -> None:
    _steps.clear()


@functools.cache
def _best_chunk(source: Source, shape: tuple[int, ...]) -> int:
    images, seconds = torch.rand(shape).permute(0, 3, 1, 2), {}
    for chunk in {min(size, len(images)) for size in (8, 16, 32, 64, len(images))}:
        config = Config(attack_steps=1, precision="float32")
        trainer = Trainer(Network(source, Form(True, False, chunk), "cpu"), config)
        timer = timeit.Timer(functools.partial(trainer.attack, images, torch.arange(len(images)) % 2, images))
        seconds[chunk] = min(timer.repeat(max(1, int(1 / timer.timeit(1))), 1))
    return min(seconds, key=seconds.__getitem__)


def _profile(step: Callable[[], None], path: str) -> None:
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    profiler.export_chrome_trace(path)


def _replayed(step: Callable[[], None]) -> Callable[[], None]:
    """The whole step as one CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()

    def replay(step: Callable[[], None] = step) -> None:  # the graph works on the step's tensors, which must live on
        graph.replay()

    return replay
