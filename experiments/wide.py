"""Times the step at other sizes, and the commands around it: python -m experiments.wide"""

import contextlib
import dataclasses
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import jax
import numpy as np

from exgrad_jax import Config, train, use_all_cores
from exgrad_jax.commands import shell
from exgrad_jax.runs.checkpoints import Checkpoints
from exgrad_jax.training.loop import Loop
from experiments.benchmarking import steps, timing

# The settings that differ from the small CNN's ExGrad step, with the classes and the images' side.
CASES: list[tuple[dict[str, Any], int, int]] = [
    ({"batch_size": 32}, 10, 32),
    ({}, 10, 32),
    ({"batch_size": 1024}, 10, 32),
    ({}, 1000, 32),
    ({"batch_size": 32}, 100, 224),
    ({"norm": "l2"}, 10, 32),
    ({"method": "trades-exgrad"}, 10, 32),
    ({"ema": 0.995, "cutmix": True, "activation": "silu"}, 10, 32),
    ({"model": "preact-resnet-18", "batch_size": 32}, 10, 32),
    ({"model": "wrn-34-10", "batch_size": 32, "attack_steps": 2}, 10, 32),
]
_UNTIL_FIRST_STEP = """
import os, sys
from exgrad_jax.commands import shell, train
shell.set_up_process()
from exgrad_jax.training.loop import Loop
Loop._read = lambda *_: os._exit(0)
train.main(sys.argv[1:])
"""


@dataclasses.dataclass(frozen=True)
class Flags:
    """Everything runs on random images."""

    parts: tuple[Literal["steps", "epoch", "commands"], ...] = ("steps", "epoch", "commands")
    cases: tuple[int, ...] = tuple(range(len(CASES)))
    """The rows of the steps' table, counted from 0."""
    rounds: int = 3
    out: Path = Path("runs/wide.md")


def time_steps(cases: tuple[int, ...], rounds: int) -> Iterator[str]:
    yield from timing.table(["step"], ["classes", "pixels", "compiling, s", "images a second", "MiB", "of peak"])
    for settings, classes, side in (CASES[number] for number in cases):
        started = time.perf_counter()
        step = steps.BareStep(Config(precision="float32", **settings), classes, side)
        compiling, count = time.perf_counter() - started, step.warm_up()
        seconds = [timing.seconds(functools.partial(step.run, count)) / count for _ in range(rounds)]
        name = ", ".join(f"{key}={value}" for key, value in ({"model": "small-cnn"} | settings).items())
        rates = timing.spread([step.config.batch_size / t for t in seconds])
        share = f"{step.least_seconds() / statistics.median(seconds):.0%}"
        yield timing.row(
            [name, str(classes), str(side), f"{compiling:.0f}", rates, f"{step.peak_bytes >> 20:,}", share]
        )
        jax.clear_caches()
    yield from ("", steps.peaks())


def time_epoch(folder: Path) -> Iterator[str]:
    """The parts of the second epoch. The checkpoint counts in full, although it is written in the background."""
    spans: dict[str, list[tuple[float, float]]] = {"steps": [], "validation": [], "checkpoint": []}
    count, run = 100, Loop.run

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = jax.block_until_ready(function(*arguments))
            spans[part].append((start, time.perf_counter()))
            if len(spans["steps"]) > 2 * count:
                raise KeyboardInterrupt
            return result

        return call

    def run_timed(loop: Loop, on_epoch: None) -> None:
        loop.step = timed("steps", loop.step)
        run(loop)

    with (
        mock.patch.object(Loop, "run", run_timed),
        mock.patch.object(Loop, "_score", timed("validation", Loop._score)),
        mock.patch.object(Checkpoints, "_write", timed("checkpoint", Checkpoints._write)),
        contextlib.redirect_stdout(None),
        contextlib.suppress(KeyboardInterrupt),
    ):
        train(Config(data=str(folder / "data.npz"), train_size=128 * count, augment="crop,flip", out=folder / "epoch"))
    second, validation = spans["steps"][count : 2 * count], spans["validation"][1][1] - spans["validation"][1][0]
    bare = sum(end - start for start, end in second)
    rest = spans["steps"][-1][0] - second[0][0] - bare - validation
    checkpoint = spans["checkpoint"][-1][1] - spans["checkpoint"][-1][0]
    yield (
        f"An epoch of {count} steps: {bare:.1f} s of steps, {rest:.2f} s of data and logging and {checkpoint:.2f} s of "
        f"checkpoint, or {(bare + rest + checkpoint) / bare:.3f} times its steps. Validation takes {validation:.1f} s."
    )


def time_commands(folder: Path, rounds: int) -> Iterator[str]:
    def seconds(*words: str) -> float:
        environment = os.environ | {"EXGRAD_CACHE": str(folder / "cache")}
        command = [sys.executable, *words]
        return timing.seconds(lambda: subprocess.run(command, env=environment, check=True, capture_output=True))

    exgrad, data, run = ("-m", "exgrad_jax"), f"--data={folder}/data.npz", f"{folder}/digits"
    commands: dict[str, Callable[[int], tuple[str, ...]]] = {
        "`exgrad --help`": lambda _: (*exgrad, "--help"),
        "`exgrad train --help`": lambda _: (*exgrad, "train", "--help"),
        "to the first step, on 50,000 images": lambda n: ("-c", _UNTIL_FIRST_STEP, data, f"--out={folder}/start{n}"),
        "one epoch of digits, tested": lambda n: (*exgrad, "train", "--epochs=1", f"--out={run}{n}"),
        "`exgrad evaluate` of it, 20 images": lambda n: (*exgrad, "evaluate", f"{run}{n}", "--test-size=20"),
        "`exgrad report`": lambda n: (*exgrad, "report", f"{run}{n}", f"--out={folder}/report"),
        "`exgrad export`": lambda n: (*exgrad, "export", f"{run}{n}"),
    }
    yield from timing.table(["command"], ["first time, s", "again, s"])
    for name, words in commands.items():
        first, *later = (seconds(*words(number)) for number in range(1 + rounds))
        yield timing.row([name, f"{first:.1f}", timing.spread(later)])


@shell.plain_errors()
def main() -> None:
    flags = shell.parse(Flags, None, None)
    if flags.rounds < 1 or not set(flags.cases) <= set(Flags.cases):
        raise ValueError(f"--rounds must be 1 or more, and --cases from 0 to {len(CASES) - 1}.")
    use_all_cores()
    write = timing.writer(flags.out, f"{timing.hardware()}; median (least to most) of {flags.rounds} rounds.")
    with tempfile.TemporaryDirectory() as name:
        folder, labels = Path(name), np.arange(60_000) % 10
        images = np.random.default_rng(0).integers(256, size=(len(labels), 32, 32, 3), dtype=np.uint8)
        parts: Any = {
            "x_train": images[:50_000],
            "y_train": labels[:50_000],
            "x_test": images[50_000:],
            "y_test": labels[50_000:],
        }
        np.savez(folder / "data.npz", allow_pickle=False, **parts)
        lines = {
            "steps": time_steps(flags.cases, flags.rounds),
            "epoch": time_epoch(folder),
            "commands": time_commands(folder, flags.rounds),
        }
        for part in flags.parts:
            write("")
            for line in lines[part]:
                write(line)


if __name__ == "__main__":
    main()
