"""The numbers of the tables, before any format."""

import dataclasses
import statistics
from typing import Any

from exgrad_jax.reporting import published
from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.runs.results import HEADLINE, TITLES, Evaluation, has_old_attack

_COEFFICIENTS = {
    "beta_clean": "beta_clean",
    "p_clean": "p_clean",
    "p_clean_below_zero": "p_clean below 0, %",
    "norm_ratio": "norm ratio",
}
_UNPUBLISHED = "The paper does not publish its 100 ImageNet classes, so its figures are on other images."
_UNNAMED = "These run folders are of format 1 or 2, and show only that their models have the same name and shapes."
_OLD_ATTACK = "An attack has been changed since it gave these figures. Run exgrad evaluate again."
_SKEWED = "This sample gives every class the same weight, which the test set does not. Run exgrad evaluate again."


@dataclasses.dataclass(frozen=True)
class Row:
    """Every cell has one value for each of `runs`, all on the same images."""

    label: str
    runs: list[FinishedRun]
    images: int  # tested, or for the coefficients trained on
    cells: dict[str, list[float]]
    paper: dict[str, float]
    warnings: list[list[str]]  # of each run

    @property
    def notes(self) -> list[str]:
        notes = []
        for warning in dict.fromkeys(warning for own in self.warnings for warning in own):
            seeds = [str(run.seed) for run, own in zip(self.runs, self.warnings, strict=True) if warning in own]
            notes.append(warning if len(seeds) == len(self.runs) else f"Seed {', '.join(seeds)}: {warning}")
        if len(self.runs) > 1 and self.runs[0].record.model_shapes and "model" not in self.runs[0].record.fingerprints:
            notes.append(_UNNAMED)
        return notes + ([_UNPUBLISHED] if self.paper and published.place(self.runs[0])[0] == "imagenet100" else [])


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    columns: dict[str, str]
    decimals: dict[str, int]
    images: str  # the heading of that column
    sections: list[tuple[Block, list[Row]]]


def spread(values: list[float]) -> tuple[float, float | None]:
    """The mean and the sample deviation, which one seed does not have."""
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def make_tables(blocks: list[Block]) -> list[Table]:
    accuracy = Table(
        "accuracy",
        "Test accuracy",
        "In %: mean and sample deviation over the seeds. A row uses one set of test images and the same seeds "
        "throughout; a setting has further rows where other attacks, images or seeds were measured. A dash was not "
        "measured. PGD alone overstates robustness.",
        {name: TITLES[name] for name in HEADLINE},
        dict.fromkeys(HEADLINE, 2),
        "test images",
        [(block, [row for group in block.groups for row in accuracy_rows(group)]) for block in blocks],
    )
    mixed = [(block, [_coefficient_row(group) for group in block.groups if group.is_exgrad]) for block in blocks]
    coefficients = Table(
        "coefficients",
        "Coefficients",
        "Means over the training steps: of the last quarter of the epochs for beta_clean, p_clean and the share of "
        "batches where it is negative; of the whole run for the ratio of the update's norm to AWP's.",
        _COEFFICIENTS,
        dict.fromkeys(_COEFFICIENTS, 3) | {"p_clean_below_zero": 2},
        "training images",
        [(block, rows) for block, rows in mixed if rows],
    )
    return [table for table in (accuracy, coefficients) if table.sections]


def accuracy_rows(group: Group) -> list[Row]:
    """The leading row, which goes beyond PGD if any does, then each that has more images, seeds or attacks."""
    rows = []
    for images in {images for run in group.runs for images in run.evaluations}:
        entries = {run: run.evaluations[images] for run in group.runs if images in run.evaluations}
        known = {run: {name for name in HEADLINE if entry[name] is not None} for run, entry in entries.items()}
        # What all the seeds share is wanted too, even if each has something more.
        for names in {*map(frozenset, known.values()), frozenset(set.intersection(*known.values()))}:
            runs = [run for run in entries if known[run] >= names]
            cells = {name: [entries[run][name] for run in runs] for name in HEADLINE if name in names}
            warnings = [_warnings(entries[run], run) for run in runs]
            rows.append(Row(group.label, runs, images, cells, published.accuracy(runs[0], images), warnings))
    rows = [row for row in rows if not any(other is not row and _covers(other, row) for other in rows)]
    return sorted(rows, key=_strength, reverse=True)


def _covers(a: Row, b: Row) -> bool:
    return a.images >= b.images and set(a.runs) >= set(b.runs) and a.cells.keys() >= b.cells.keys()


def _strength(row: Row) -> tuple[Any, ...]:
    """Seeds count before attacks: a seed that APGD breaks on every image gets its AutoAttack figure for free."""
    attacks = [name in row.cells for name in reversed(HEADLINE)]
    return bool(row.cells.keys() - {"clean", "pgd"}), len(row.runs), len(row.cells), attacks, row.images


def _warnings(entry: Evaluation, run: FinishedRun) -> list[str]:
    warnings = [*entry["warnings"], *([_OLD_ATTACK] if has_old_attack(entry) else [])]
    if run.record.dataset.rules == 1 and _is_skewed(entry, run.evaluations[max(run.evaluations)]):
        warnings.append(_SKEWED)
    if not entry["standard"] and not any("not standard" in warning for warning in warnings):
        warnings.append("This is not standard AutoAttack: there are too few classes for the DLR loss.")
    return warnings


def _is_skewed(sample: Evaluation, whole: Evaluation) -> bool:
    """Whether a class's count is over four standard errors, and one image, from its share of the larger set."""
    counts = {row["class"]: row["images"] for row in sample["by_class"]}
    expected = {row["class"]: row["images"] * sample["images"] / whole["images"] for row in whole["by_class"]}
    return any(abs(counts.get(name, 0) - count) > 1 + 4 * count**0.5 for name, count in expected.items())


def _coefficient_row(group: Group) -> Row:
    cells = {}
    for name in _COEFFICIENTS:
        first = 0 if name == "norm_ratio" else 3 * group.record.config.epochs // 4
        values = [[line[name] for line in run.history[first:]] for run in group.runs]
        if not any(None in own for own in values):
            cells[name] = [statistics.fmean(own) * (100 if name.endswith("below_zero") else 1) for own in values]
    images, paper = group.record.dataset.images["train"], published.coefficients(group.runs[0])
    return Row(group.label, group.runs, images, cells, paper, [[] for _ in group.runs])
