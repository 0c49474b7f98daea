"""The losses that evaluation attacks maximise: one value for each image, from logits z, label y and target t."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Loss = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

DLR_CLASSES = 4  # The DLR loss reads the four largest logits.


def cross_entropy(logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    """logsumexp(z) - z_y."""
    return -_pick(jax.nn.log_softmax(logits), labels)


def difference(logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    """z_t - z_y."""
    return _pick(logits, targets) - _pick(logits, labels)


def targeted_dlr(logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    """(z_t - z_y) / (z_(1) - (z_(3) + z_(4)) / 2), where z_(k) is the k-th largest. Under four classes, z_t - z_y."""
    numerator = difference(logits, labels, targets)
    if logits.shape[1] < DLR_CLASSES:
        return numerator
    first, _, third, fourth = jax.lax.top_k(logits, DLR_CLASSES)[0].T
    return numerator / (first - (third + fourth) / 2 + 1e-12)


def untargeted_dlr(logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    """(largest other logit - z_y) / (z_(1) - z_(3)). Under four classes, only the numerator."""
    is_label = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
    numerator = jnp.where(is_label, -jnp.inf, logits).max(axis=1) - _pick(logits, labels)
    if logits.shape[1] < DLR_CLASSES:
        return numerator
    first, _, third = jax.lax.top_k(logits, 3)[0].T
    return numerator / (first - third + 1e-12)


def _pick(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.where(jax.nn.one_hot(classes, logits.shape[1], dtype=bool), logits, 0).sum(axis=1)
