"""What every plot shares: the width of a paper's column, its fonts, and a legend below that fits."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from exgrad_jax.reporting.blocks import Block

WIDTH = 5.5  # inches
MOST_CURVES = 10  # as many as there are colours

# Without parse_math, a name with two $ in it would be read as a formula.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
STYLE |= {"font.size": 8, "axes.titlesize": 8, "legend.fontsize": 7, "lines.linewidth": 1.2, "lines.markersize": 4}
STYLE |= {"axes.grid": True, "grid.alpha": 0.3, "legend.frameon": False}
# Publishers refuse matplotlib's default Type 3 fonts. A user's own "tight" would change the width.
STYLE |= {"pdf.fonttype": 42, "savefig.bbox": "standard"}


class Plot(NamedTuple):
    """The figure has no title, since a paper gives it a caption."""

    figure: Figure
    caption: str


def new_figure(rows: int, columns: int, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def captioned(figure: Figure, about: str, block: Block) -> Plot:
    return Plot(figure, f"{about} {block.heading}")


def add_legend(figure: Figure, entries: Mapping[str, Any]) -> None:
    """Below the panels, in two columns if those fit. The figure grows by the legend's height."""
    for columns, letters in ((2, 90), (1, 90), (1, 70), (1, 45)):
        for earlier in figure.legends:
            earlier.remove()
        labels = [textwrap.fill(label, letters) for label in entries]
        legend = figure.legend(list(entries.values()), labels, loc="outside lower center", ncols=columns)
        width, height = np.divide(legend.get_window_extent().size, figure.dpi)
        if width < WIDTH - 0.1:
            break
    figure.set_figheight(figure.get_figheight() + height)


def add_band(panel: Any, x: Any, by_seed: np.ndarray, color: str) -> None:
    """One sample deviation each way from the mean of `by_seed`, which is `[seeds, points]`."""
    if len(by_seed) > 1:
        mean, deviation = by_seed.mean(0), by_seed.std(0, ddof=1)
        panel.fill_between(x, mean - deviation, mean + deviation, color=color, alpha=0.2, linewidth=0)


def counts(seeds: int | str, images: int | None = None) -> str:
    return f"{seeds} seed{'s' * (str(seeds) != '1')}" + (f", {images:,} images" if images else "")


def chunks[T](items: list[T], most: int) -> list[list[T]]:
    return [items[start : start + most] for start in range(0, len(items), most)]
