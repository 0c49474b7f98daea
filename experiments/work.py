"""Robust accuracy against the work of training, for your runs beside ours and published ones.

python -m experiments.work [RUN...]
"""

import dataclasses
import statistics
from pathlib import Path
from typing import NamedTuple

import matplotlib
import tyro
from matplotlib.figure import Figure

from exgrad_jax.commands import shell
from exgrad_jax.evaluation.trained import network_for
from exgrad_jax.imports import is_built_in
from exgrad_jax.reporting import canvas
from exgrad_jax.reporting.accuracy import accuracy_rows
from exgrad_jax.reporting.blocks import Group, arrange, setting_text
from exgrad_jax.reporting.runs import read_runs
from exgrad_jax.runs.config import HOOKS
from exgrad_jax.runs.record import RunRecord
from exgrad_jax.runs.results import TITLES
from exgrad_jax.training.components import assemble
from exgrad_jax.training.cost import step_flops


class Point(NamedTuple):
    label: str
    pflop: float
    accuracy: float  # in %


# What this script printed for the runs of docs/results.md, which take hours to repeat.
OURS = (
    Point("small-cnn, SGD, 7 epochs (quick, 1 seed, 2,000 images)", 0.0158, 28.40),
    Point("small-cnn, SGD, 26 epochs (quick, 1 seed, 2,000 images)", 0.0587, 30.50),
    Point("strided-wrn-10-2, SGD, 11 epochs (quick, 1 seed, 2,000 images)", 0.0619, 32.15),
    Point("strided-wrn-16-3, Muon, 24 epochs (quick, 1 seed, 10,000 images)", 0.7204, 41.44),
    Point("strided-wrn-16-4, SGD, 30 epochs (quick, 1 seed, 10,000 images)", 1.5434, 40.16),
    Point("strided-wrn-16-4, Muon, 34 epochs (quick, 1 seed, 10,000 images)", 1.8333, 42.17),
    Point("strided-wrn-16-4, Muon, IDBH, 39 epochs (quick, 2 seeds, 10,000 images)", 2.103, 45.14),
)
# The accuracies are their authors', under AutoAttack. The work is our arithmetic.
PUBLISHED = (
    Point("Wong, Rice and Kolter's Fast FGSM", 8.3, 43.21),
    Point("FastAT Benchmark's N-FGSM", 28, 47.77),
    Point("FastAT Benchmark's PGD-10", 128, 50.49),
    Point("Ye et al.'s ExGrad", 540, 51.25),
)


@dataclasses.dataclass(frozen=True)
class Flags:
    """Work is that of the training steps, with direct convolutions. Validation and testing are left out."""

    runs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Run folders to add to the plot, or folders that hold them. Each needs a built-in model and method, trained from
    scratch on CIFAR-10's ten classes at Linf 8/255."""
    out: Path = Path("work.png")


def training_flops(record: RunRecord) -> int:
    shape = (record.images_per_step, *record.dataset.image_shape)
    steps = record.config.epochs * record.steps_per_epoch
    return steps * step_flops(assemble(record.config), network_for(record), shape)


def measure(group: Group) -> Point:
    """The mean over the seeds, under AutoAttack or its estimate, whichever met more images."""
    record, config = group.record, group.record.config
    if (record.dataset.name, config.norm, config.epsilon) != ("cifar10", "linf", 8 / 255):
        raise ValueError(f"{group.runs[0].path} is not on CIFAR-10 at Linf 8/255, as the published results are.")
    if (len(record.classes), record.dataset.image_shape) != (10, (32, 32, 3)):
        raise ValueError(f"{group.runs[0].path} does not have CIFAR-10's ten classes and its 32 x 32 pixels.")
    if record.outside or config.init or not all(is_built_in(getattr(config, hook)) for hook in HOOKS):
        raise ValueError(f"{group.runs[0].path} has pretrained weights or code of your own, so its work is unknown.")
    found = [(row, name) for row in accuracy_rows(group) for name in ("autoattack", "quick") if name in row.cells]
    if not found:
        raise ValueError(f"{group.runs[0].path} needs exgrad evaluate --attacks=quick.")
    row, name = max(found, key=lambda pair: pair[0].images)
    about = f"{TITLES[name]}, {canvas.counts(len(row.runs), row.images)}"
    return Point(f"{group.label} ({about})", training_flops(record) / 1e15, statistics.fmean(row.cells[name]))


def _label(group: Group) -> str:
    """A report's label names only what differs within a block, and the plot mixes blocks."""
    config = group.record.config
    named = "epochs", "attack", "optimizer", "augment", "train_size", "extra_ratio", "select"
    changes = config.changes() | {"epochs": config.epochs}
    parts = filter(None, (setting_text(name, changes.get(name)) for name in named))
    return config.name or ", ".join(dict.fromkeys([*group.label.split(", "), *parts, str(config.model)]))


def plot(yours: list[Point]) -> Figure:
    figure, ((panel,),) = canvas.new_figure(1, 1, 2.6)
    panel.set(xscale="log", xlabel="training work, PFLOP", ylabel="robust accuracy, %")
    panel.xaxis.set_major_formatter("{x:g}")  # the default writes formulas, which our style leaves unparsed
    legend = {}
    for whose, points, marker in (("Yours", yours, "D"), ("Ours", OURS, "o"), ("Published", PUBLISHED, "s")):
        for point in points:
            (legend[f"{whose}: {point.label}"],) = panel.plot(point.pflop, point.accuracy, marker, markersize=6)
    canvas.add_legend(figure, legend)
    return figure


@shell.plain_errors()
def main(arguments: list[str] | None = None) -> None:
    flags = tyro.cli(Flags, args=arguments)
    settings, left_out = read_runs(flags.runs) if flags.runs else ([], [])
    points = []
    for group in (group for block in arrange(settings) for group in block.groups):
        try:
            points.append(measure(Group(_label(group), group.runs)))
        except ValueError as error:
            left_out.append(f"Left out: {error}")
    if settings and not points:
        raise ValueError(" ".join(["No run can be plotted.", *left_out]))
    points.sort(key=lambda point: point.pflop)
    print(*left_out, *(f"{p.pflop:9.4g} PFLOP  {p.accuracy:6.2f}%  {p.label}" for p in points), sep="\n")
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(canvas.STYLE):
        plot(points).savefig(flags.out, dpi=160)


if __name__ == "__main__":
    main()
