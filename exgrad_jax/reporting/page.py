"""Writing a report: one page that needs no other file, and beside it the tables and plots."""

import base64
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib

from exgrad_jax import __version__
from exgrad_jax.reporting import formats, plots
from exgrad_jax.reporting.blocks import Block, arrange
from exgrad_jax.reporting.placing import place
from exgrad_jax.reporting.runs import read_runs
from exgrad_jax.reporting.tables import make_tables

_PLOTS = {
    "radius": ("Clean against robust accuracy", plots.by_radius),
    "figure2": ("Accuracy by epoch (the paper's Figure 2)", plots.learning_curves),
    "figure3": ("The clean gradient's part (the paper's Figure 3)", plots.coefficient_curves),
    "examples": ("Adversarial images", plots.examples),
}


def write_report(paths: Sequence[str | os.PathLike[str]], out: Path) -> list[str]:
    """Returns a line for each run that is left out."""
    settings, left_out = read_runs(paths)
    with tempfile.TemporaryDirectory() as scratch:
        _write(arrange(settings), left_out, Path(scratch))
        place(Path(scratch), out)
    return left_out


def _write(blocks: list[Block], left_out: list[str], out: Path) -> None:
    layouts = [formats.lay_out(table, left_out) for table in make_tables(blocks)]
    for layout in layouts:
        texts = {"md": formats.as_markdown(layout), "tex": formats.as_latex(layout)}
        for suffix, text in (texts | {"csv": formats.as_csv(layout.table, left_out)}).items():
            (out / f"{layout.table.name}.{suffix}").write_text(text, "utf-8")
    pictures = {title: _draw(name, blocks, out) for name, (title, _) in _PLOTS.items()}
    runs = [(block, group, run) for block in blocks for group in block.groups for run in group.runs]
    numbers = {run: number for number, (_, _, run) in enumerate(runs, 1)}
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(
        layouts=layouts, pictures=pictures, runs=runs, numbers=numbers, version=__version__
    )
    (out / "index.html").write_text(page, "utf-8")


def _draw(name: str, blocks: list[Block], out: Path) -> list[tuple[str, str]]:
    """Saves the plots of one kind, and gives each one's title and its PNG in base 64."""
    pictures: list[tuple[str, str]] = []
    with matplotlib.rc_context(plots.STYLE):
        for figure in (figure for block in blocks for figure in _PLOTS[name][1](block)):
            path = out / f"{name}-{len(pictures) + 1}.png"
            figure.savefig(path, dpi=130)
            figure.set_layout_engine("none")  # it is laid out now, which took half the time
            figure.savefig(path.with_suffix(".pdf"))
            pictures.append((figure.get_suptitle(), base64.b64encode(path.read_bytes()).decode()))
    return pictures
