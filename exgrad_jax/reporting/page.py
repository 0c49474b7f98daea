"""Writing a report: one page that needs no other file, and beside it the tables and plots."""

import base64
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib

from exgrad_jax import __version__
from exgrad_jax.reporting import accuracy, canvas, formats, latex, plots
from exgrad_jax.reporting.baseline import difference_tables
from exgrad_jax.reporting.blocks import Block, arrange
from exgrad_jax.reporting.coefficients import coefficient_table
from exgrad_jax.reporting.epsilon import by_epsilon
from exgrad_jax.reporting.layout import lay_out
from exgrad_jax.reporting.overfitting import overfitting_table
from exgrad_jax.reporting.placing import place
from exgrad_jax.reporting.runs import read_runs
from exgrad_jax.reporting.tables import Table

_PLOTS = {
    "radius": ("Clean against robust accuracy", plots.by_radius),
    "epsilon": ("Curves of accuracy against ε", by_epsilon),
    "figure2": ("Accuracy by epoch (the paper's Figure 2)", plots.learning_curves),
    "figure3": ("The clean gradient's part (the paper's Figure 3)", plots.coefficient_curves),
    "examples": ("Adversarial images", plots.examples),
}


class _Picture(NamedTuple):
    file: str  # the PDF's name
    caption: str
    png: str  # in base 64


def write_report(paths: Sequence[str | os.PathLike[str]], out: Path, baseline: str | None = None) -> list[str]:
    """Returns a line for each run or comparison that is left out."""
    settings, left_out = read_runs(paths)
    blocks = arrange(settings)
    tables = make_tables(blocks, baseline)
    with tempfile.TemporaryDirectory() as scratch:
        _write(blocks, tables, left_out, Path(scratch))
        place(Path(scratch), out)
    return left_out + [note for table in tables for note in table.notes]


def make_tables(blocks: list[Block], baseline: str | None = None) -> list[Table]:
    """Those that have any rows."""
    tables = [
        accuracy.accuracy_table(blocks),
        *([] if baseline is None else difference_tables(blocks, baseline)),
        *accuracy.class_tables(blocks),
        overfitting_table(blocks),
        accuracy.epsilon_table(blocks),
        accuracy.transfer_table(blocks),
        coefficient_table(blocks),
    ]
    return [table for table in tables if table.sections]


def _write(blocks: list[Block], tables: list[Table], left_out: list[str], out: Path) -> None:
    layouts = [lay_out(table, left_out) for table in tables]
    for layout in layouts:
        texts = {"md": formats.as_markdown(layout), "tex": latex.as_latex(layout)}
        for suffix, text in (texts | {"csv": formats.as_csv(layout.table, left_out)}).items():
            (out / f"{layout.table.name}.{suffix}").write_text(text, "utf-8")
    pictures = {title: _draw(name, blocks, out) for name, (title, _) in _PLOTS.items()}
    captions = [(picture.file, picture.caption) for drawn in pictures.values() for picture in drawn]
    (out / "figures.tex").write_text(latex.figures_as_latex(captions), "utf-8")
    runs = [(block, group, run) for block in blocks for group in block.groups for run in group.runs]
    numbers = {run: number for number, (_, _, run) in enumerate(runs, 1)}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(
        layouts=layouts, pictures=pictures, runs=runs, numbers=numbers, version=__version__
    )
    (out / "index.html").write_text(page, "utf-8")


def _draw(name: str, blocks: list[Block], out: Path) -> list[_Picture]:
    """Saves the plots of one kind. Each file keeps its caption among its properties, in case it is passed on alone."""
    pictures: list[_Picture] = []
    with matplotlib.rc_context(canvas.STYLE):
        for figure, caption in (plot for block in blocks for plot in _PLOTS[name][1](block)):
            png = out / f"{name}-{len(pictures) + 1}.png"
            pdf = png.with_suffix(".pdf")
            figure.savefig(png, dpi=200, metadata={"Description": caption})
            figure.set_layout_engine("none")  # it is laid out now, which took half the time
            figure.savefig(pdf, metadata={"Subject": caption})
            pictures.append(_Picture(pdf.name, caption, base64.b64encode(png.read_bytes()).decode()))
    return pictures
