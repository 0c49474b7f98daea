"""The tables of test accuracy: overall, by class, against ε, and on images that were made against another model."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from exgrad_jax.attacks.catalog import budget_of
from exgrad_jax.console import threat_text
from exgrad_jax.reporting import published
from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.reporting.tables import Row, Sections, Table, sections, without_covered
from exgrad_jax.runs.config import flag
from exgrad_jax.runs.results import HEADLINE, TITLES, Evaluation, attack_name, has_old_attack

COLUMNS = {name: TITLES[name] for name in HEADLINE}

_FEW_IN_A_CLASS = 30
_OVER_SEEDS = "in %: mean ± sample deviation over the seeds."
_UNPUBLISHED = "The paper does not publish its 100 ImageNet classes, so its figures are on other images."
_OLD_ATTACK = "An attack has been changed since it gave these figures. Run exgrad evaluate again."
_SKEWED = "This sample gives every class the same weight, which the test set does not. Run exgrad evaluate again."
_SMALL_CLASS = f"A class has under {_FEW_IN_A_CLASS} of these images, so its accuracy is very uncertain."


def accuracy_table(blocks: list[Block]) -> Table:
    found = sections(blocks, _rows_with_other_figures)
    caption = f"Test accuracy {_OVER_SEEDS} A row has the same images and seeds in every column."
    caption += caveats(found)
    bounds: dict[int, float] = collections.defaultdict(float)
    for row in (row for _, rows in found for row in rows if "quick" in row.cells and "autoattack" not in row.cells):
        for audit in filter(None, (run.evaluations[row.images].get("quick_audit") for run in row.runs)):
            bounds[row.images] = max(bounds[row.images], math.ceil(round(100 * audit["bound"], 6)) / 100)
    if bounds:
        most = ", ".join(f"{bounds[images]:.2f} points on {images:,} images" for images in sorted(bounds, reverse=True))
        caption += f" For each run, at 95% confidence, it is lower by at most {most}."
    return Table("accuracy", "Test accuracy", caption, COLUMNS, found, ranked=True)


def class_tables(blocks: list[Block]) -> Iterator[Table]:
    """The rows of the accuracy table, with every class given the same weight, and with the worst class alone."""
    kinds: list[tuple[str, str, str, Callable[[list[float]], float]]] = [
        ("balanced", "Balanced accuracy", "The mean of the classes' test accuracies,", statistics.fmean),
        ("worst-class", "Worst-class accuracy", "Test accuracy of each run's worst class under each attack,", min),
    ]
    for name, title, meaning, reduce in kinds:
        found = sections(blocks, functools.partial(_class_rows, reduce=reduce))
        yield Table(name, title, f"{meaning} {_OVER_SEEDS}{caveats(found)}", COLUMNS, found, ranked=True)


def epsilon_table(blocks: list[Block]) -> Table:
    found = sections(blocks, _epsilon_rows)
    caption = f"Test accuracy under each threat, {_OVER_SEEDS}{caveats(found)}"
    return Table("epsilon", "Accuracy against ε", caption, COLUMNS, found, detail="threat", ranked=True)


def transfer_table(blocks: list[Block]) -> Table:
    caption = f"Test accuracy on images that were made against another model, {_OVER_SEEDS} It overstates robustness."
    found = sections(blocks, _transfer_rows)
    return Table("transfer", "Transfer attacks", caption, {"accuracy": "accuracy"}, found, detail="made against")


def accuracy_rows(group: Group) -> list[Row]:
    """The leading row, which goes beyond PGD if any does, then each that has more images, seeds or attacks."""
    rows = []
    for row in _rows(group.label, {run: run.evaluations for run in group.runs}):
        paper = published.accuracy(row.runs[0], row.images)
        remarks = [_UNPUBLISHED] if paper and published.place(row.runs[0])[0] == "imagenet100" else []
        rows.append(dataclasses.replace(row, paper=paper, remarks=remarks))
    return rows


def caveats(found: Sections) -> str:
    """What a reader must know of the attacks in these rows, for the end of a caption."""
    return attack_caveats(name for _, rows in found for row in rows for name in row.measured)


def attack_caveats(attacks: Iterable[str]) -> str:
    texts = {
        "pgd": " PGD alone overstates robustness.",
        "rand": f" “{TITLES['rand']}” is AutoAttack for randomised models, as a mean over random draws.",
        "quick": f" “{TITLES['quick']}” only estimates AutoAttack, which can be lower.",
    }
    shown = set(attacks)
    return "".join(text for name, text in texts.items() if name in shown)


def warnings_of(entry: Evaluation, run: FinishedRun) -> list[str]:
    warnings = [*entry["warnings"], *([_OLD_ATTACK] if has_old_attack(entry) else [])]
    if run.record.dataset.rules == 1 and "by_class" in entry and _is_skewed(entry, run):
        warnings.append(_SKEWED)
    if not entry.get("standard", True) and not any("not standard" in warning for warning in warnings):
        warnings.append("This is not standard AutoAttack: there are too few classes for the DLR loss.")
    return warnings


def _rows_with_other_figures(group: Group) -> Iterator[Row]:
    """A run's first row gets a note for each figure that has no column, since it may be the lowest."""
    noted: set[FinishedRun] = set()
    for row in accuracy_rows(group):
        notes = [[] if run in noted else list(_other_figures(run)) for run in row.runs]
        noted |= set(row.runs)
        yield dataclasses.replace(row, warnings=[a + b for a, b in zip(row.warnings, notes, strict=True)])


def _other_figures(run: FinishedRun) -> Iterator[str]:
    for entry in (*run.evaluations.values(), *run.budgeted):
        budget = entry.get("budget") or {}
        flags = "".join(f" {flag(name)}={size}" for name, size in budget.items())
        for key in (key for key in TITLES if entry.get(key) is not None):
            if budget.keys() & set(budget_of(attack_name(key))) if entry in run.budgeted else key not in HEADLINE:
                how = f" with{flags}" if flags else " alone"
                yield f"{TITLES[key]}{how} gives {entry[key]:.2f} on {entry['images']:,} images."


def _rows(label: str, evaluations: dict[FinishedRun, dict[int, Evaluation]]) -> list[Row]:
    """From each run's evaluations of one threat, by their images."""
    rows = []
    for images in {images for own in evaluations.values() for images in own}:
        entries = {run: own[images] for run, own in evaluations.items() if images in own}
        known = {run: {name for name in HEADLINE if entry.get(name) is not None} for run, entry in entries.items()}
        # What all the seeds share is wanted too, even if each has something more.
        for names in {*map(frozenset, known.values()), frozenset(set.intersection(*known.values()))}:
            runs = [run for run in entries if known[run] >= names]
            cells = {name: [entries[run][name] for run in runs] for name in HEADLINE if name in names}
            warnings = [warnings_of(entries[run], run) for run in runs]
            rows.append(Row(label, runs, images, cells, warnings))
    return sorted(without_covered(rows, covers), key=_strength, reverse=True)


def covers(a: Row, b: Row) -> bool:
    """Whether `a` has all the images, seeds and attacks of `b`."""
    has_runs = set(a.runs) >= set(b.runs) and set(a.baseline_runs) >= set(b.baseline_runs)
    return has_runs and a.images >= b.images and a.measured >= b.measured


def _strength(row: Row) -> tuple[Any, ...]:
    """Seeds count before attacks: a seed that APGD breaks on every image gets its AutoAttack figure for free."""
    attacks = [name in row.cells for name in reversed(HEADLINE)]
    return bool(row.cells.keys() - {"clean", "pgd"}), len(row.runs), len(row.cells), attacks, row.images


def _is_skewed(sample: Evaluation, run: FinishedRun) -> bool:
    """Whether a class's count is over four standard errors, and one image, from its share of the largest sample."""
    whole = run.evaluations[max(run.evaluations)]
    counts = {row["class"]: row["images"] for row in sample["by_class"]}
    expected = {row["class"]: row["images"] * sample["images"] / whole["images"] for row in whole["by_class"]}
    return any(abs(counts.get(name, 0) - count) > 1 + 4 * count**0.5 for name, count in expected.items())


def _class_rows(group: Group, reduce: Callable[[list[float]], float]) -> Iterator[Row]:
    for row in accuracy_rows(group):
        by_run = [run.evaluations[row.images]["by_class"] for run in row.runs]
        if not all(by_run):
            continue
        cells = {name: [reduce([line[name] for line in lines]) for lines in by_run] for name in row.cells}
        sizes, classes = [line["images"] for line in by_run[0]], len(group.record.classes)
        remarks = [_SMALL_CLASS] if min(sizes) < _FEW_IN_A_CLASS else []
        if len(sizes) < classes:
            remarks.append(f"These images hold only {len(sizes):,} of the {classes:,} classes.")
        yield Row(row.label, row.runs, row.images, cells, row.warnings, remarks)


def _epsilon_rows(group: Group) -> Iterator[Row]:
    for epsilon in sorted({point["epsilon"] for run in group.runs for point in run.curve}):
        points = {run: {own["images"]: own for own in run.curve if own["epsilon"] == epsilon} for run in group.runs}
        for row in _rows(group.label, points):
            seeds = ", ".join(str(run.seed) for run in row.runs)
            remarks = [f"Only seed {seeds} has this ε."] if len(row.runs) < len(group.runs) else []
            yield dataclasses.replace(row, remarks=remarks, detail=threat_text(group.record.config.norm, epsilon))


def _transfer_rows(group: Group) -> list[Row]:
    """Seeds are pooled only where the images were made against the same weights."""
    accuracies: dict[tuple[str, str, int], dict[FinishedRun, float]] = collections.defaultdict(dict)
    for run in group.runs:
        for images, entry in run.evaluations.items():
            for transfer in entry.get("transfers", []):
                accuracies[transfer["from"], transfer["weights"], images][run] = transfer["accuracy"]
    rows = []
    for (name, weights, images), own in sorted(accuracies.items()):
        warnings = [warnings_of(run.evaluations[images], run) for run in own]
        cells, source = {"accuracy": list(own.values())}, f"{name}, weights {weights[:8]}"
        rows.append(Row(group.label, list(own), images, cells, warnings, detail=source))
    return without_covered(rows, lambda a, b: a.detail == b.detail and covers(a, b))
