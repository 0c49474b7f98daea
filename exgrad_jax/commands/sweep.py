"""`exgrad sweep`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

from exgrad_jax.backend import cores, shares
from exgrad_jax.commands import grid, shell, train
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.files import local_folder
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.results import read_attacks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(train.Flags):
    """Trains and evaluates what is missing of every combination. Run it again to go on where it stopped.

    Each flag of `exgrad train` takes several values here: --method awp exgrad --radius 0.8 1.0 --seed=0,1,2.
    --out is the folder that holds the run folders, by default runs.
    """

    attacks: tuple[str, ...] = ("pgd", "apgd-ce", "apgd-t", "autoattack")
    """What each run is evaluated with: any of the attacks of exgrad evaluate, such as quick."""
    last: bool = False
    """Evaluates the last checkpoint as well as the best, to show robust overfitting."""
    list: bool = False
    """Shows each run's index, state and estimated cost, and trains nothing."""
    index: int | None = None
    """Does only this run, counted from 0, as in a cluster's job array."""
    parallel: int | None = None
    """How many runs go at once, each on its share of the GPUs or cores. By default one for each GPU."""
    out: tyro.conf.Suppress[Path] = Path("runs")
    file: tyro.conf.Suppress[dict[str, Any] | None] = None  # what --config holds


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    flags, axes = parse(Flags, arguments, "exgrad sweep")
    configs = grid.combinations(Config(), axes, flags.file)
    grid.check_all_used(axes, configs)
    sweep(configs, flags)


def parse[F: Flags](kind: type[F], arguments: list[str], prog: str | None) -> tuple[F, grid.Axes]:
    axes, rest = grid.read_axes(arguments, prog)
    flags = shell.parse(kind, rest, prog)
    shell.set_up_process()
    file = grid.read_file(flags.config, axes)
    out, *others = axes.pop("out", [file.pop("out", None) or flags.out])
    if others:
        raise ValueError("--out takes one value: the folder that holds the run folders.")
    return dataclasses.replace(flags, out=local_folder(out), file=file), axes


def sweep(configs: list[Config], flags: Flags, finish: Callable[[list[Run]], None] | None = None) -> None:
    """Does what `flags` ask for. After a whole sweep `finish` gets its runs, even if some failed."""
    attacks = read_attacks(flags.attacks)
    if any(config.distributed for config in configs):
        raise ValueError("A sweep does each run on one host. Leave out --distributed, and give each host an --index.")
    if flags.parallel is not None and flags.parallel < 1:
        raise ValueError(f"--parallel={flags.parallel} must be 1 or more.")
    from exgrad_jax.commands import parallel, tasks

    runs = len(grid.distinct(configs)) if flags.index is None else 1
    at_once = min(flags.parallel or max(len(shares.usable_gpus()), 1), runs)
    parts = shares.divide(at_once, cores.usable_cores(), one_gpu_each=flags.parallel is None)

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if at_once == 1 else parallel.in_process(parts[0], function, *arguments)

    planned = call(tasks.plan, configs, flags.out, attacks, ("best", "last") if flags.last else ("best",), flags.index)
    if flags.list:
        call(tasks.show, planned, min(at_once, len(shares.usable_gpus()) or at_once))
        return
    failures = tasks.complete(planned) if at_once == 1 else parallel.complete(planned, parts)
    if finish and flags.index is None and any(task.run.is_finished() for task in planned):
        finish([task.run for task in planned if task.run.exists()])
    if failures:
        raise ValueError("\n  ".join([f"{len(failures)} of {len(planned)} runs failed:", *failures]))
