"""The plot of accuracy against ε."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from exgrad_jax.reporting import canvas
from exgrad_jax.reporting.accuracy import attack_caveats, warnings_of
from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.reporting.tables import without_covered
from exgrad_jax.runs.results import HEADLINE, TITLES, Evaluation


class _Curve(NamedTuple):
    """Every point has the same seeds and images."""

    label: str
    images: int
    epsilons: list[float]
    points: dict[FinishedRun, list[Evaluation]]

    def covers(self, other: "_Curve") -> bool:
        has_points = set(self.epsilons) >= set(other.epsilons) and self.points.keys() >= other.points.keys()
        return has_points and self.images >= other.images


def by_epsilon(block: Block) -> Iterator[canvas.Plot]:
    """A figure for each attack, so that no two curves differ by their attack alone."""
    norm = block.groups[0].record.config.norm
    for name in (name for name in HEADLINE if name != "clean"):
        curves = [curve for group in block.groups for curve in _curves(group, name)]
        for some in canvas.chunks(curves, canvas.MOST_CURVES):
            levels = 255 * np.concatenate([curve.epsilons for curve in some])
            scale = 255 if norm == "linf" and np.allclose(4 * levels, np.round(4 * levels)) and max(levels) < 33 else 1
            figure, ((panel,),) = canvas.new_figure(1, 1, 2.6)
            legend, warnings = {}, []
            for number, curve in enumerate(some):
                x, by_seed = _with_clean(curve, name)
                (line,) = panel.plot(scale * x, by_seed.mean(0), marker="o", color=f"C{number}")
                canvas.add_band(panel, scale * x, by_seed, f"C{number}")
                label = f"{curve.label} ({canvas.counts(len(by_seed), curve.images)})"
                legend[label if label not in legend else f"{label}, curve {number + 1}"] = line
                for run, points in curve.points.items():
                    warnings += [f" {curve.label}: {text}" for point in points for text in warnings_of(point, run)]
            panel.set(xlabel=f"ε{' × 255' * (scale > 1)}, {norm.capitalize()}", ylabel=f"{TITLES[name]} accuracy, %")
            canvas.add_legend(figure, legend)
            about = "Test accuracy against ε: the mean over seeds, in a band of one sample deviation each way."
            about += attack_caveats([name]) + "".join(dict.fromkeys(warnings))
            yield canvas.captioned(figure, about, block)


def _curves(group: Group, name: str) -> list[_Curve]:
    curves = []
    for images in sorted({point["images"] for run in group.runs for point in run.curve}, reverse=True):
        measured = {
            run: {own["epsilon"]: own for own in run.curve if own["images"] == images and own.get(name) is not None}
            for run in group.runs
        }
        ranges = [set(own) for own in measured.values() if own]
        # What all the seeds share is wanted too, even if each has something more.
        for epsilons in filter(None, [set.intersection(*ranges), *ranges] if ranges else []):
            x = sorted(epsilons)
            points = {run: [own[epsilon] for epsilon in x] for run, own in measured.items() if epsilons <= own.keys()}
            curves.append(_Curve(group.label, images, x, points))
    return without_covered(curves, _Curve.covers)


def _with_clean(curve: _Curve, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The radii and the accuracies `[seeds, radii]`, starting from the clean accuracy at ε = 0."""
    by_seed = np.array([[points[0]["clean"], *(point[name] for point in points)] for points in curve.points.values()])
    first = 1 if curve.epsilons[0] == 0 else 0
    return np.array([0, *curve.epsilons])[first:], by_seed[:, first:]
