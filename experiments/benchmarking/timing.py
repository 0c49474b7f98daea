"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from exgrad_jax.backend.cores import usable_cores


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.devices()[0].device_kind}, jax {jax.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "a CPU")
    has = [flag for flag in ("avx2", "avx512f", "avx512_bf16") if any(flag in line.split() for line in lines)]
    return f"{usable_cores()} cores of {name} ({', '.join(has)}), jax {jax.__version__}"


def interleaved[K](jobs: Mapping[K, Callable[[], Any]], rounds: int, warm: bool = False) -> dict[K, list[float]]:
    """Seconds for each job, after a round to warm up. They take turns, so that a drift in speed hits all alike."""
    taken: dict[K, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + (not warm)):
        for name, job in jobs.items():
            taken[name].append(seconds(job))
    return {name: times[-rounds:] for name, times in taken.items()}


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(names: list[str], figures: list[str]) -> list[str]:
    """The first two lines of a Markdown table."""
    return [row([*names, *figures]), row(["---"] * len(names) + ["---:"] * len(figures))]


def writer(path: Path, *heading: str) -> Callable[..., None]:
    """Prints lines and adds them to a file at once. An earlier file stays until there is a result to replace it."""
    if path.is_dir():
        raise ValueError(f"--out={path} is a folder. Name a file for the table.")
    path.parent.mkdir(parents=True, exist_ok=True)
    written = list(heading)
    print(*heading, sep="\n", flush=True)

    def write(*lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        written.extend(lines)
        if any(character.isdigit() for line in lines for character in line):
            path.write_text("\n".join([*written, ""]), "utf-8")

    return write


def spread(values: list[float]) -> str:
    median, least, most = (
        f"{v:,.0f}" if v >= 100 else f"{v:#.3g}" for v in (statistics.median(values), min(values), max(values))
    )
    return f"{median} ({least} to {most})"
