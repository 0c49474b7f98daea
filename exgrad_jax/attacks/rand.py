"""AutoAttack for randomised models: APGD on the cross-entropy and on the DLR loss, with gradients averaged over draws.

The authors' code ends an attack at the first draw that is misclassified, so its figure depends on luck. This keeps
each image's strongest point, and measures the mean accuracy there on draws that had no part in choosing it.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from exgrad_jax.attacks.ascent import highest_loss, in_lanes
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.classifier import CompiledModel
from exgrad_jax.attacks.doubts import NOT_RANDOM
from exgrad_jax.attacks.losses import cross_entropy, untargeted_dlr
from exgrad_jax.backend.programs import draws_random_numbers

type RandomLogitsFn = Callable[[jax.Array, jax.Array], jax.Array]

DRAWS = 100  # behind each accuracy of one image


class Scores(NamedTuple):
    """The share of draws that classify each image correctly: as it is, and at its `adversarial` point."""

    indices: np.ndarray
    clean: np.ndarray
    robust: np.ndarray
    adversarial: np.ndarray


def run_rand(attacker: Attacker, logits_fn: RandomLogitsFn, indices: np.ndarray) -> Iterator[Scores]:
    """`attacker` has the images, the threat and the budget, and the model with any one draw."""
    keys = jax.random.split(attacker.key_of("rand"), 3)

    def numbered(images: jax.Array, draw: jax.Array) -> jax.Array:
        return logits_fn(images, jax.random.fold_in(jax.random.fold_in(keys[0], draw[0]), draw[1]))

    batch = jax.ShapeDtypeStruct((attacker.model.batch_size, *attacker.images.shape[1:]), np.float32)
    model = CompiledModel(numbered, batch, np.zeros(2, np.uint32))
    if not draws_random_numbers(model.program.jaxpr):
        attacker.model_warnings.append(NOT_RANDOM)

    def attack(group: np.ndarray) -> Scores:
        images, labels, numbers = attacker.read(group), attacker.labels[group], itertools.count()

        def fresh(count: int) -> list[tuple[np.ndarray]]:
            return [(np.array([group[0], next(numbers)], np.uint32),) for _ in range(count)]

        def accuracy(points: np.ndarray) -> np.ndarray:
            logits = (model.logits(points, *draw) for draw in fresh(DRAWS))
            return np.mean([(z.argmax(axis=1) == labels) & np.isfinite(z).all(axis=1) for z in logits], axis=0)

        found = [
            highest_loss(attacker, model, group, images, loss, key, lambda: fresh(attacker.budget.eot_samples))
            for loss, key in ((cross_entropy, keys[1]), (untargeted_dlr, keys[2]))
        ]
        # The two losses cannot be compared, so the accuracy decides between their points.
        first_is_stronger = accuracy(found[0]) <= accuracy(found[1])
        strongest = np.where(first_is_stronger[:, None, None, None], *found)
        return Scores(group, accuracy(images), accuracy(strongest), strongest)

    return in_lanes(attacker, attack, indices)
