"""The four attacks of AutoAttack on one model and data set, image by image, for callers that keep their own records."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks import checks
from exgrad_jax.attacks.apgd import APGD
from exgrad_jax.attacks.checks import square_warning
from exgrad_jax.attacks.classifier import Classifier, LogitsFn, Loss
from exgrad_jax.attacks.fab import FAB
from exgrad_jax.attacks.pool import Finished, Pool
from exgrad_jax.attacks.square import Square
from exgrad_jax.attacks.threat import Threat

__all__ = ["ATTACKS", "Attacker", "Finished", "check_attack", "square_warning"]

ATTACKS = ("apgd-ce", "apgd-t", "fab-t", "square")
MOST_LANES = 8  # Each holds a batch in memory, and they take turns at the interpreter.


class Attacker:
    """Checks its input, classifies the clean images, and then runs any attack on any of them.

    Random draws come from (seed, attack, target rank, image index). So a verdict does not depend on the batch size, on
    the other images asked for or on interruptions, and the verdicts of separate calls can be combined.

    Attributes:
        correct: `[N]`, whether each clean image is classified correctly at the highest precision.
        classes: the number of logits.
    """

    def __init__(
        self,
        logits_fn: LogitsFn,
        images: ArrayLike,
        labels: ArrayLike,
        threat: Threat,
        *,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.images, labels = checks.checked_data(images, labels)
        shape = self.images.shape[1:]
        if tuple(threat.bounds) != (0, 1):
            raise ValueError(f"bounds={threat.bounds}, but AutoAttack works in (0, 1). Rescale inside logits_fn.")
        threat.check_shape(shape)
        # Plain floats, since a threat is a key to compiled programs.
        self.threat = threat = dataclasses.replace(threat, epsilon=float(threat.epsilon), bounds=(0.0, 1.0))
        lanes, size = _divide_work(batch_size, len(self.images), shape)

        self._classifier = Classifier(logits_fn, jax.ShapeDtypeStruct((size, *shape), np.float32))
        self.classes = self._classifier.classes
        logits = self._classifier.logits(self.images)
        checks.check_logits(logits, labels)
        self.labels = labels.astype(np.int32)
        self.correct = logits.argmax(axis=1) == self.labels
        self._model_warnings = checks.model_warnings(self._classifier, self.images[:size], logits[:size])

        targets, untargeted = _ranked_targets(logits, self.labels), self.labels[:, None]
        searches = (APGD(threat, Loss.CROSS_ENTROPY), APGD(threat, Loss.DLR), FAB(threat), Square(threat))
        aims = (untargeted, targets, targets, untargeted)
        keys = jax.random.split(jax.random.key(seed, impl="threefry2x32"), len(ATTACKS))
        self._pools = {
            name: Pool(search, self._classifier, self.images, self.labels, aim, key, self.confirm, lanes)
            for name, search, aim, key in zip(ATTACKS, searches, aims, keys, strict=True)
        }

    @property
    def warnings(self) -> list[str]:
        """Doubts about the model, and about the gradients that the attacks have met so far."""
        repaired = set().union(*(pool.repaired for pool in self._pools.values()))
        return self._model_warnings + checks.gradient_warnings(len(self._pools["apgd-t"].flat), len(repaired))

    def run(self, attack: str, indices: ArrayLike) -> Iterator[Finished]:
        """Runs one of `ATTACKS`, and yields each of `indices` once, as soon as its verdict is final.

        An image that is already misclassified is broken as it is, with no attack.
        """
        check_attack(attack)
        indices = self._checked_indices(indices)
        if len(np.unique(indices)) < len(indices):
            raise ValueError(f"indices={indices} names an image twice. Pass np.unique(indices).")

        def finished() -> Iterator[Finished]:
            if len(wrong := indices[~self.correct[indices]]):
                yield Finished(wrong, np.ones(len(wrong), bool), self.images[wrong])
            yield from self._pools[attack].run(indices[self.correct[indices]])

        return finished()

    def confirm(self, indices: ArrayLike, candidates: ArrayLike) -> np.ndarray:
        """Whether each candidate is in [0, 1], in the ball of its image, and misclassified at the highest precision.

        It shares no arithmetic with the attacks. Non-finite logits, at either precision, count as a misclassification.
        """
        indices, candidates = self._checked_indices(indices), np.asarray(candidates, np.float32)
        clean = self.images[indices]
        if candidates.shape != clean.shape:
            raise ValueError(f"candidates has shape {candidates.shape}, but must be {clean.shape}: one for each index.")
        axes = (1, 2, 3)
        delta = candidates.astype(np.float64) - clean
        distance = abs(delta).max(axes) if self.threat.norm == "linf" else np.sqrt(np.square(delta).sum(axes))
        valid = ((candidates >= 0) & (candidates <= 1)).all(axes) & (
            distance <= self.threat.epsilon * (1 + 1e-5) + 1e-6
        )

        wrong = np.zeros(len(indices), bool)
        if valid.any():
            logits = self._classifier.logits(candidates[valid])
            wrong[valid] = (logits.argmax(axis=1) != self.labels[indices[valid]]) | ~np.isfinite(logits).all(axis=1)
        if (doubtful := valid & ~wrong).any():
            wrong[doubtful] = ~np.isfinite(self._classifier.logits(candidates[doubtful], exact=False)).all(axis=1)
        return wrong

    def _checked_indices(self, indices: ArrayLike) -> np.ndarray:
        indices, count = np.asarray(indices), len(self.images)
        whole = np.issubdtype(indices.dtype, np.integer) or not indices.size
        if indices.ndim != 1 or not whole or np.any((indices < 0) | (indices >= count)):
            raise ValueError(f"indices={indices} must list integers in 0..{count - 1}. For a mask, use np.flatnonzero.")
        return indices.astype(int)


def check_attack(attack: str) -> None:
    """Refuses a name that is not in `ATTACKS`."""
    if attack not in ATTACKS:
        raise ValueError(f"attack={attack!r} is not part of AutoAttack. Choose from {', '.join(ATTACKS)}.")


def _divide_work(batch_size: int | None, count: int, image_shape: tuple[int, ...]) -> tuple[int, int]:
    """How many batches run side by side, and their size. Together they hold `batch_size` images at most."""
    if batch_size is not None and (not isinstance(batch_size, numbers.Integral) or batch_size < 1):
        raise ValueError(f"batch_size={batch_size!r} must be a whole number, 1 or more. None picks one for the device.")
    # A core is fastest while its batch fits the cache; an accelerator needs enough work to hide each launch.
    on_cpu = jax.default_backend() == "cpu"
    pixels, least, most = (2**15, 2, 64) if on_cpu else (2**18, 32, 1024)
    ideal = min(max(pixels // math.prod(image_shape[:2]), least), most)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    lanes = min(cores, MOST_LANES) if on_cpu else 1
    total = min(int(batch_size or lanes * ideal), count)
    lanes = min(lanes, max(total // ideal, 1))
    return lanes, total // lanes


def _ranked_targets(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`[N, up to 9]`: the classes other than the label, likeliest first."""
    order = np.argsort(-logits, axis=1, kind="stable")
    return order[order != labels[:, None]].reshape(len(labels), -1)[:, : checks.TARGETS].astype(np.int32)
