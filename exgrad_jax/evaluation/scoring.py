"""Clean and PGD verdicts, image by image, in batches of one shape that are split over the devices."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.attacks.classifier import margins
from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.backend import attack_by_chunks, over_cores, with_fast_convolutions
from exgrad_jax.backend.devices import Devices
from exgrad_jax.data.dataset import Split
from exgrad_jax.evaluation.images import as_floats
from exgrad_jax.method.losses import cross_entropy
from exgrad_jax.models.network import Network, Weights

LOSSES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "pgd": lambda logits, labels: len(labels) * cross_entropy(logits, labels),
    "margin": lambda logits, labels: -jnp.sum(margins(logits, labels)),
}


class Scorer:
    """An image's random start comes from its index, so no verdict depends on the batch that it is in."""

    def __init__(
        self,
        network: Network,
        attack: PGD,
        devices: Devices,
        batch_size: int,
        seed: int = 0,
        deterministic: bool = False,
    ) -> None:
        self.attack, self.devices, self.seed = attack, devices, seed
        self.batch_size = math.ceil(batch_size / devices.count) * devices.count

        @jax.default_matmul_precision("highest")
        def is_right(weights: Weights, images: jax.Array, labels: jax.Array) -> jax.Array:
            logits, _ = with_fast_convolutions(network.apply)(weights, over_cores(images))
            finite = jnp.all(jnp.isfinite(logits), -1) & jnp.all(jnp.isfinite(images), (1, 2, 3))
            return finite & (jnp.argmax(logits, -1) == labels)

        @jax.default_matmul_precision("tensorfloat32")
        def perturb(loss: str, weights: Weights, images: jax.Array, labels: jax.Array, indices: jax.Array) -> jax.Array:
            def start(image: jax.Array, index: jax.Array) -> jax.Array:
                return attack.first_point(image[None], jax.random.fold_in(jax.random.key(seed), index))[0]

            def logits(weights: Weights, images: jax.Array) -> jax.Array:
                return network.apply(weights, images)[0]

            def iterate(weights: Weights, images: jax.Array, labels: jax.Array, indices: jax.Array) -> jax.Array:
                first_point = jax.vmap(start)(images, indices)
                return attack.iterate(lambda x: LOSSES[loss](logits(weights, x), labels), images, first_point)

            return attack_by_chunks(iterate, logits, weights, over_cores(images), labels, indices)

        jit = functools.partial(devices.jit, deterministic=deterministic)
        self._is_right = jit(is_right, out_shardings=devices.copied)
        self._perturb = jit(perturb, static_argnums=0, out_shardings=devices.split)
        self._gather = jax.jit(lambda rows: rows, out_shardings=devices.copied)

    def verdicts(
        self, weights: Weights, split: Split, indices: np.ndarray, loss: str | None = None
    ) -> Iterator[np.ndarray]:
        """Batch by batch, whether each image is classified correctly: as it is, or after PGD on one of `LOSSES`."""
        for chunk, images, labels in self._batches(weights, split, indices, loss):
            yield np.asarray(self._is_right(weights, images, labels))[: len(chunk)]

    def adversarial(self, weights: Weights, split: Split, indices: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Batch by batch, some of the indices and PGD's images for them."""
        for chunk, images, _ in self._batches(weights, split, indices, "pgd"):
            yield chunk, np.asarray(self._gather(images))[: len(chunk)]

    def _batches(self, weights: Weights, split: Split, indices: np.ndarray, loss: str | None) -> Iterator[Any]:
        for first in range(0, len(indices), self.batch_size):
            chunk = indices[first : first + self.batch_size]
            own = np.resize(chunk, self.batch_size)[self.devices.own_rows(self.batch_size)]  # repeats fill the last
            images, labels, numbers = self.devices.put_rows((as_floats(split.images(own)), split.labels[own], own))
            yield chunk, self._perturb(loss, weights, images, labels, numbers) if loss else images, labels
