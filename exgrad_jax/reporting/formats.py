"""A table as Markdown and as CSV. Users' names stay text in each."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

from exgrad_jax.reporting import published
from exgrad_jax.reporting.layout import Cell, Layout
from exgrad_jax.reporting.tables import Row, Table, spread


def as_markdown(layout: Layout) -> str:
    def line(cells: Iterable[Cell]) -> str:
        texts = (f"**{_markdown(str(cell))}**" if cell.bold else _markdown(str(cell)) for cell in cells)
        return f"| {' | '.join(texts)} |"

    rule = "|" + " --- |" * layout.text_columns + " ---: |" * (len(layout.header) - layout.text_columns)
    parts = [f"# {layout.table.title}", _markdown(layout.caption)]
    for heading, lines in layout.sections:
        rows = [line(map(Cell, layout.header)), rule, *(line(own.cells) for own in lines)]
        parts += [f"**{_markdown(heading)}**", "\n".join(rows)]
    sources = "\n".join(f"- {_markdown(source)}" for source in layout.sources())
    return "\n\n".join([*parts, *map(_markdown, layout.notes), "## Run folders", sources]) + "\n"


def as_csv(table: Table, left_out: list[str]) -> str:
    """Unrounded, and with every column, whether it was measured or not. `kind` is mean, run, paper or note."""
    is_paired = any(row.differences for row in table.rows)
    suffixes = ("", "_error", "_margin") if is_paired else ("", "_std")
    figures = [name + suffix for name in table.columns for suffix in suffixes]
    detail = table.detail.replace(" ", "_")
    about = ["kind", "block", "recipe", "chosen_by", "method", *filter(None, [detail]), "seeds", "seed", "images"]
    about += ["baseline", "baseline_seeds"] if is_paired else []
    lines = []
    for block, rows in table.sections:
        shared = {"block": block.title, "recipe": block.recipe, "chosen_by": block.chosen_by}
        shared |= {"baseline": block.baseline} if is_paired else {}
        for row in rows:
            names = {"method": row.label} | ({detail: row.detail} if detail else {})
            lines += [shared | names | line for line in _csv_lines(row)]
    lines += [{"kind": "note", "notes": note} for note in (*table.notes, *left_out)]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*about, *figures, "checkpoint", "folder", "notes"], lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _no_formula(value) for name, value in line.items()} for line in lines)
    return text.getvalue()


def _csv_lines(row: Row) -> Iterator[dict[str, Any]]:
    means: dict[str, Any] = {"baseline_seeds": len(row.baseline_runs)} if row.differences else {}
    for name, values in row.cells.items():
        means[name], means[f"{name}_std"] = spread(values)
    for name, difference in row.differences.items():
        means[name], means[f"{name}_error"], means[f"{name}_margin"] = difference
    yield {"kind": "mean", "seeds": len(row.runs), "images": row.images, "notes": " ".join(row.notes)} | means
    for number, run in enumerate(row.runs):
        about = {"kind": "run", "seed": run.seed, "images": row.images, "notes": " ".join(row.warnings[number])}
        where = {"checkpoint": run.checkpoint, "folder": str(run.path)}
        yield about | where | {name: values[number] for name, values in row.cells.items()}
    if row.paper:
        about = {"kind": "paper", "seeds": 3, "recipe": "the paper's", "chosen_by": "PGD accuracy ON THE TEST SET"}
        yield about | {"method": f"{row.label}: {published.LABEL}"} | row.paper


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.splitlines()))


def _no_formula(value: Any) -> Any:
    """A spreadsheet would compute a name such as =1+1."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
