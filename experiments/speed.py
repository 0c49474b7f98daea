"""The paper's Table 4 for each precision, beside the same step in PyTorch: python -m experiments.speed"""

import concurrent.futures
import dataclasses
import functools
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Literal

import jax

from exgrad_jax.backend import shares
from exgrad_jax.backend.devices import Devices, memory_advice
from exgrad_jax.commands import shell
from exgrad_jax.imports import is_built_in, is_known
from exgrad_jax.models.export import pytorch_files
from exgrad_jax.runs.config import Config, flag
from experiments.benchmarking import one_core, pytorch, steps, timing
from experiments.benchmarking.layers import NETWORKS

Precision = Literal["bfloat16", "mixed", "float32"]

EPOCH = 50_000  # images
OURS, ONE_CORE = "ours", "one core"


@dataclasses.dataclass(frozen=True)
class Flags:
    """Times the training step on random images, beside PyTorch's. On a CPU, try --model=small-cnn first."""

    model: str = "wrn-28-4"
    """A built-in model, timm:NAME, or one as users write them: pooling-cnn, strided-cnn, wide-cnn, depthwise-cnn,
    7x7-cnn or transformer."""
    batch_size: int = 128
    image_size: int = 32
    classes: int = 10
    attack_steps: int = 10
    methods: tuple[Literal["pgd-at", "awp", "exgrad", "exgrad-adjoint"], ...] = (
        "pgd-at",
        "awp",
        "exgrad",
        "exgrad-adjoint",
    )
    precisions: tuple[Precision, ...] | None = None
    """By default all that the hardware has."""
    peers: tuple[Literal["plain", "eager", "compiled"], ...] | None = None
    """PyTorch's forms: plain float32, eager in channels-last, and that compiled. A GPU skips eager by default."""
    one_core: bool = False
    """Times our step on a single core too."""
    rounds: int = 5
    minutes: float | None = None
    """A precision that would end after this time is left out. By default 8 on an accelerator."""
    profile: Path | None = None
    """A folder for a trace of each step, to open in Perfetto."""
    out: Path = Path("runs/speed.md")
    """The table, written again after each precision."""


class Race:
    def __init__(self, flags: Flags, folder: Path, peer: Callable[..., Any], one_core: Executor) -> None:
        self.flags, self._ask, self._one_core = flags, peer, one_core
        self._shape = flags.batch_size, flags.image_size, flags.image_size, 3
        self.device = jax.default_backend().replace("gpu", "cuda")
        usual = {"cpu": ("plain", "eager", "compiled"), "cuda": ("plain", "compiled")}.get(self.device, ())
        self.peers = usual if flags.peers is None else flags.peers
        self._source: Any = flags.model, flags.image_size, flags.classes
        if flags.model not in NETWORKS and is_built_in(flags.model):
            _, weights = steps.fresh_network(flags.model, flags.classes, flags.image_size)
            files = pytorch_files(flags.model, weights, steps.MOMENTS, self._shape[1:], [""] * flags.classes)
            (file := folder / "model.safetensors").write_bytes(files[file.name])
            self._source = str(file)
        version, half = self._ask("describe", self.device) if self.peers else ("", Devices().has_bfloat16)
        self._hardware = timing.hardware() + (version and f", torch {version}")
        self.precisions = flags.precisions or (("bfloat16", "mixed", "float32") if half else ("float32",))

    def heading(self) -> list[str]:
        flags, peers = self.flags, [f"PyTorch {peer}" for peer in self.peers]
        ratios = ["best PyTorch / ours", "ours / AWP", "of peak", *["one core / all"] * flags.one_core]
        return [
            f"{flags.model}, batch {flags.batch_size}, {flags.image_size} pixels, {flags.classes} classes, "
            f"PGD-{flags.attack_steps}. {self._hardware}.",
            f"Seconds for {EPOCH:,} images, as the median (least to most) of {flags.rounds} rounds, and peak memory.",
            "",
            *timing.table(["precision", "method"], [OURS, *peers, *ratios]),
        ]

    def measure(self, precision: Precision) -> list[str]:
        """A row of the table for each method."""
        flags, only_adjoint = self.flags, {"exgrad": "exgrad-adjoint"} if precision == "bfloat16" else {}
        configs = {name: self._config(name, precision) for name in (only_adjoint.get(m, m) for m in flags.methods)}
        peers = [peer for peer in self.peers if peer != "plain" or precision == "float32"]
        print(f"Compiling for {precision}...", file=sys.stderr)
        ours, peaks = self._prepare(configs, peers)
        print(f"Timing {flags.rounds} rounds...", file=sys.stderr)

        count, jobs = min(step.warm_up() for step in ours.values()), {}
        for method, step in ours.items():
            jobs[method, OURS] = functools.partial(step.run, count)
            jobs |= {(method, peer): functools.partial(self._ask, "run", (method, peer), count) for peer in peers}
            if flags.one_core:
                jobs[method, ONE_CORE] = functools.partial(_result, self._one_core, one_core.run, method, count)
        seconds = timing.interleaved(jobs, flags.rounds, warm=True)
        if flags.profile:
            for method, name in (job for job in jobs if job[1] != ONE_CORE):
                path = flags.profile / f"{precision}-{method}-{name}"
                ours[method].profile(path) if name == OURS else self._ask("profile", (method, name), f"{path}.json")
        if peers:
            self._ask("release")

        rows = []
        for method, step in ours.items():
            cells, own = [precision, method], seconds[method, OURS]
            for name in (OURS, *self.peers):
                epochs = [t / count * EPOCH / flags.batch_size for t in seconds.get((method, name), [])]
                cells.append(f"{timing.spread(epochs)}, {peaks[method, name] >> 20:,} MiB" if epochs else "")
            best = min((seconds[method, peer] for peer in peers), key=statistics.median, default=None)
            cells += [_ratio(best, own), _ratio(own, seconds.get(("awp", OURS)) if method != "awp" else None)]
            cells.append(f"{count * step.least_seconds() / statistics.median(own):.0%}")
            rows.append(timing.row(cells + [_ratio(seconds.get((method, ONE_CORE)), own)] * flags.one_core))
        return rows

    def _prepare(self, configs: dict[str, Config], peers: list[str]) -> tuple[dict[str, steps.BareStep], dict]:
        """Our steps, and everyone's peak memory. The two sides take turns, since each tunes itself by timing."""
        about, keys = (self._source, self._shape, self.device), itertools.product(configs, peers)
        peaks = {key: self._ask("prepare", key, configs[key[0]], key[1], *about) for key in keys}
        # XLA tunes one program at a time on a GPU, however many it is compiling.
        with concurrent.futures.ThreadPoolExecutor(1 if self.device == "cpu" else len(configs)) as threads:
            build = functools.partial(steps.BareStep, classes=self.flags.classes, side=self.flags.image_size)
            ours = dict(zip(configs, threads.map(build, configs.values()), strict=True))
        for method in configs if self.flags.one_core else ():
            _result(self._one_core, one_core.prepare, method, configs[method], self.flags.classes, self._shape[1])
        return ours, peaks | {(method, OURS): step.peak_bytes for method, step in ours.items()}

    def _config(self, method: str, precision: Precision) -> Config:
        name, adjoint, _ = method.partition("-adjoint")
        settings: Any = {"method": name, "response": "adjoint" if adjoint else None, "precision": precision}
        return Config(
            model=self.flags.model, batch_size=self.flags.batch_size, attack_steps=self.flags.attack_steps, **settings
        )


def _result(process: Executor, *call: Any) -> Any:
    return process.submit(*call).result()


def _ratio(above: list[float] | None, below: list[float] | None) -> str:
    return timing.spread([a / b for a, b in zip(above, below, strict=True)]) if above and below else ""


@shell.plain_errors()
def main(arguments: list[str] | None = None) -> None:
    started, flags = time.monotonic(), shell.parse(Flags, arguments, "python -m experiments.speed")
    for name, least in {"batch_size": 2, "classes": 2, "image_size": 1, "rounds": 1, "attack_steps": 1}.items():
        if getattr(flags, name) < least:
            raise ValueError(f"{flag(name)}={getattr(flags, name)} must be {least} or more.")
    if not flags.methods or not is_known(flags.model):
        raise ValueError("--methods must name one or more, and --model one of those in --help, which PyTorch has too.")
    shares.allow_company()  # the peer needs the GPU's memory too
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # its profiler reports every start
    shell.set_up_process()
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        pytorch.process("peer_process") as peer,
        concurrent.futures.ProcessPoolExecutor(1, spawn, one_core.start) as pinned,
        memory_advice("Try a smaller --batch-size."),
    ):
        race = Race(flags, Path(folder), peer, pinned)
        limit, longest = 60 * (flags.minutes or (math.inf if race.device == "cpu" else 8)), 0.0
        write = timing.writer(flags.out, *race.heading())
        for precision in race.precisions:
            now = time.monotonic()
            late = longest and now + longest > started + limit
            write(*[timing.row([precision, "left out: give more --minutes"])] if late else race.measure(precision))
            longest = max(longest, time.monotonic() - now)
        write("", steps.peaks())


if __name__ == "__main__":
    main()
