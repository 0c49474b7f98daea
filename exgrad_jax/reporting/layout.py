"""A table in plain strings, so that every format shows the same."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from exgrad_jax.reporting import published
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.reporting.tables import Row, Table, spread

_BOLD = " Bold is the highest of a block's rows on the same images, however small its lead."


class Cell(NamedTuple):
    text: str
    plus_minus: str = ""
    bold: bool = False

    def __str__(self) -> str:
        return f"{self.text} ± {self.plus_minus}" if self.plus_minus else self.text


class Line(NamedTuple):
    cells: list[Cell]
    runs: list[FinishedRun]  # a line of the paper's has none


@dataclasses.dataclass(frozen=True)
class Layout:
    table: Table
    caption: str
    header: list[str]
    text_columns: int  # the first so many hold text, and the others numbers
    sections: list[tuple[str, list[Line]]]
    notes: list[str]

    def sources(self) -> Iterator[str]:
        """A line for each run behind the table."""
        for block, rows in self.table.sections:
            labels = {run: "the baseline" for row in rows for run in row.baseline_runs}
            for run, label in (labels | {run: row.label for row in rows for run in row.runs}).items():
                yield f"Of {block.title}, {label}, seed {run.seed}: {run.path}"


def lay_out(table: Table, left_out: list[str]) -> Layout:
    notes = list(dict.fromkeys(note for row in table.rows for note in row.notes))
    names = [name for name in table.columns if any(name in row.measured or name in row.paper for row in table.rows)]

    def lines(rows: list[Row]) -> Iterator[Line]:
        best = {name: _best(rows, name, table.decimals.get(name, 2)) if table.ranked else [] for name in names}
        for place, row in enumerate(rows):
            marks = "".join(f" [{notes.index(note) + 1}]" for note in row.notes)
            seeds = " / ".join(str(len(runs)) for runs in (row.runs, row.baseline_runs) if runs)
            texts = [row.label + marks, *([row.detail] if table.detail else []), seeds, f"{row.images:,}"]
            cells = [_cell(row, name, table.decimals.get(name, 2))._replace(bold=place in best[name]) for name in names]
            yield Line([*map(Cell, texts), *cells], row.runs + row.baseline_runs)
            if row.paper:
                figures = [_number(row.paper.get(name), table.decimals.get(name, 2)) or "–" for name in names]
                yield Line([*map(Cell, [published.LABEL, "3", "", *figures])], [])

    sections = [(block.heading, list(lines(rows))) for block, rows in table.sections]
    cells = [cell for _, own in sections for line in own for cell in line.cells]
    caption = table.caption + _BOLD * any(cell.bold for cell in cells)
    caption += " A dash was not measured." * (Cell("–") in cells)
    texts = ["method", *filter(None, [table.detail])]
    header = [*texts, "seeds", table.images, *(table.columns[name] for name in names)]
    numbered = [f"[{number}] {note}" for number, note in enumerate(notes, 1)]
    return Layout(table, caption, header, len(texts), sections, [*numbered, *table.notes, *left_out])


def _best(rows: list[Row], name: str, decimals: int) -> list[int]:
    """The places of the rows that lead a column, as it is printed, among two or more settings that compare."""
    rivals: dict[Any, dict[str, int]] = collections.defaultdict(dict)
    # A setting competes with its row of the most seeds, so that it cannot win with a lucky few of them.
    for place, row in sorted(enumerate(rows), key=lambda pair: -len(pair[1].runs)):
        if name in row.cells:
            rivals[_conditions(row, name)].setdefault(row.label, place)
    best = []
    for places in (own.values() for own in rivals.values() if len(own) > 1):
        means = {place: round(statistics.fmean(rows[place].cells[name]), decimals) for place in places}
        best += [place for place, mean in means.items() if mean == max(means.values())]
    return best


def _conditions(row: Row, name: str) -> tuple[Any, ...]:
    """Equal for the rows of a block whose figures in this column compare."""
    record = row.runs[0].record
    # The order of an outside model's classes decides which images a sample takes.
    sample = record.classes if row.images < record.dataset.images["test"] else None
    return row.images, sample, row.detail, record.config.eval_attack_steps if name == "pgd" else None


def _cell(row: Row, name: str, decimals: int) -> Cell:
    if difference := row.differences.get(name):
        return Cell(f"{difference.points:+z.{decimals}f}", _number(difference.margin, decimals))
    if name not in row.cells:
        return Cell("–")
    mean, deviation = spread(row.cells[name])
    return Cell(_number(mean, decimals), _number(deviation, decimals))


def _number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:z.{decimals}f}"
