"""Finding the runs to report, and pooling those that differ in the seed alone."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from exgrad_jax.training import identity
from exgrad_jax.training.history import Line
from exgrad_jax.training.run import Run
from exgrad_jax.training.verdicts import HEADLINE, own_evaluations


@dataclasses.dataclass(frozen=True, eq=False)
class Finished:
    """What a finished run's folder says."""

    path: Path
    record: identity.Record
    history: list[Line]
    checkpoint: str
    evaluations: dict[int, dict[str, Any]]  # of the chosen checkpoint under the run's own threat, by their images

    @property
    def seed(self) -> int:
        return int(self.record["seed"])

    @property
    def setting(self) -> dict[str, Any]:
        """All that can change the results, but the seed."""
        return {name: value for name, value in identity.science(self.record).items() if name != "--seed"}


def read_runs(paths: Sequence[str | os.PathLike[str]]) -> tuple[list[list[Finished]], list[str]]:
    """The runs of each setting in the order of their seeds, and a line for each run that is left out."""
    folders: dict[Path, Run] = {}
    for path in paths:
        if not (found := list(_find(Run(path)))):
            raise FileNotFoundError(f"{os.fspath(path)} is not a run folder, and holds none.")
        folders |= {run.path.resolve(): run for run in found}

    finished, left_out = [], []
    for run in folders.values():
        record, results, history = run.record(), run.results(), run.metrics()
        if not results.get("finished"):
            left_out.append(
                f"{run.path} is left out: it is unfinished, after {len(history)} of {record['epochs']} epochs."
            )
            continue
        if [line["epoch"] for line in history] != list(range(1, record["epochs"] + 1)):
            raise ValueError(
                f"{run.path / 'metrics.jsonl'} must have each of the run's {record['epochs']} epochs once."
            )
        evaluations = {entry["images"]: entry for entry in own_evaluations(results)}
        finished.append(Finished(run.path.absolute(), record, history, results["checkpoint"], evaluations))
    if not finished:
        raise ValueError(f"No run has finished, so there is nothing to report. {left_out[0]}")

    settings: dict[str, dict[int, Finished]] = {}
    for one in sorted(finished, key=_thoroughness, reverse=True):
        kept = settings.setdefault(json.dumps(one.setting), {}).setdefault(one.seed, one)
        if kept is not one:
            left_out.append(f"{one.path} is left out: it has the settings and the seed of {kept.path}.")
    return [[seeds[seed] for seed in sorted(seeds)] for seeds in settings.values()], left_out


def _find(run: Run) -> Iterator[Run]:
    if run.exists():
        yield run
    elif run.path.is_dir():
        for child in sorted(run.path.iterdir()):
            # Beside the runs there may be an exported model's config.json, or a link that leads in a circle.
            is_run = any((child / name).exists() for name in ("metrics.jsonl", "results.json"))
            if is_run or not (child.is_symlink() or Run(child).exists()):
                yield from _find(Run(child))


def _thoroughness(run: Finished) -> list[int]:
    """Which of two copies to keep. It must not look at their accuracies."""
    return [
        max((images for images, entry in run.evaluations.items() if entry[name] is not None), default=0)
        for name in reversed(HEADLINE)
    ]
