"""Any evaluation attack on one model and data set, image by image, for callers that keep their own records."""

import collections
import copy
import dataclasses
import functools
import zlib
from collections.abc import Iterator
from typing import Any, Protocol, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax import backend
from exgrad_jax.attacks import catalog, checks, doubts
from exgrad_jax.attacks.base import EvaluationAttack
from exgrad_jax.attacks.budget import STANDARD, Budget
from exgrad_jax.attacks.classifier import CompiledModel, LogitsFn, batches
from exgrad_jax.attacks.scheduler import Example, Finished, Scheduler
from exgrad_jax.attacks.threat import Threat

# A few images get a batch of their own size if padding the usual one would waste more passes than this.
_PASSES_WORTH_COMPILING = 30_000


class LazyImages(Protocol):
    """Images that are read on demand. An array of n indices gives float32 `[n, height, width, channels]` in [0, 1]."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, indices: np.ndarray, /) -> Any: ...


class Attacker:
    """Runs any attack on any of the images. It reads, checks and classifies an image only when that is asked for.

    Random draws come from (seed, attack, target rank, image index). So a verdict does not depend on the batch size, on
    the other images asked for or on interruptions, and the verdicts of separate calls can be combined.

    Args:
        batch_size: images under attack at once; None picks it for the device and the image size.
        budget: the work that each attack may do.
        count: how many images will be attacked, if not all. It only serves to choose the batch size.

    Attributes:
        classes: the number of logits.
        lanes: how many batches are attacked side by side.
    """

    def __init__(
        self,
        logits_fn: LogitsFn,
        images: ArrayLike | LazyImages,
        labels: ArrayLike,
        threat: Threat,
        *,
        batch_size: int | None = None,
        seed: int = 0,
        budget: Budget = STANDARD,
        count: int | None = None,
    ) -> None:
        is_lazy = hasattr(images, "shape") and not hasattr(images, "__array__")
        self.images = cast(LazyImages, images if is_lazy else np.asarray(images))
        labels = np.asarray(labels)
        checks.check_shapes(tuple(self.images.shape), labels)
        total, shape = len(labels), tuple(self.images.shape[1:])
        self._start_afresh(threat)

        self.budget, self._key = budget, jax.random.key(seed, impl="threefry2x32")
        count = total if count is None else min(max(count, 1), total)
        self.lanes, size = backend.attack_batches(batch_size, count, shape)
        self._model_for = functools.cache(
            lambda size: CompiledModel(logits_fn, jax.ShapeDtypeStruct((size, *shape), np.float32))
        )
        self.model = self._model_for(size)
        self.classes = self.model.classes
        checks.check_labels(labels, self.classes)
        self.labels = labels.astype(np.int32)

        # All that is kept of an image once it has been classified.
        self._classified, self._correct = np.zeros(total, bool), np.zeros(total, bool)
        self._margins, self._deviations = np.zeros((2, total), np.float32)
        self._targets = np.zeros((total, min(budget.targets, self.classes - 1)), np.int32)

        first_batch = self.read(np.arange(size))
        self._classify_batch(np.arange(size), first_batch)
        self.model_warnings = checks.model_warnings(self.model, first_batch)

    @property
    def warnings(self) -> list[str]:
        """Doubts about the model, and about the gradients met so far. Those of one kind differ only in their digits."""
        zero = len(self._zero_gradient["apgd-t"] | self._zero_gradient["screen"])
        return self.model_warnings + doubts.gradient_warnings(zero, len(self._non_finite_gradient))

    @property
    def correct(self) -> np.ndarray:
        """`is_correct` for all the images."""
        return self.is_correct(np.arange(len(self.labels)))

    def is_correct(self, indices: ArrayLike) -> np.ndarray:
        """Whether each of these clean images is classified correctly. A tie goes to the lower class."""
        indices = self._checked_indices(indices)
        self.classify(indices)
        return self._correct[indices]

    def classify(self, indices: ArrayLike) -> np.ndarray:
        """The margins of these clean images: the label's logit minus the largest other, at the highest precision."""
        indices = self._checked_indices(indices)
        for batch in batches(np.unique(indices[~self._classified[indices]]), self.model.batch_size):
            self._classify_batch(batch, self.read(batch))
        return self._margins[indices]

    def read(self, indices: ArrayLike) -> np.ndarray:
        """These clean images, as checked float32."""
        indices = self._checked_indices(indices)
        images = np.asarray(self.images[indices], np.float32)
        checks.check_pixels(images, (len(indices), *self.images.shape[1:]))
        return images

    def under(self, threat: Threat) -> "Attacker":
        """An attacker for another threat, which shares this one's compiled model and clean verdicts."""
        other = copy.copy(self)
        other._start_afresh(threat)
        return other

    def run(self, attack: str, indices: ArrayLike) -> Iterator[Finished]:
        """Runs one of `catalog.ATTACKS`, and yields each of `indices` once, as soon as its verdict is final.

        An image that is already misclassified is broken as it is, with no attack.
        """
        indices = self._checked_indices(indices)
        if len(np.unique(indices)) < len(indices):
            raise ValueError(f"indices={indices} names an image twice. Pass np.unique(indices).")
        return self._run(attack, catalog.find(attack).load()(self.threat, self.budget), indices)

    def least_margins(self, attack: str, indices: ArrayLike) -> np.ndarray:
        """How close `attack` came on images that it has finished, in deviations of each image's clean logits.

        That is the least margin of its points in the ball: 0 for a broken image, and infinite if it had none there.
        """
        indices = self._checked_indices(indices)
        return np.maximum(self._least_margins[attack][indices], 0) / np.maximum(self._deviations[indices], 1e-30)

    def confirm(self, indices: ArrayLike, candidates: ArrayLike, clean: ArrayLike | None = None) -> np.ndarray:
        """Whether each candidate is in [0, 1], in the ball of its image, and misclassified at the highest precision.

        Non-finite logits, at either precision, count as a misclassification. A caller who has the images of `indices`
        can pass them as `clean`, so that they are not read again.
        """
        indices, candidates = self._checked_indices(indices), np.asarray(candidates, np.float32)
        shape = (len(indices), *self.images.shape[1:])
        if candidates.shape != shape or (clean is not None and np.shape(clean) != shape):
            raise ValueError(
                f"candidates, and clean if it is given, must have shape {shape}: one image for each index."
            )

        confirmed, given = np.zeros(len(indices), bool), None if clean is None else np.asarray(clean, np.float32)
        for places in batches(np.arange(len(indices)), self.model.batch_size):
            images = self.read(indices[places]) if given is None else given[places]
            confirmed[places] = self._confirm_batch(images, candidates[places], self.labels[indices[places]])
        return confirmed

    def key_of(self, name: str) -> jax.Array:
        """An attack's random key, which does not depend on what else is in the catalog."""
        if name in catalog.AUTOATTACK:
            return jax.random.split(self._key, len(catalog.AUTOATTACK))[catalog.AUTOATTACK.index(name)]
        return jax.random.fold_in(self._key, zlib.crc32(name.encode()))

    def _start_afresh(self, threat: Threat) -> None:
        """Sets all that depends on the threat."""
        if tuple(threat.bounds) != (0, 1):
            raise ValueError(f"bounds={threat.bounds}, but AutoAttack works in (0, 1). Rescale inside logits_fn.")
        threat.check_shape(tuple(self.images.shape[1:]))
        # Plain floats, because compiled programs are looked up by their threat.
        self.threat = dataclasses.replace(threat, epsilon=float(threat.epsilon), bounds=(0.0, 1.0))
        unknown = functools.partial(np.zeros, self.images.shape[0], np.float32)
        self._least_margins: dict[str, np.ndarray] = collections.defaultdict(unknown)
        # The images where a gradient was zero, for each attack, and where one was not finite.
        self._zero_gradient: dict[str, set[int]] = collections.defaultdict(set)
        self._non_finite_gradient: set[int] = set()

    def _run(self, name: str, attack: EvaluationAttack, indices: np.ndarray) -> Iterator[Finished]:
        trials = len(indices) * attack.restarts * (self._targets.shape[1] if attack.targeted else 1)
        size = backend.fitted_attack_batch(self.lanes, self.model.batch_size, trials)
        is_worth_it = (self.model.batch_size - size) * attack.passes > _PASSES_WORTH_COMPILING
        model = self._model_for(size) if is_worth_it else self.model
        gradient_faults = self._zero_gradient[name], self._non_finite_gradient
        scheduler = Scheduler(attack, model, self.key_of(name), self.confirm, self.lanes, *gradient_faults)
        under_attack: dict[int, Example] = {}

        def noted(finished: Finished) -> Finished:
            self._least_margins[name][finished.indices] = [under_attack.pop(i).least_margin for i in finished.indices]
            return finished

        for group in batches(indices, scheduler.capacity):
            images = self.read(group)
            if not self._classified[group].all():
                self._classify_batch(group, images)
            correct, labels = self._correct[group], self.labels[group]
            if not correct.all():
                yield Finished(group[~correct], np.ones(np.sum(~correct), bool), images[~correct])
            targets = np.tile(self._targets[group] if attack.targeted else labels[:, None], attack.restarts)
            # Each image is copied, or one robust image would keep its whole group in memory.
            examples = [
                Example(int(group[i]), images[i].copy(), labels[i], targets[i]) for i in np.flatnonzero(correct)
            ]
            under_attack |= {example.index: example for example in examples}
            yield from map(noted, scheduler.add(examples))
        yield from map(noted, scheduler.finish())

    def _classify_batch(self, indices: np.ndarray, images: np.ndarray) -> None:
        new = ~self._classified[indices]
        indices, logits = indices[new], self.model.logits(images[new])
        checks.check_logits(logits, indices)
        rows, labels = np.arange(len(indices)), self.labels[indices]
        targets = _likeliest_wrong_classes(logits, labels, self._targets.shape[1])
        self._targets[indices] = targets
        self._margins[indices] = logits[rows, labels] - logits[rows, targets[:, 0]]
        self._deviations[indices] = logits.std(axis=1, dtype=np.float64)
        self._correct[indices] = logits.argmax(axis=1) == labels
        self._classified[indices] = True

    def _confirm_batch(self, images: np.ndarray, candidates: np.ndarray, labels: np.ndarray) -> np.ndarray:
        in_range = ((candidates >= 0) & (candidates <= 1)).all(axis=(1, 2, 3))
        valid = in_range & (self.threat.distance(images, candidates) <= self.threat.tolerated_distance)
        candidates = np.where(valid[:, None, None, None], candidates, images)  # A NaN must not reach other rows.
        logits = self.model.logits(candidates)
        misclassified = (logits.argmax(axis=1) != labels) | ~np.isfinite(logits).all(axis=1)
        if np.any(valid & ~misclassified):
            misclassified |= ~np.isfinite(self.model.logits(candidates, exact=False)).all(axis=1)
        return valid & misclassified

    def _checked_indices(self, indices: ArrayLike) -> np.ndarray:
        indices, count = np.asarray(indices), len(self.labels)
        whole = np.issubdtype(indices.dtype, np.integer) or not indices.size
        if indices.ndim != 1 or not whole or np.any((indices < 0) | (indices >= count)):
            raise ValueError(f"indices={indices} must list integers in 0..{count - 1}. For a mask, use np.flatnonzero.")
        return indices.astype(int)


def _likeliest_wrong_classes(logits: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """`[batch, count]`, likeliest first. With many classes, repeated `argmax` is much faster than sorting."""
    rows, remaining, classes = np.arange(len(labels)), logits.copy(), [labels]
    for _ in range(count):
        remaining[rows, classes[-1]] = -np.inf
        classes.append(remaining.argmax(axis=1))
    return np.stack(classes[1:], axis=1)
