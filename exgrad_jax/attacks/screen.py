"""The first stage of the quick evaluation: a few steps towards each likely wrong class, to see how close it comes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from exgrad_jax.attacks.base import Batch, EvaluationAttack
from exgrad_jax.attacks.classifier import ModelOutput
from exgrad_jax.attacks.losses import difference
from exgrad_jax.attacks.threat import per_image

STEPS = 5


class State(NamedTuple):
    point: jax.Array


class Screen(EvaluationAttack):
    """Steepest ascent on z_target - z_label from the clean image. The step falls from epsilon along a cosine."""

    losses = (difference,) * STEPS + (None,)
    passes = check_every = STEPS + 1
    targeted = True

    def start(self, batch: Batch) -> State:
        return State(batch.image)

    def update(self, batch: Batch, state: State, output: ModelOutput, count: jax.Array) -> State:
        if output.gradient is None:
            return state
        size = self.threat.epsilon * (1 + jnp.cos(jnp.pi * count / (self.passes - 1))) / 2
        moved = state.point + per_image(size, state.point) * self.threat.direction(output.gradient)
        return State(self.threat.project(moved, batch.image))
