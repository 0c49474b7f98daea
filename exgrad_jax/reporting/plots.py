"""The paper's Figures 2 and 3, accuracy by radius, and some adversarial images."""

import collections
import json
import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from exgrad_jax.reporting.accuracy import accuracy_rows, attack_caveats
from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.canvas import MOST_CURVES, Plot, add_band, add_legend, captioned, chunks, counts, new_figure
from exgrad_jax.reporting.tables import spread
from exgrad_jax.runs.files import read_arrays
from exgrad_jax.runs.results import HEADLINE, TITLES

_MOST_ROWS, _EXAMPLES = 5, 6
_EXAMPLE_ARRAYS = ("clean", "adversarial", "labels", "predicted", "broken_by")


def learning_curves(block: Block) -> Iterator[Plot]:
    """Test and validation curves never share a figure."""
    if block.groups[0].record.outside:
        return
    tested = [group for group in block.groups if group.record.config.test_curves]
    for part, groups in (("test", tested), ("val", [] if tested == block.groups else block.groups)):
        name = "test" if part == "test" else "validation"
        for some in chunks(groups, MOST_CURVES):
            figure, axes = new_figure(1, 2, 2.3)
            legend = {}
            for number, group in enumerate(some):
                for panel, column in zip(axes[0], ("pgd", "clean"), strict=True):
                    by_seed = moving_average(_series(group, f"{part}_{column}"))
                    line = _by_epoch(panel, by_seed.mean(0), f"C{number}")
                    add_band(panel, line.get_xdata(), by_seed, f"C{number}")
                    panel.set_ylabel(f"{name} {TITLES[column]} accuracy, %")
                legend[f"{group.label} ({counts(len(group.runs), group.curve_images(part))})"] = line
            add_legend(figure, legend)
            about = (
                f"Accuracy on the {name} images, as a three-epoch moving average: the mean over seeds, in a band of "
                "one sample deviation each way."
            )
            yield captioned(figure, about, block)


def coefficient_curves(block: Block) -> Iterator[Plot]:
    for groups in chunks([group for group in block.groups if group.is_exgrad], _MOST_ROWS):
        figure, axes = new_figure(len(groups), 2, 0.4 + 1.2 * len(groups))
        legend = {}
        for number, (group, panels) in enumerate(zip(groups, axes, strict=True)):
            for panel, name in zip(panels, ("beta_clean", "p_clean"), strict=True):
                least, most = _series(group, f"{name}_min").min(0), _series(group, f"{name}_max").max(0)
                line = _by_epoch(panel, _series(group, name).mean(0), f"C{number}")
                panel.fill_between(line.get_xdata(), least, most, color=f"C{number}", alpha=0.25, linewidth=0)
                panel.axhline(0, color="grey", linewidth=0.8)
                panel.set(ylabel=name, xlabel="epoch" if group is groups[-1] else "")
                if np.isnan(least).all():
                    panel.set_xticks([])
                    panel.text(0.5, 0.6, "not computed", ha="center", transform=panel.transAxes)
            legend[f"{group.label} ({counts(len(group.runs))})"] = line
        add_legend(figure, legend)
        about = "The mean of an epoch's batches, inside the band from the least to the greatest, over all seeds."
        yield captioned(figure, about, block)


def by_radius(block: Block) -> Iterator[Plot]:
    """Each setting's leading row. A line joins those that differ in the radius alone."""
    lines = collections.defaultdict(list)
    for group in block.groups:
        row = accuracy_rows(group)[0]
        rest = group.runs[0].setting | {"radius": None, "test_curves": None, "images": row.images}
        lines[json.dumps(rest)].append((group.record.config.radius, row))
    known = {name for line in lines.values() for _, row in line for name in row.cells}
    names = [name for name in HEADLINE if name in known - {"clean"}]
    names = [*names[:1], *names[1:][-3:]]
    for some in chunks(list(lines.values()) if names else [], MOST_CURVES):
        rows = math.ceil(len(names) / 2)
        figure, axes = new_figure(rows, min(len(names), 2), 2.2 * rows)
        for unused in axes.flat[len(names) :]:
            unused.remove()
        legend = {}
        for number, line in enumerate(some):
            row = line[0][1]
            label = re.sub(r", R=[^,]+", "", row.label, count=1) if len(line) > 1 else row.label
            seeds = " or ".join(map(str, sorted({len(row.runs) for _, row in line})))
            for panel, name in zip(axes.flat, names, strict=False):
                panel.set(xlabel="clean accuracy, %", ylabel=f"{TITLES[name]} accuracy, %")
                panel.margins(0.15)
                if not (points := [(radius, row.cells) for radius, row in line if name in row.cells]):
                    continue
                x, y = (np.array([spread(cells[key]) for _, cells in points], float) for key in ("clean", name))
                style = {"color": f"C{number}", "marker": "osD^v<>PXh"[number], "elinewidth": 0.8, "alpha": 0.85}
                drawn = panel.errorbar(x[:, 0], y[:, 0], *np.nan_to_num([y[:, 1], x[:, 1]]), **style)
                legend[f"{label} ({counts(seeds, row.images)})"] = drawn
                radii: dict[Any, list[str]] = collections.defaultdict(list)  # small test sets give ties
                for (radius, _), *point in zip(points, x[:, 0], y[:, 0], strict=True):
                    radii[tuple(point)] += [f"{radius:g}"] if len(line) > 1 and radius else []
                for place, words in radii.items():
                    text = f"R={', '.join(words)}" if words else ""
                    panel.annotate(text, place, (4, 4), textcoords="offset points", color=f"C{number}", size=7)
        add_legend(figure, legend)
        about = "Clean against robust test accuracy: mean and sample deviation over seeds."
        yield captioned(figure, about + attack_caveats(names), block)


def examples(block: Block) -> Iterator[Plot]:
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
    about += " The change is magnified."
    figure, axes = new_figure(3, len(shown), 3.7)
    for panels, index, difference in zip(axes.T, shown, change, strict=True):
        truth, guess = (
            textwrap.fill(run.record.classes[which[index]], 13, max_lines=3) for which in (labels, predicted)
        )
        attack = {"": "not broken", "clean": "wrong already"} | {n: t for n, t in TITLES.items() if n != "clean"}
        titles = f"clean\n{truth}", f"{attack.get(broken_by[index], broken_by[index])}\n{guess}", "change"
        images = clean[index], adversarial[index], 0.5 + difference / (2 * largest or 1)
        for panel, title, image in zip(panels, titles, images, strict=True):
            panel.imshow((image if image.shape[2] == 3 else image[..., 0]).clip(0, 1), cmap="gray", vmin=0, vmax=1)
            panel.set_title(title, size=7)
            panel.axis("off")
    yield captioned(figure, about, block)


def moving_average(values: np.ndarray) -> np.ndarray:
    """Along the last axis. Centred, so that a drop in the learning rate shows where it happened. The ends stay."""
    smooth = values.copy()
    smooth[..., 1:-1] = (values[..., :-2] + values[..., 1:-1] + values[..., 2:]) / 3
    return smooth


def _by_epoch(panel: Any, values: np.ndarray, color: str) -> Any:
    (line,) = panel.plot(np.arange(len(values)) + 1, values, marker="." if len(values) < 30 else "", color=color)
    panel.set_xlabel("epoch")
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return line


def _series(group: Group, name: str) -> np.ndarray:
    """`[seeds, epochs]`, with NaN for what the method does not compute."""
    return np.array([[line[name] for line in run.history] for run in group.runs], float)
