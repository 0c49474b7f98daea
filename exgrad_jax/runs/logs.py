"""Writes a run's metrics: metrics.jsonl and TensorBoard scalars as it goes, and curves.png when it ends or stops."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from exgrad_jax.runs import files
from exgrad_jax.runs.metrics import EpochMetrics

_PANELS = {
    "accuracy, %": ("val_clean", "val_pgd", "test_clean", "test_pgd", "train_pgd"),
    "adversarial loss": ("loss",),
    "coefficients": ("beta_clean", "beta_adv", "beta_awp", "p_clean"),
}


@contextlib.contextmanager
def logging_to(folder: Path, history: list[EpochMetrics]) -> Iterator[Callable[[EpochMetrics], None]]:
    """Gives a function that logs an epoch. The logs start again from `history`, so that each epoch is there once."""
    from tensorboardX import SummaryWriter

    history = list(history)

    def write_scalars(line: EpochMetrics) -> None:
        for name, value in line.items():
            if value is not None:
                tensorboard.add_scalar(name, value, line["epoch"])

    def log(line: EpochMetrics) -> None:
        history.append(line)
        write_metrics(folder, history)
        write_scalars(line)

    write_metrics(folder, history)
    for earlier in (folder / "tensorboard").glob("events.out.tfevents.*"):
        earlier.unlink()
    with SummaryWriter(str((folder / "tensorboard").absolute()), purge_step=1, flush_secs=5) as tensorboard:
        for line in history:
            write_scalars(line)
        try:
            yield log
        finally:
            with contextlib.suppress(OSError):  # a plot must not hide why the run is ending
                _draw_curves(folder, history)


def write_metrics(folder: Path, history: list[EpochMetrics]) -> None:
    files.write_whole(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in history).encode())


def _draw_curves(folder: Path, history: list[EpochMetrics]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    epochs = [line["epoch"] for line in history]
    for axes, (title, names) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):  # type: ignore
        for name in names:
            values = np.array([line.get(name) for line in history], float)
            if np.isfinite(values).any():
                axes.plot(epochs, values, marker="." if len(epochs) < 30 else "", label=name)
                axes.legend(frameon=False, fontsize="small")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    with files.replacing(folder / "curves.png") as file:
        figure.savefig(file, format="png", dpi=110)
