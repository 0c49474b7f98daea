"""Finding the runs to report, and pooling those that differ in the seed alone."""

import collections
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from exgrad_jax.runs.fingerprint import Fingerprint
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.metrics import EpochMetrics
from exgrad_jax.runs.record import RunRecord, short_hash
from exgrad_jax.runs.results import HEADLINE, Evaluation, evaluations_of, last_evaluations, own_curve, own_evaluations

_WEIGHTS = "initial weights fingerprint"


@dataclasses.dataclass(frozen=True, eq=False)
class FinishedRun:
    """What a finished run's folder says."""

    path: Path
    record: RunRecord
    history: list[EpochMetrics]
    checkpoint: str
    evaluations: dict[int, Evaluation]  # of the chosen checkpoint under the run's own threat, by their images
    last_evaluations: dict[int, Evaluation] = dataclasses.field(default_factory=dict)  # likewise, of the last one
    curve: list[Evaluation] = dataclasses.field(default_factory=list)  # the points of accuracy against epsilon
    budgeted: list[Evaluation] = dataclasses.field(default_factory=list)  # as `evaluations`, under other budgets
    tags: dict[str, str] = dataclasses.field(default_factory=dict)  # equal where the runs' fingerprints match

    @property
    def seed(self) -> int:
        return self.record.config.seed

    @property
    def setting(self) -> dict[str, Any]:
        """All that tells one row from another."""
        return self.record.identity | self.tags | {"name": self.record.config.name, "seed": None}

    def has_image_order_of(self, other: "FinishedRun") -> bool:
        """Whether each index stands for the same test image in both. Outside models may crop it differently."""
        ours, theirs = self.record.dataset, other.record.dataset
        if ours.fingerprint["test"] == theirs.fingerprint["test"]:
            return True
        return (
            ours.content is not None and ours.content == theirs.content and self.record.classes == other.record.classes
        )


def read_runs(paths: Sequence[str | os.PathLike[str]]) -> tuple[list[list[FinishedRun]], list[str]]:
    """The runs of each setting in the order of their seeds, and a line for each run that is left out."""
    folders: dict[Path, Run] = {}
    for path in paths:
        if not (found := list(_find(Run(path)))):
            raise FileNotFoundError(f"{os.fspath(path)} is not a run folder, and holds none.")
        folders |= {run.path.resolve(): run for run in found}

    finished, left_out = [], []
    for run in folders.values():
        record = run.record()
        if run.is_finished():
            finished.append(_read(run, record))
        else:
            progress = f"{len(run.metrics())} of {record.config.epochs} epochs"
            cause = "its evaluation is unfinished" if record.outside else f"it is unfinished, after {progress}"
            left_out.append(f"{run.path} is left out: {cause}.")
    if not finished:
        raise ValueError(f"No run has finished, so there is nothing to report. {left_out[0]}")

    _tag(finished)
    settings: dict[str, dict[int, FinishedRun]] = {}
    for one in sorted(finished, key=_thoroughness, reverse=True):
        kept = settings.setdefault(json.dumps(one.setting, sort_keys=True), {}).setdefault(one.seed, one)
        if kept is not one:
            left_out.append(f"{one.path} is left out: it has the settings and the seed of {kept.path}.")
    return [[seeds[seed] for seed in sorted(seeds)] for seeds in settings.values()], left_out


def _read(run: Run, record: RunRecord) -> FinishedRun:
    results = run.results()
    own = {entry["images"]: entry for entry in own_evaluations(run)}
    last = {entry["images"]: entry for entry in last_evaluations(run)}
    others = (entry for entry in results["evaluations"] if entry.get("budget") != results.get("budget"))
    budgeted = [
        entry for entry in others if entry in evaluations_of(results, results | {"budget": entry.get("budget")})
    ]
    return FinishedRun(
        run.path.absolute(), record, run.metrics(), results["checkpoint"], own, last, own_curve(run), budgeted
    )


def _tag(runs: list[FinishedRun]) -> None:
    """Tags each fingerprint after the first one that it matches."""
    seen: dict[str, list[Fingerprint]] = collections.defaultdict(list)
    for run in runs:
        for name, fingerprint in run.record.fingerprints.items():
            seen[name].append(fingerprint)
            run.tags[f"{name} fingerprint"] = short_hash(next(filter(fingerprint.matches, seen[name])).values)

    # Freshly initialised objects differ because their seeds do, unless two with the same seed differ as well.
    fresh = collections.defaultdict(list)
    for run in (run for run in runs if run.record.untrained):
        fresh[json.dumps(run.setting | {_WEIGHTS: None}, sort_keys=True)].append(run)
    for alike in fresh.values():
        if len({(run.seed, run.tags[_WEIGHTS]) for run in alike}) == len({run.seed for run in alike}):
            for run in alike:
                del run.tags[_WEIGHTS]


def _find(run: Run) -> Iterator[Run]:
    if run.exists():
        yield run
    elif run.path.is_dir():
        for child in sorted(filter(Path.is_dir, run.path.iterdir())):
            # Beside the runs there may be an exported model's config.json, or a link that leads in a circle.
            is_run = any((child / name).exists() for name in ("metrics.jsonl", "results.json"))
            if is_run or not (child.is_symlink() or Run(child).exists()):
                yield from _find(Run(child))


def _thoroughness(run: FinishedRun) -> list[int]:
    """Which of two copies to keep. It must not look at their accuracies."""
    return [
        max((images for images, entry in run.evaluations.items() if entry.get(name) is not None), default=0)
        for name in reversed(HEADLINE)
    ]
