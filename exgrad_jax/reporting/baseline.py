"""The table of `--baseline`: finding the row that it names, and each other row's paired difference from that one."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from exgrad_jax.evaluation.store import image_scores
from exgrad_jax.reporting.accuracy import COLUMNS, accuracy_rows, caveats, covers
from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.paired import CONFIDENCE, paired_difference
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.reporting.tables import Row, Table, without_covered
from exgrad_jax.runs.folder import Run

_ONE_SEED = "A side with one seed counts as a fixed model: its spread over seeds is left out of the interval."
_USE_A_FOLDER = "Give the whole name, or one of the row's run folders."


class _NoVerdicts(Exception):
    """A run folder lacks the verdicts behind one of its figures."""


def difference_tables(blocks: list[Block], name: str) -> Iterator[Table]:
    """That of the best checkpoints, and that of the last ones if it shows anything else."""
    named = _named(blocks, name)
    if not (table := _table(blocks, named)).sections:
        raise ValueError(" ".join([f"--baseline={name} has no row to be compared with.", *table.notes]))
    yield table

    runs = (run for block in blocks for group in block.groups for run in group.runs)
    if any(run.last_evaluations not in ({}, run.evaluations) for run in runs):
        ended, paths = [own for own in map(_at_the_end, blocks) if own.groups], {g.runs[0].path for _, g in named}
        unevaluated = [group for _, group in named if not all(run.last_evaluations for run in group.runs)]
        named = [(block, group) for block in ended for group in block.groups if group.runs[0].path in paths]
        title = f"{table.title}, at the last checkpoint"
        yield dataclasses.replace(_table(ended, named, unevaluated), name="differences-last", title=title)


def _table(blocks: list[Block], named: list[tuple[Block, Group]], unevaluated: Sequence[Group] = ()) -> Table:
    """A block that has no baseline borrows it from one with the same test images and threat."""
    found, notes = [], []
    for block in blocks:
        own = [pair for pair in named if pair[0] is block]
        candidates = own or [pair for pair in named if any(_can_pair(group, pair[1]) for group in block.groups)]
        if len(candidates) != 1:
            several = "several other blocks have the baseline's name. Give one of its run folders as --baseline."
            cause = several if candidates else "the baseline has other test images or another threat."
            if not candidates and any(_can_pair(group, other) for group in block.groups for other in unevaluated):
                cause = "the baseline's last checkpoint has not been evaluated for every seed."
            notes.append(f"{block.title} has no differences: {cause}")
            continue
        ((home, baseline),) = candidates
        rows = []
        for group in (group for group in block.groups if group is not baseline):
            compared, causes = _compare(group, baseline)
            rows += compared
            notes += [f"{group.label} of {block.title} lacks differences: {cause}" for cause in causes]
        if rows:
            where = "" if home is block else f" of {home.title}, {home.recipe}, chosen by {home.chosen_by}"
            found.append((dataclasses.replace(block, baseline=baseline.label + where), rows))
    caption = (
        f"Test accuracy minus the baseline's, in points, paired by image, ± half of its {CONFIDENCE:.0%} confidence "
        f"interval over images and seeds. The seeds are the row's / the baseline's.{caveats(found)}"
    )
    return Table("differences", "Differences from the baseline", caption, COLUMNS, found, notes=notes)


def _at_the_end(block: Block) -> Block:
    """The block's last checkpoints, for the settings where every seed's has been evaluated."""
    groups = [
        Group(group.label, [dataclasses.replace(run, evaluations=run.last_evaluations) for run in group.runs])
        for group in block.groups
        if all(run.last_evaluations for run in group.runs)
    ]
    return dataclasses.replace(block, chosen_by="the end of training", groups=groups)


def _named(blocks: list[Block], name: str) -> list[tuple[Block, Group]]:
    """The rows that `name` means, at most one in each block."""
    rows, wanted = [(block, group) for block in blocks for group in block.groups], name.strip().casefold()
    tests: list[Callable[[Group], bool]] = [
        lambda group: group.label == name,
        lambda group: any(run.path.resolve() == Path(name).expanduser().resolve() for run in group.runs),
        lambda group: group.label.casefold() == wanted,
        lambda group: group.label.casefold().startswith(f"{wanted}, "),
    ]
    for test in tests:
        found = [(block, group) for block, group in rows if test(group)]
        if len({id(block) for block, _ in found}) < len(found) or len({group.label for _, group in found}) > 1:
            raise ValueError(f"--baseline={name} fits several rows. {_USE_A_FOLDER}{_listed(found)}")
        if found:
            return found
    raise ValueError(f"--baseline={name} names no row. {_USE_A_FOLDER}{_listed(rows)}")


def _listed(rows: list[tuple[Block, Group]]) -> str:
    return "".join(
        f'\n  "{group.label}" of {block.title}, chosen by {block.chosen_by}: {group.runs[0].path}'
        for block, group in rows
    )


def _can_pair(group: Group, baseline: Group) -> bool:
    ours, theirs = group.record.config, baseline.record.config
    is_same_threat = (ours.norm, ours.epsilon) == (theirs.norm, theirs.epsilon)
    return is_same_threat and group.runs[0].has_image_order_of(baseline.runs[0])


def _compare(group: Group, baseline: Group) -> tuple[list[Row], list[str]]:
    """A row for each pair of their accuracy rows that adds something, and why any is missing."""
    if not _can_pair(group, baseline):
        return [], ["its test images are not those of the baseline, in the same order."]
    rows: list[Row] = []
    causes, scores = [], functools.cache(_scores)
    for ours in accuracy_rows(group):
        for theirs in accuracy_rows(baseline):
            try:
                rows += _difference_row(ours, theirs, scores)
            except _NoVerdicts as error:
                causes.append(str(error))
    rows = without_covered(rows, covers)
    return rows, list(dict.fromkeys(causes or ([] if rows else ["it shares under two images with the baseline."])))


def _difference_row(ours: Row, theirs: Row, scores: Callable[[FinishedRun, int, str], np.ndarray]) -> Iterator[Row]:
    """On the images and attacks that both have, with all the seeds of each."""
    same_seeds = [run.seed for run in ours.runs] == [run.seed for run in theirs.runs]
    differences, images = {}, 0
    for name in (name for name in ours.cells if name in theirs.cells):
        first, second = (np.array([scores(run, row.images, name) for run in row.runs]) for row in (ours, theirs))
        shared = np.isfinite(first).all(0) & np.isfinite(second).all(0)
        if (images := int(shared.sum())) < 2:
            return
        differences[name] = paired_difference(first[:, shared], second[:, shared], same_seeds=same_seeds)

    remarks = [f"The baseline: {note}" for note in dataclasses.replace(theirs, remarks=[]).notes]
    if any(len(row.runs) == 1 and not row.runs[0].record.outside for row in (ours, theirs)):
        remarks.append(_ONE_SEED)
    steps = [row.runs[0].record.config.eval_attack_steps for row in (ours, theirs)]
    if "pgd" in differences and steps[0] != steps[1]:
        remarks.append(f"PGD takes {steps[0]} steps here and {steps[1]} for the baseline.")
    yield Row(
        ours.label, ours.runs, images, {}, ours.warnings, remarks, differences=differences, baseline_runs=theirs.runs
    )


def _scores(run: FinishedRun, images: int, name: str) -> np.ndarray:
    try:
        return image_scores(Run(run.path), run.evaluations[images], name)
    except (OSError, ValueError) as error:
        raise _NoVerdicts(f"{run.path} lacks the verdicts behind its figures. Run exgrad evaluate again.") from error
