"""What a table holds, before any format."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable

from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.paired import Difference
from exgrad_jax.reporting.runs import FinishedRun

_UNNAMED = "These run folders are of format 1 or 2, and show only that their models have the same name and shapes."


@dataclasses.dataclass(frozen=True)
class Row:
    """Every cell has one value for each of `runs`, all on the same images."""

    label: str
    runs: list[FinishedRun]
    images: int  # tested, or for the coefficients trained on
    cells: dict[str, list[float]]
    warnings: list[list[str]]  # of each run
    remarks: list[str] = dataclasses.field(default_factory=list)  # on the row as a whole
    detail: str = ""  # for the table's second column of text
    paper: dict[str, float] = dataclasses.field(default_factory=dict)
    # A row of differences has these in place of cells.
    differences: dict[str, Difference] = dataclasses.field(default_factory=dict)
    baseline_runs: list[FinishedRun] = dataclasses.field(default_factory=list)

    @property
    def measured(self) -> set[str]:
        return {*self.cells, *self.differences}

    @property
    def notes(self) -> list[str]:
        notes = []
        for warning in dict.fromkeys(warning for own in self.warnings for warning in own):
            seeds = [str(run.seed) for run, own in zip(self.runs, self.warnings, strict=True) if warning in own]
            notes.append(warning if len(seeds) == len(self.runs) else f"Seed {', '.join(seeds)}: {warning}")
        if len(self.runs) > 1 and self.runs[0].record.model_shapes and "model" not in self.runs[0].record.fingerprints:
            notes.append(_UNNAMED)
        return notes + self.remarks


Sections = list[tuple[Block, list[Row]]]


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    columns: dict[str, str]  # the heading of each
    sections: Sections
    images: str = "test images"  # the heading of that column
    detail: str = ""  # the heading of a second column of text, if there is one
    decimals: dict[str, int] = dataclasses.field(default_factory=dict)  # where they are not two
    ranked: bool = False  # whether the highest figures are set in bold
    notes: list[str] = dataclasses.field(default_factory=list)  # on rows that this table lacks

    @property
    def rows(self) -> list[Row]:
        return [row for _, rows in self.sections for row in rows]


def sections(blocks: Iterable[Block], rows_of: Callable[[Group], Iterable[Row]]) -> Sections:
    """The blocks that have any rows, each with its rows."""
    found = ((block, [row for group in block.groups for row in rows_of(group)]) for block in blocks)
    return [(block, rows) for block, rows in found if rows]


def spread(values: list[float]) -> tuple[float, float | None]:
    """The mean and the sample deviation, which one seed does not have."""
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def without_covered[T](items: list[T], covers: Callable[[T, T], bool]) -> list[T]:
    """Drops each item that another one covers. Of several that cover each other, the first stays."""
    kept: list[T] = []
    for item in items:
        if not any(covers(other, item) for other in kept):
            kept = [*(other for other in kept if not covers(item, other)), item]
    return kept
