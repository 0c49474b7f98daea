"""What the benchmarks share."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.devices()[0].device_kind}, jax {jax.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "a CPU")
    return f"{os.cpu_count()} cores of {name}, jax {jax.__version__}"


def interleaved(jobs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each job, after a round to warm up. They take turns, so that a drift in speed hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            jax.block_until_ready(job())
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
