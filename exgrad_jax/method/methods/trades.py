"""TRADES (Zhang et al., 2019): CE(p(x), y) + lambda KL(p(x) || p(x')), with gradients through both sides."""

import jax

from exgrad_jax.method.definition import Method
from exgrad_jax.method.losses import cross_entropy, kl_divergence


def loss(adversarial_logits: jax.Array, clean_logits: jax.Array, labels: jax.Array, trades_lambda: float) -> jax.Array:
    return cross_entropy(clean_logits, labels) + trades_lambda * kl_divergence(clean_logits, adversarial_logits)


def attack_loss(adversarial_logits: jax.Array, clean_logits: jax.Array, labels: jax.Array) -> jax.Array:
    return kl_divergence(clean_logits, adversarial_logits)


METHOD = Method("TRADES", loss, attack_loss, attack_start="gaussian", options={"trades_lambda": 6.0})
