"""Targeted FAB (Croce & Hein, ICML 2020): seeks the closest misclassified point by projecting on linearised boundaries.

Its iterates ignore epsilon. A point counts only if it happens to lie in the ball; none is projected there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from exgrad_jax.attacks import norms
from exgrad_jax.attacks.base import Batch, EvaluationAttack, choose
from exgrad_jax.attacks.classifier import ModelOutput
from exgrad_jax.attacks.losses import difference
from exgrad_jax.attacks.threat import Norm

LARGEST_BIAS = 0.1
OVERSHOOT = 1.05
PULL_BACK = 0.9
# Each Newton step divides (remaining distance x slope) by four or more, so this many reach float32's precision.
NEWTON_STEPS = 32


class State(NamedTuple):
    point: jax.Array


class FAB(EvaluationAttack):
    """Steps from the clean image: a gradient pass to move, then a forward pass to judge the move."""

    losses = (difference, None)
    check_every = 20
    targeted = True
    stays_in_ball = False

    @property
    def passes(self) -> int:
        return 2 * self.budget.fab_steps

    def supports(self, norm: str) -> bool:
        return hasattr(norms.load(norm), "fab_speeds")

    def start(self, batch: Batch) -> State:
        return State(batch.image)

    def update(self, batch: Batch, state: State, output: ModelOutput, count: jax.Array) -> State:
        if output.gradient is None:
            return State(
                choose(output.misclassified, batch.image + PULL_BACK * (state.point - batch.image), state.point)
            )

        point, image, normal = (a.reshape(len(a), -1) for a in (state.point, batch.image, output.gradient))
        offset = output.loss
        from_point = move_to_plane(point, normal, offset, self.threat.norm)
        from_image = move_to_plane(image, normal, offset + jnp.sum(normal * (image - point), axis=1), self.threat.norm)
        near, far = (jnp.maximum(self.threat.size(move), 1e-8)[:, None] for move in (from_point, from_image))
        bias = jnp.minimum(near / (near + far), LARGEST_BIAS)
        moved = (1 - bias) * (point + OVERSHOOT * from_point) + bias * (image + OVERSHOOT * from_image)
        return State(jnp.clip(moved, 0, 1).reshape(batch.image.shape))

    def succeeds(self, batch: Batch, point: jax.Array, output: ModelOutput) -> jax.Array:
        # FAB does not judge the point that it pulled back to, but non-finite logits count wherever they are seen.
        wrong = output.misclassified if output.gradient is None else jnp.isneginf(output.margin)
        return wrong & (self.threat.size(point - batch.image) <= self.threat.epsilon)


def move_to_plane(point: jax.Array, normal: jax.Array, offset: jax.Array, norm: Norm) -> jax.Array:
    """The shortest move d with offset + <normal, d> = 0 and point + d in [0, 1], or the nearest miss if there is none.

    `point` and `normal` are `[batch, pixels]`. Each pixel moves towards the plane at its own speed until it reaches 0
    or 1, so the progress is a concave, piecewise linear function of time. Newton's method solves that exactly from
    below. It needs no sort, which is slow on CPU.
    """
    weight = jnp.abs(normal)
    moves, speed = norms.load(norm).fab_speeds(weight)
    upward = (normal < 0) == (offset >= 0)[:, None]
    room = jnp.where(moves, jnp.where(upward, 1 - point, point), 0)

    def newton(time: jax.Array) -> jax.Array:
        stopped = room <= time[:, None] * speed
        covered = jnp.sum(jnp.where(stopped, weight * room, 0), axis=1)
        slope = jnp.sum(jnp.where(stopped, 0, weight * speed), axis=1)
        return jnp.fmax(time, (jnp.abs(offset) - covered) / slope)  # `fmax` ignores NaN, as from 0 / 0.

    def until_settled(time: jax.Array) -> jax.Array:
        times = (time - 1, time)
        return jax.lax.while_loop(lambda t: jnp.any(t[1] > t[0]), lambda t: (t[1], newton(t[1])), times)[1]

    def fixed_count(time: jax.Array) -> jax.Array:  # A GPU would report to the host at every test of a condition.
        return jax.lax.fori_loop(0, NEWTON_STEPS, lambda _, time: newton(time), time)

    time = jax.lax.platform_dependent(jnp.zeros_like(offset), cpu=until_settled, default=fixed_count)
    distance = jnp.minimum(time[:, None] * speed, room)
    return jnp.where(upward, distance, -distance)
