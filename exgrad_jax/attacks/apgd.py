"""Auto-PGD (Croce & Hein, ICML 2020): ascent with momentum, whose step is halved when the loss stops rising.

Where the authors' code differs from their paper, this follows the code, since published figures come from it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.attacks.classifier import Loss, Reading
from exgrad_jax.attacks.search import Job, Search, choose
from exgrad_jax.attacks.threat import per_image

STEPS = 100
CHECKPOINTS = (22, 41, 57, 70, 80, 87, 93, 99)
STEP_WEIGHT = 0.75  # The rest is momentum.
RISING_SHARE = 0.75


class Best(NamedTuple):
    point: jax.Array
    loss: jax.Array
    gradient: jax.Array


class State(NamedTuple):
    point: jax.Array
    previous: jax.Array
    best: Best
    step_size: jax.Array
    last_loss: jax.Array
    rises: jax.Array  # since the last checkpoint
    loss_to_beat: jax.Array  # the best at the last checkpoint; minus infinity if the step was halved there


@dataclasses.dataclass(frozen=True)
class APGD(Search):
    """One run of 100 steps on `loss`, from a random point on the surface of the ball."""

    loss: Loss

    passes = STEPS + 1
    stride = 6

    @property
    def losses(self) -> tuple[Loss]:
        return (self.loss,)

    def start(self, job: Job) -> State:
        def draw(key: jax.Array) -> jax.Array:
            size, dtype = job.image[0].size, job.image.dtype
            if self.threat.norm == "linf":
                return jax.random.uniform(key, (size,), dtype, -1, 1)
            return jax.random.normal(key, (size,), dtype)

        noise = jax.vmap(draw)(job.key)
        noise *= self.threat.epsilon / (self.threat.size(noise)[:, None] + 1e-12)
        return self.start_at(jnp.clip(job.image + noise.reshape(job.image.shape), 0, 1))

    def start_at(self, point: jax.Array) -> State:
        """The state of runs that begin at `point`."""
        zero = jnp.zeros(len(point), point.dtype)
        best = Best(point, zero - jnp.inf, jnp.zeros_like(point))
        return State(point, point, best, zero + 2 * self.threat.epsilon, zero, zero, zero - jnp.inf)

    def update(self, job: Job, state: State, reading: Reading, count: jax.Array) -> State:
        assert reading.slope is not None
        here = Best(state.point, reading.slope.loss, reading.slope.gradient)
        best = choose(here.loss > state.best.loss, here, state.best)

        first = count == 0
        rises = state.rises + (~first & (here.loss > state.last_loss))
        at = count[:, None] == np.array([CHECKPOINTS])
        window = jnp.sum(at * np.diff([CHECKPOINTS], prepend=0), axis=1)
        checkpoint = window > 0
        halve = checkpoint & ((rises <= RISING_SHARE * window) | (best.loss <= state.loss_to_beat))
        step_size = jnp.where(halve, state.step_size / 2, state.step_size)
        point, _, gradient = choose(halve, best, here)

        ahead = self.threat.project(point + per_image(step_size, point) * self.threat.direction(gradient), job.image)
        weight = per_image(jnp.where(first, 1, STEP_WEIGHT), point)
        moved = point + weight * (ahead - point) + (1 - weight) * (point - state.previous)
        return State(
            point=self.threat.project(moved, job.image),
            previous=point,
            best=best,
            step_size=step_size,
            last_loss=jnp.where(first, 0, here.loss),  # The authors' code compares step 1 with 0, not with the start.
            rises=jnp.where(checkpoint, 0, rises),
            loss_to_beat=jnp.where(halve, -jnp.inf, jnp.where(checkpoint, best.loss, state.loss_to_beat)),
        )
