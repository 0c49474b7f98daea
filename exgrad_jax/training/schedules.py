"""How the learning rate and the training epsilon change with the step's number."""

import collections
import math

import jax
import jax.numpy as jnp
import optax

from exgrad_jax.runs.config import Config


def learning_rate(config: Config, total_steps: int) -> optax.Schedule:
    assert config.learning_rate is not None
    rising = math.floor(config.warmup * total_steps)
    warm_up = optax.linear_schedule(1 / (rising + 1), 1, max(rising, 1))
    if config.schedule == "cosine":
        cosine = optax.cosine_decay_schedule(config.learning_rate, total_steps - rising)
        return lambda step: warm_up(step) * cosine(jnp.maximum(step - rising, 0))
    # Counted, since two drops of a short run may fall on one step. The last step comes after them all.
    drops = collections.Counter(min(math.ceil(share * total_steps), max(total_steps - 1, 1)) for share in config.drops)
    factors = {step: config.drop_factor**count for step, count in drops.items()}
    dropping = optax.piecewise_constant_schedule(config.learning_rate, factors)
    return lambda step: warm_up(step) * dropping(step)


def epsilon_share(config: Config, total_steps: int, step: jax.Array) -> jax.Array | float:
    """The share of epsilon that the training attack has at this step."""
    if config.epsilon_warmup is None:
        return 1.0
    start, end = (share * total_steps for share in config.epsilon_warmup)
    return jnp.where(step >= end, 1.0, jnp.maximum(step - start, 0) / (end - start or 1))
