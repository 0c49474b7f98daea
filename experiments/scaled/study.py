"""Trains and attacks what the study lacks, keeps a summary of each run, and writes the page from those."""

from collections.abc import Sequence
from pathlib import Path

from exgrad_jax.commands import grid, tasks
from exgrad_jax.console import Console
from exgrad_jax.evaluation.evaluate import evaluate
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.results import column
from experiments.benchmarking import timing
from experiments.scaled import page, rows, summaries


def study(scale: Config, out: Path, docs: Path, attacks: Sequence[str], index: int | None, listing: bool) -> None:
    """Seed by seed, so that a study that is cut short can compare all that it has."""
    planned = sorted(((seed, row) for row in rows.rows(scale) for seed in row.seeds), key=lambda pair: pair[0])
    configs = [row.config.updated(seed=seed) for seed, row in planned]
    if len(grid.distinct(configs)) < len(configs):
        raise ValueError("These flags make two rows of the study the same run. Change only its scale.")
    work = tasks.plan(configs, out, ["pgd"], index)
    if not listing:
        page.keep_to_scale(docs, scale)
    # A summary is known by its settings, since the name of a run's folder changes with the format.
    paths = {path: summaries.read(path).record for path in (docs / "results").glob("*.json")}
    failures = []
    for task in work:
        same = (path for path, record in paths.items() if not record.differences(task.record))
        row, path = planned[task.index][1], next(same, docs / "results" / f"{task.run.path.name}.json")
        known = summaries.read(path).right if path.exists() else None
        lacking = {
            name: count
            for name, count in row.lacking(known or {}, task.test_images).items()
            if name in map(column, attacks)
        }
        if listing:
            state = task.state() if known is None else f"lacks {', '.join(lacking)}" if lacking else "summarised"
            name = f"trial {rows.trial_flags(row.config, scale)}" if row.is_trial else row.label
            Console().say(f"{task.index:3}  {name}, seed {task.config.seed}: {state}")
        elif known is None or lacking:
            if failed := tasks.complete([task]):
                failures += failed
                continue
            # A run whose folder was gone must regain all that its summary has before it replaces that.
            had = {name: len(right) for name, right in (known or {}).items() if name in row.attacks}
            for name, count in (had | lacking).items():
                evaluate(task.run, attacks=[name], test_size=count, data=task.config.data)
            summaries.summarise(task.run, row.label, timing.hardware()).write(path)
    if not listing and any(summary.label for summary in page.read(docs)):
        page.write(docs)
        Console().say(f"The results so far are in {docs / 'results.md'}")
    if failures:
        raise ValueError("\n  ".join(["Some runs failed:", *failures]))
