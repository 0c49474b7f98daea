"""The training attack on one batch: PGD, APGD, N-FGSM or the user's own, on the method's attack loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from exgrad_jax import backend
from exgrad_jax.attacks import apgd, n_fgsm
from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.imports import is_built_in
from exgrad_jax.method.definition import adversarial_cross_entropy
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.training.components import Components


def make_pgd(components: Components, share: Any = 1.0) -> PGD:
    """The run's PGD, for this share of its epsilon."""
    config = components.config
    step_size = config.step_size and share * config.step_size
    return PGD(share * config.epsilon, step_size, config.gradient_steps, config.norm, components.method.attack_start)


@dataclasses.dataclass(frozen=True)
class Adversary:
    components: Components
    network: Network
    weights: Weights
    dropout_key: jax.Array

    def __call__(self, images: jax.Array, labels: jax.Array, key: jax.Array, share: Any = 1.0) -> jax.Array:
        """Adversarial images, within this share of the run's epsilon."""
        if attack := self.components.attack:
            # The user's attack knows only the whole ball, so a smaller one is stretched to look like it.
            def shrink(points: jax.Array, share: Any) -> jax.Array:
                return points if self.components.config.epsilon_warmup is None else images + share * (points - images)

            # A ball of no size would give the attack a gradient of zero, whose norm it may divide by.
            loss, seen = self.loss(images, labels), jnp.where(share > 0, share, 1)
            return jax.lax.stop_gradient(shrink(attack(lambda points: loss(shrink(points, seen)), images, key), share))

        pgd, name = make_pgd(self.components, share), self.components.config.attack

        def iterate(weights: Weights, images: jax.Array, labels: jax.Array, start: jax.Array) -> jax.Array:
            loss = dataclasses.replace(self, weights=weights).loss(images, labels, per_image=name == "apgd")
            if name == "n-fgsm":
                return n_fgsm.maximise(loss, start, pgd.threat, pgd.step_size)
            if name == "apgd":
                return apgd.maximise(loss, images, key, pgd.threat, pgd.steps, start=start)
            return pgd.iterate(loss, images, start)

        if name == "n-fgsm":
            start = n_fgsm.first_point(images, key, pgd.threat)
        elif name == "apgd" and pgd.start == "uniform":
            start = apgd.first_point(images, key, pgd.threat)
        else:
            start = pgd.first_point(images, key)
        if not self._is_separable:
            return iterate(self.weights, images, labels, start)
        return backend.attack_by_chunks(iterate, self._logits, self.weights, images, labels, start)

    def loss(self, clean: jax.Array, labels: jax.Array, per_image: bool = False) -> Callable[[jax.Array], jax.Array]:
        """The method's attack loss as a function of the images: the batch's mean, or one value for each image."""
        attack_loss = self.components.method.attack_loss
        # The compiler drops this pass if the loss ignores it.
        clean_logits = backend.with_fast_convolutions(self._logits)(self.weights, clean)

        def of_one(*rows: jax.Array) -> jax.Array:
            return attack_loss(*(row[None] for row in rows))

        return lambda images: (jax.vmap(of_one) if per_image else attack_loss)(
            self._logits(self.weights, images), clean_logits, labels
        )

    def _logits(self, weights: Weights, images: jax.Array) -> jax.Array:
        config = self.components.config
        key = self.dropout_key if config.attack_statistics == "batch" else None
        dtype = jnp.bfloat16 if config.precision in ("mixed", "bfloat16") else None
        return self.network.apply(weights, images, key, dtype)[0]

    @property
    def _is_separable(self) -> bool:
        """Whether the attack's loss is known to be a mean over single images."""
        attack_loss = self.components.method.attack_loss
        return is_built_in(self.components.config.method) or attack_loss is adversarial_cross_entropy
