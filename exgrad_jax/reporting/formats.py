"""A table as Markdown, LaTeX and CSV. Users' names stay text in each."""

import csv
import dataclasses
import io
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from exgrad_jax.reporting import published
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.reporting.tables import Row, Table, spread

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "–": "--"},
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """A table in plain strings, so that every format shows the same."""

    table: Table
    header: list[str]
    sections: list[tuple[str, list[tuple[list[str], list[FinishedRun]]]]]  # a line of the paper's has no runs
    notes: list[str]


def lay_out(table: Table, left_out: list[str]) -> Layout:
    notes = list(dict.fromkeys(note for _, rows in table.sections for row in rows for note in row.notes))

    def lines(row: Row) -> Iterator[tuple[list[str], list[FinishedRun]]]:
        marks = "".join(f" [{notes.index(note) + 1}]" for note in row.notes)
        cells = [_cell(row.cells.get(name), table.decimals[name]) for name in table.columns]
        yield [row.label + marks, str(len(row.runs)), f"{row.images:,}", *cells], row.runs
        if row.paper:
            cells = [
                _cell([row.paper[name]] if name in row.paper else None, table.decimals[name]) for name in table.columns
            ]
            yield [published.LABEL, "3", "", *cells], []

    sections = [(block.heading, [line for row in rows for line in lines(row)]) for block, rows in table.sections]
    numbered = [f"[{number}] {note}" for number, note in enumerate(notes, 1)]
    return Layout(table, ["method", "seeds", table.images, *table.columns.values()], sections, numbered + left_out)


def as_markdown(layout: Layout) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(_markdown, cells))} |"

    parts = [f"# {layout.table.title}", _markdown(layout.table.caption)]
    for heading, lines in layout.sections:
        rule = "| --- |" + " ---: |" * (len(layout.header) - 1)
        parts += [f"**{_markdown(heading)}**", "\n".join([line(layout.header), rule, *(line(c) for c, _ in lines)])]
    parts += [*map(_markdown, layout.notes), "## Run folders", "\n".join(_sources(layout, "- ", _markdown))]
    return "\n\n".join(parts) + "\n"


def as_latex(layout: Layout) -> str:
    """One tabular, with its headings and notes inside, so that it cannot be pasted without them."""

    def line(cells: list[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    def across(text: str) -> list[str]:
        return [rf"\multicolumn{{{len(layout.header)}}}{{l}}{{{_latex(part)}}} \\" for part in textwrap.wrap(text, 90)]

    parts = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{l{'r' * (len(layout.header) - 1)}}}"]
    parts += [r"\toprule", line(layout.header)]
    for heading, lines in layout.sections:
        parts += [r"\midrule", *across(heading), r"\midrule", *(line(cells) for cells, _ in lines)]
    parts += [r"\bottomrule", *(part for note in (layout.table.caption, *layout.notes) for part in across(note))]
    return "\n".join([*parts, r"\end{tabular}", *_sources(layout, "% ", _one_line)]) + "\n"


def as_csv(table: Table, left_out: list[str]) -> str:
    """Unrounded. `kind` is mean, run, paper or note."""
    figures = [column for name in table.columns for column in (name, f"{name}_std")]
    about = ["kind", "block", "recipe", "chosen_by", "method", "seeds", "seed", "images"]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*about, *figures, "checkpoint", "folder", "notes"], lineterminator="\n")
    writer.writeheader()
    lines = [
        {"block": block.title, "recipe": block.recipe, "chosen_by": block.chosen_by, "method": row.label} | line
        for block, rows in table.sections
        for row in rows
        for line in _csv_lines(row)
    ]
    lines += [{"kind": "note", "notes": note} for note in left_out]
    writer.writerows({name: _no_formula(value) for name, value in line.items()} for line in lines)
    return text.getvalue()


def _csv_lines(row: Row) -> Iterator[dict[str, Any]]:
    means: dict[str, Any] = {}
    for name, values in row.cells.items():
        means[name], means[f"{name}_std"] = spread(values)
    yield {"kind": "mean", "seeds": len(row.runs), "images": row.images, "notes": " ".join(row.notes)} | means
    for number, run in enumerate(row.runs):
        about = {"kind": "run", "seed": run.seed, "images": row.images, "notes": " ".join(row.warnings[number])}
        where = {"checkpoint": run.checkpoint, "folder": str(run.path)}
        yield about | where | {name: values[number] for name, values in row.cells.items()}
    if row.paper:
        about = {"kind": "paper", "seeds": 3, "recipe": "the paper's", "chosen_by": "PGD accuracy ON THE TEST SET"}
        yield about | {"method": f"{row.label}: {published.LABEL}"} | row.paper


def _cell(values: list[float] | None, decimals: int) -> str:
    if values is None:
        return "–"
    return " ± ".join(f"{number:.{decimals}f}" for number in spread(values) if number is not None)


def _sources(layout: Layout, bullet: str, escape: Callable[[str], str]) -> Iterator[str]:
    for block, rows in layout.table.sections:
        for run, label in {run: row.label for row in rows for run in row.runs}.items():
            yield bullet + escape(f"Of {block.title}, {label}, seed {run.seed}: {run.path}")


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    return _one_line(text).replace("--", "-\0-").translate(str.maketrans(_LATEX | {"\0": "{}"}))


def _no_formula(value: Any) -> Any:
    """A spreadsheet would compute a name such as =1+1."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
