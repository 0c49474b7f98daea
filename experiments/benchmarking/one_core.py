"""Our step in a process that may use only one core, to show what the other cores add."""

import os
from collections.abc import Hashable

from exgrad_jax.commands import shell
from exgrad_jax.runs.config import Config
from experiments.benchmarking.steps import BareStep

_steps: dict[Hashable, BareStep] = {}


def start() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    shell.set_up_process()


def prepare(key: Hashable, config: Config, classes: int, side: int) -> None:
    _steps[key] = BareStep(config, classes, side)
    run(key, 1)


def run(key: Hashable, steps: int) -> None:
    _steps[key].run(steps)
