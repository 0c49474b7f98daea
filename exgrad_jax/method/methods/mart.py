"""MART (Wang et al., 2020): -log p_y(x') - log(1 - max_{k != y} p_k(x')) + lambda KL(p(x) || p(x')) (1 - p_y(x))."""

import jax
import jax.numpy as jnp
import optax

from exgrad_jax.method.definition import Method
from exgrad_jax.method.losses import cross_entropy


def loss(adversarial_logits: jax.Array, clean_logits: jax.Array, labels: jax.Array, trades_lambda: float) -> jax.Array:
    """With rows of probabilities for labels, the first term uses them whole, and the others their likeliest class."""
    log_adversarial, log_clean = jax.nn.log_softmax(adversarial_logits), jax.nn.log_softmax(clean_logits)
    classes = jnp.arange(log_clean.shape[1])[None]
    is_label = classes == (labels if labels.ndim == 1 else labels.argmax(1))[:, None]
    is_rival = classes == jnp.where(is_label, -jnp.inf, log_adversarial).argmax(1)[:, None]
    # 1 - p_rival is summed from the other classes, so that it stays finite when the rival's probability rounds to 1.
    log_not_rival = jax.nn.logsumexp(log_adversarial, 1, where=~is_rival)
    divergence = optax.losses.kl_divergence_with_log_targets(log_adversarial, log_clean)
    clean_error = 1 - jnp.sum(jnp.exp(log_clean), 1, where=is_label)
    boost = jnp.mean(trades_lambda * divergence * clean_error - log_not_rival)
    return cross_entropy(adversarial_logits, labels) + boost


METHOD = Method("MART", loss, attack_start="gaussian", options={"trades_lambda": 6.0})
