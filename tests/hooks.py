"""A method, an optimizer and an attack, written as a user would write them outside the package."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from exgrad_jax import PGD, Method


def mart_loss(adversarial_logits, clean_logits, labels):
    log_p, log_clean = jax.nn.log_softmax(adversarial_logits), jax.nn.log_softmax(clean_logits)
    is_label = jax.nn.one_hot(labels, log_p.shape[1])
    rival = jnp.max(jnp.exp(log_p) * (1 - is_label), 1)
    boosted = -jnp.sum(is_label * log_p, 1) - jnp.log(1 - rival + 1e-12)
    divergence = jnp.sum(jnp.exp(log_clean) * (log_clean - log_p), 1)
    return jnp.mean(boosted + 5 * divergence * (1 - jnp.sum(is_label * jnp.exp(log_clean), 1)))


MART = Method("my MART", loss=mart_loss, attack_start="gaussian")
MART_EXGRAD = dataclasses.replace(MART, name="MART with ExGrad", coefficients=(None, None, None))


def lion(schedule):
    return optax.lion(schedule, weight_decay=0.1)


def fgsm(loss_of_inputs, inputs, key):
    return jnp.clip(inputs + 0.05 * jnp.sign(jax.grad(loss_of_inputs)(inputs)), 0, 1)


small_pgd = PGD(8 / 255, steps=1)
