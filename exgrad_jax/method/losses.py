"""Losses on logits, each the mean over the batch."""

import jax
import jax.numpy as jnp
import optax

from exgrad_jax.method.trees import widen


def cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """`labels` are class numbers, or rows of probabilities. `smoothing` of each is spread over all the classes."""
    if labels.ndim == 1:
        labels = jax.nn.one_hot(labels, logits.shape[-1])
    return jnp.mean(optax.softmax_cross_entropy(widen(logits), (1 - smoothing) * labels + smoothing / logits.shape[-1]))


def kl_divergence(clean_logits: jax.Array, logits: jax.Array) -> jax.Array:
    """TRADES's KL(p(clean) || p), in logarithms so that the gradient stays finite when a probability underflows."""
    log_clean, log_other = jax.nn.log_softmax(widen(clean_logits)), jax.nn.log_softmax(widen(logits))
    return jnp.mean(optax.losses.kl_divergence_with_log_targets(log_other, log_clean))
