"""The lines of metrics.jsonl: an epoch's summary, and what the lines say together."""

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

EpochMetrics = dict[str, Any]

STEP_METRICS = ("loss", "train_pgd", "beta_clean", "beta_adv", "beta_awp", "p_clean", "norm_ratio")
SELECTION = {
    "val-pgd": "PGD accuracy on held-out images",
    "val-margin": "accuracy under a margin-loss attack on held-out images",
    "val-quick": "the quick evaluation on held-out images",
    "test-pgd": "PGD accuracy ON THE TEST SET, as in the paper, which flatters the test figures",
}
_WITH_SPREAD = ("beta_clean", "p_clean")


def summarise(steps: Sequence[Sequence[float]]) -> EpochMetrics:
    """The mean over an epoch's steps of each of `STEP_METRICS`; `None` for one that the method does not compute."""
    line: EpochMetrics = {}
    for place, name in enumerate(STEP_METRICS):
        known = np.array([step[place] for step in steps if math.isfinite(step[place])])
        parts: dict[str, Any] = {name: np.mean}
        if name in _WITH_SPREAD:
            parts |= {f"{name}_min": np.min, f"{name}_max": np.max, f"{name}_below_zero": _share_below_zero}
        line |= {key: float(reduce(known)) if len(known) else None for key, reduce in parts.items()}
    return line


def _share_below_zero(values: np.ndarray) -> float:
    # While the training epsilon is 0, the clean coefficient can be exactly 0, and rounding must not decide its sign.
    return float(np.mean(values < -1e-4))


def best_epoch(history: list[EpochMetrics], select: str, among: Container[int] | None = None) -> int | None:
    """The epoch with the highest score. A tie goes to the higher clean accuracy, and then to the later epoch."""
    score, clean = select.replace("-", "_"), select.partition("-")[0] + "_clean"
    ranks = [
        (line[score], line[clean], line["epoch"])
        for line in history
        if line[score] is not None and math.isfinite(line[score]) and (among is None or line["epoch"] in among)
    ]
    return max(ranks)[-1] if ranks else None


def collapse(history: list[EpochMetrics]) -> str | None:
    """A warning if robust accuracy has just fallen to under half, and by over ten points."""
    if len(history) < 2:
        return None
    before, now = history[-2]["val_pgd"], history[-1]["val_pgd"]
    if not (now < before / 2 and now < before - 10):
        return None
    return (
        f"Robust accuracy collapsed from {before:.1f}% to {now:.1f}% in epoch {history[-1]['epoch']}. The best "
        "checkpoint is kept. More --attack-steps or a lower --learning-rate usually prevent it."
    )
