"""`exgrad sweep`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import tyro

from exgrad_jax.commands import grid, shell
from exgrad_jax.training.config import Config
from exgrad_jax.training.run import Run
from exgrad_jax.training.verdicts import read_attacks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags:
    """Trains and evaluates what is missing of every combination. Run it again to go on where it stopped.

    Each flag of `exgrad train` takes several values here: --method awp exgrad --radius 0.8 1.0 --seed=0,1,2.
    --out is the folder that holds the run folders, by default runs.
    """

    attacks: tuple[str, ...] = ("pgd", "apgd-ce", "apgd-t", "autoattack")
    """What each run is evaluated with: some of clean, pgd, apgd-ce, apgd-t, fab-t, square and autoattack."""
    list: bool = False
    """Shows each run's index, state and estimated cost, and trains nothing."""
    index: int | None = None
    """Does only this run, counted from 0, as in a cluster's job array."""
    config: Annotated[Config, tyro.conf.arg(name="")] = Config()  # for --help and --out; the rest is the grid's

    @property
    def out(self) -> Path:
        return Path(self.config.out or "runs").expanduser()


F = TypeVar("F", bound=Flags)


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    flags, axes = parse(Flags, arguments, "exgrad sweep")
    sweep(grid.combinations(Config(), axes), flags)


def parse(kind: type[F], arguments: list[str], prog: str | None) -> tuple[F, grid.Axes]:
    axes, rest = grid.read_axes(arguments, prog)
    return shell.parse(kind, rest, prog), axes


def sweep(configs: list[Config], flags: Flags, finish: Callable[[list[Run]], None] | None = None) -> None:
    """Does what `flags` ask for. After a whole sweep `finish` gets its runs, even if some failed."""
    columns = read_attacks(flags.attacks)
    if any(config.distributed for config in configs):
        raise ValueError("A sweep does each run on one host. Leave out --distributed, and give each host an --index.")
    shell.set_up_process()
    from exgrad_jax.commands import tasks

    planned = tasks.plan(configs, flags.out, columns, flags.index)
    if flags.list:
        tasks.show(planned)
        return
    failures = tasks.complete(planned)
    if finish and flags.index is None and any(task.run.is_finished() for task in planned):
        finish([task.run for task in planned if task.run.exists()])
    if failures:
        raise ValueError("\n  ".join([f"{len(failures)} of {len(planned)} runs failed:", *failures]))
