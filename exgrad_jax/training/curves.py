"""A run's curves: metrics.jsonl and TensorBoard scalars as it goes, and a picture when it ends or stops."""

import io
import json

import numpy as np

from exgrad_jax.training.history import Line
from exgrad_jax.training.run import Run, append, write_whole

_EVENTS = "tensorboard/events.out.tfevents.exgrad"
_PANELS = {
    "accuracy, %": ("val_clean", "val_pgd", "test_clean", "test_pgd", "train_pgd"),
    "adversarial loss": ("loss",),
    "coefficients": ("beta_clean", "beta_adv", "beta_awp", "p_clean"),
}


def rewrite_history(run: Run, history: list[Line]) -> None:
    """Starts both logs again from a checkpoint's history, so that a resumed run has each epoch once."""
    write_whole(run.path / "metrics.jsonl", b"".join(map(_text, history)))
    write_whole(run.path / _EVENTS, b"".join(map(_event, history)))


def append_history(run: Run, line: Line) -> None:
    append(run.path / "metrics.jsonl", _text(line))
    append(run.path / _EVENTS, _event(line))


def _text(line: Line) -> bytes:
    return (json.dumps(line) + "\n").encode()


def _event(line: Line) -> bytes:
    from tensorboardX.proto import event_pb2, summary_pb2
    from tensorboardX.record_writer import masked_crc32c

    values = [
        summary_pb2.Summary.Value(tag=tag, simple_value=value) for tag, value in line.items() if value is not None
    ]
    body = event_pb2.Event(step=line["epoch"], summary=summary_pb2.Summary(value=values)).SerializeToString()
    parts = (len(body).to_bytes(8, "little"), body)
    return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)


def draw_curves(run: Run, history: list[Line]) -> None:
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
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    write_whole(run.path / "curves.png", picture.getvalue())
