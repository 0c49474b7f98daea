"""The paper's Figures 2 and 3, accuracy by radius, and some adversarial images."""

import collections
import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.tables import accuracy_rows, spread
from exgrad_jax.runs.files import read_arrays
from exgrad_jax.runs.results import TITLES

# Without parse_math, a name with two $ in it would be read as a formula.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "axes.titlesize": 9}
STYLE |= {"axes.grid": True, "grid.alpha": 0.3, "legend.frameon": False}

_MOST_CURVES, _MOST_ROWS, _EXAMPLES = 10, 5, 6
_EXAMPLE_ARRAYS = ("clean", "adversarial", "labels", "predicted", "broken_by")


def learning_curves(block: Block) -> Iterator[Figure]:
    """Test and validation curves never share a figure."""
    if block.groups[0].record.outside:
        return
    tested = [group for group in block.groups if group.record.config.test_curves]
    for part, groups in (("test", tested), ("val", [] if tested == block.groups else block.groups)):
        name = "test" if part == "test" else "validation"
        for some in _chunks(groups, _MOST_CURVES):
            about = f"Accuracy on the {name} images: mean over seeds, three-epoch moving average."
            figure, axes = _figure(block, about, 2, 1, 5.6)
            for group in some:
                images = group.record.dataset.images[part]
                images = (group.record.config.test_size or images) if part == "test" else images
                for panel, column in zip(axes[:, 0], ("pgd", "clean"), strict=True):
                    curve = moving_average(_series(group, f"{part}_{column}").mean(0))
                    _by_epoch(panel, curve, label=f"{group.label} ({_counts(len(group.runs), images)})")
                    panel.set_ylabel(f"{name} {TITLES[column]} accuracy, %")
            _legend(figure, axes[0, 0].get_legend_handles_labels())
            yield figure


def coefficient_curves(block: Block) -> Iterator[Figure]:
    for groups in _chunks([group for group in block.groups if group.is_exgrad], _MOST_ROWS):
        about = "The mean of an epoch's batches, inside the band from the least to the greatest, over all seeds."
        figure, axes = _figure(block, about, len(groups), 2, 1 + 1.9 * len(groups))
        for group, panels in zip(groups, axes, strict=True):
            for panel, name in zip(panels, ("beta_clean", "p_clean"), strict=True):
                least, most = _series(group, f"{name}_min").min(0), _series(group, f"{name}_max").max(0)
                panel.fill_between(np.arange(len(least)) + 1, least, most, alpha=0.25, linewidth=0)
                _by_epoch(panel, _series(group, name).mean(0))
                panel.axhline(0, color="grey", linewidth=0.8)
                panel.set(ylabel=name, title=textwrap.fill(f"{group.label} ({_counts(len(group.runs))})", 55))
                if np.isnan(least).all():
                    panel.text(0.5, 0.6, "not computed", ha="center", transform=panel.transAxes)
        yield figure


def by_radius(block: Block) -> Iterator[Figure]:
    """Each setting's leading row. A line joins those that differ in the radius alone."""
    lines = collections.defaultdict(list)
    for group in block.groups:
        row = accuracy_rows(group)[0]
        rest = group.runs[0].setting | {"radius": None, "test_curves": None, "images": row.images}
        lines[json.dumps(rest)].append((group.record.config.radius, row))
    known = {name for line in lines.values() for _, row in line for name in row.cells}
    names = [name for name in ("pgd", "apgd_ce", "apgd_t", "autoattack") if name in known]
    names = [*names[:1], *names[1:][-2:]]
    for some in _chunks(list(lines.values()) if names else [], _MOST_CURVES):
        about = "Clean against robust test accuracy: mean and sample deviation over seeds."
        figure, axes = _figure(block, about, 1, len(names), 4.6)
        legend = {}
        for number, line in enumerate(some):
            row = line[0][1]
            label = re.sub(r", R=[^,]+", "", row.label, count=1) if len(line) > 1 else row.label
            seeds = " or ".join(map(str, sorted({len(row.runs) for _, row in line})))
            for panel, name in zip(axes[0], names, strict=True):
                panel.set(xlabel="clean accuracy, %", ylabel=f"{TITLES[name]} accuracy, %")
                panel.margins(0.15)
                if not (points := [(radius, row.cells) for radius, row in line if name in row.cells]):
                    continue
                x, y = (np.array([spread(cells[key]) for _, cells in points], float) for key in ("clean", name))
                style = {"color": f"C{number}", "marker": "osD^v<>PXh"[number], "elinewidth": 0.8, "alpha": 0.85}
                drawn = panel.errorbar(x[:, 0], y[:, 0], *np.nan_to_num([y[:, 1], x[:, 1]]), **style)
                legend[f"{label} ({_counts(seeds, row.images)})"] = drawn
                radii: dict[Any, list[str]] = collections.defaultdict(list)  # small test sets give ties
                for (radius, _), *point in zip(points, x[:, 0], y[:, 0], strict=True):
                    radii[tuple(point)] += [f"{radius:g}"] if len(line) > 1 and radius else []
                for place, words in radii.items():
                    text = f"R={', '.join(words)}" if words else ""
                    panel.annotate(text, place, (4, 4), textcoords="offset points", color=f"C{number}", size=8)
        _legend(figure, (list(legend.values()), list(legend)))
        yield figure


def examples(block: Block) -> Iterator[Figure]:
    """From one run, an ExGrad one if possible."""
    groups = sorted(block.groups, key=lambda group: not group.is_exgrad)
    paths = ((group, run, run.path / "evaluations/examples.npz") for group in groups for run in group.runs)
    if not (found := next((triple for triple in paths if triple[2].exists()), None)):
        return
    group, run, path = found
    stored = read_arrays(path, "Delete it: a report needs it only for these pictures.")
    clean, adversarial, labels, predicted, broken_by = map(stored.__getitem__, _EXAMPLE_ARRAYS)
    shown = np.argsort(np.isin(broken_by, ["", "clean"]), kind="stable")[:_EXAMPLES]
    if not len(shown):
        return
    change = (adversarial - clean)[shown]
    largest = float(np.abs(change).max())
    about = f"{group.label}, seed {run.seed}, under PGD. No pixel moves by more than {largest * 255:.1f}/255."
    figure, axes = _figure(block, about, 3, len(shown), 5.6)
    for panels, index, difference in zip(axes.T, shown, change, strict=True):
        truth, guess = (textwrap.fill(run.record.classes[which[index]], 18) for which in (labels, predicted))
        attack = {"": "not broken", "clean": "wrong already"} | {n: t for n, t in TITLES.items() if n != "clean"}
        titles = f"clean\n{truth}", f"{attack.get(broken_by[index], broken_by[index])}\n{guess}", "change, magnified"
        images = clean[index], adversarial[index], 0.5 + difference / (2 * largest or 1)
        for panel, title, image in zip(panels, titles, images, strict=True):
            panel.imshow((image if image.shape[2] == 3 else image[..., 0]).clip(0, 1), cmap="gray", vmin=0, vmax=1)
            panel.set_title(title)
            panel.axis("off")
    yield figure


def moving_average(values: np.ndarray) -> np.ndarray:
    """Centred, so that a drop in the learning rate shows where it happened. The two ends stay as they are."""
    smooth = values.copy()
    smooth[1:-1] = (values[:-2] + values[1:-1] + values[2:]) / 3
    return smooth


def _figure(block: Block, about: str, rows: int, columns: int, height: float) -> tuple[Figure, np.ndarray]:
    """With the block's heading, which must stay with a picture that is passed on alone."""
    figure = Figure(figsize=(9, height), layout="constrained")
    figure.suptitle("\n".join(textwrap.fill(text, 125) for text in (about, *block.heading.splitlines())), size=9)
    return figure, figure.subplots(rows, columns, squeeze=False)


def _legend(figure: Figure, entries: tuple[list[Any], list[str]]) -> None:
    handles, labels = entries
    columns = 2 if max(map(len, labels), default=0) < 65 else 1
    figure.legend(handles, [textwrap.fill(label, 120) for label in labels], loc="outside lower center", ncols=columns)


def _by_epoch(panel: Any, values: np.ndarray, **style: Any) -> None:
    panel.plot(np.arange(len(values)) + 1, values, marker="." if len(values) < 30 else "", **style)
    panel.set_xlabel("epoch")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _series(group: Group, name: str) -> np.ndarray:
    """`[seeds, epochs]`, with NaN for what the method does not compute."""
    return np.array([[line[name] for line in run.history] for run in group.runs], float)


def _counts(seeds: int | str, images: int | None = None) -> str:
    return f"{seeds} seed{'s' * (str(seeds) != '1')}" + (f", {images:,} images" if images else "")


def _chunks(items: list[Any], most: int) -> list[list[Any]]:
    return [items[start : start + most] for start in range(0, len(items), most)]
