"""Auto-PGD (Croce & Hein, ICML 2020): ascent with momentum, whose step is halved when the loss stops rising.

Where the authors' code differs from their paper, this follows the code, since published figures come from it. `APGD`
and `TargetedAPGD` are for evaluation, and `maximise` is for training. All take their steps through `update`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax import backend
from exgrad_jax.attacks.base import Batch, EvaluationAttack, choose
from exgrad_jax.attacks.classifier import ModelOutput, make_finite
from exgrad_jax.attacks.losses import cross_entropy, targeted_dlr
from exgrad_jax.attacks.pgd import check_images, check_steps
from exgrad_jax.attacks.threat import Threat, per_image

STEP_WEIGHT = 0.75  # The rest is momentum.
RISING_SHARE = 0.75  # The step size is halved unless more than this share of the steps raised the loss.


class Iterate(NamedTuple):
    point: jax.Array
    loss: jax.Array
    gradient: jax.Array


class State(NamedTuple):
    point: jax.Array
    previous: jax.Array
    best: Iterate
    step_size: jax.Array
    last_loss: jax.Array
    rises: jax.Array  # since the last checkpoint
    loss_to_beat: jax.Array  # the best at the last checkpoint; minus infinity if the step was halved there


class APGD(EvaluationAttack):
    """APGD-CE: steps on the cross-entropy, from a random point on the surface of the ball."""

    losses = (cross_entropy,)
    check_every = 6

    @property
    def passes(self) -> int:
        return self.budget.apgd_steps + 1

    @property
    def restarts(self) -> int:
        return self.budget.apgd_restarts

    def start(self, batch: Batch) -> State:
        return initial_state(self.threat, self.threat.sample_surface(batch.key, batch.image))

    def update(self, batch: Batch, state: State, output: ModelOutput, count: jax.Array) -> State:
        return update(self.threat, self.budget.apgd_steps, batch.image, state, output.loss, output.gradient, count)


class TargetedAPGD(APGD):
    """APGD-T: the same on the targeted DLR loss, once for each target."""

    losses = (targeted_dlr,)
    targeted = True


@jax.named_scope("apgd")  # for profiles
def maximise(
    losses_of_inputs: Callable[[jax.Array], jax.Array],
    inputs: jax.Array,
    key: jax.Array | None,
    threat: Threat,
    steps: int,
    *,
    start: jax.Array | None = None,
) -> jax.Array:
    """APGD for training: each image's point of highest loss, which carries no gradient. It can be jitted.

    It costs `steps` gradient passes, and one forward pass for the last point.

    Args:
        losses_of_inputs: gives one loss for each image.
        inputs: `[batch, ...]`, the centres of the balls.
        key: for the random start; unused if `start` is given.
        start: the first point, in place of `first_point(inputs, key, threat)`.
    """
    inputs = jnp.asarray(inputs)
    check_images(inputs)
    check_steps(steps)
    threat.check_shape(inputs.shape[1:])
    if start is None:
        if key is None:
            raise ValueError("APGD needs a key for its random start, or a start.")
        start = first_point(inputs, key, threat)
    inputs, point = jax.lax.stop_gradient((inputs, start.astype(inputs.dtype)))

    @backend.with_fast_convolutions
    def losses_at(point: jax.Array) -> jax.Array:
        losses = losses_of_inputs(point)
        if jnp.shape(losses) != inputs.shape[:1]:
            raise ValueError(
                f"losses_of_inputs returned shape {jnp.shape(losses)}, but APGD needs one loss for each image: shape "
                f"{inputs.shape[:1]}. Do not average over the batch."
            )
        return losses.astype(point.dtype)

    def losses_and_gradient(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        losses, pull_back = jax.vjp(losses_at, point)
        return losses, make_finite(pull_back(jnp.ones_like(losses))[0])

    evaluate = backend.hoisted(losses_and_gradient, point)

    def step(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, count = carry
        losses, gradient = evaluate(state.point)
        state = update(threat, steps, inputs, state, losses, gradient, count)
        return jax.tree.map(lambda array: array.astype(point.dtype), state), count + 1

    state, _ = backend.repeat(step, (initial_state(threat, point), jnp.zeros(len(point), int)), steps)
    last_is_best = losses_at(state.point) > state.best.loss
    return jax.lax.stop_gradient(choose(last_is_best, state.point, state.best.point))


def first_point(inputs: jax.Array, key: jax.Array, threat: Threat) -> jax.Array:
    """The random start of `maximise`, drawn as in evaluation."""
    return threat.sample_surface(jax.random.split(key, len(inputs)), inputs)


def checkpoints(steps: int) -> list[int]:
    """The steps after which the step size may be halved. For 100 steps: 22, 41, 57, 70, 80, 87, 93 and 99."""
    window, decrease, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    ends, end = [], window
    while end <= steps:
        ends.append(end)
        window = max(window - decrease, shortest)
        end += window
    return ends


def initial_state(threat: Threat, point: jax.Array) -> State:
    """The state before the pass at the first point."""
    zero = jnp.zeros(len(point), point.dtype)
    best = Iterate(point, zero - jnp.inf, jnp.zeros_like(point))
    return State(point, point, best, jnp.full_like(zero, 2 * threat.epsilon), zero, zero, zero - jnp.inf)


def update(
    threat: Threat, steps: int, images: jax.Array, state: State, loss: jax.Array, gradient: jax.Array, count: jax.Array
) -> State:
    """One of `steps` steps, from the `loss` and `gradient` at `state.point`. Each row has taken `count` so far."""
    current = Iterate(state.point, loss, gradient)
    best = choose(loss > state.best.loss, current, state.best)

    first = count == 0
    rises = state.rises + (~first & (loss > state.last_loss))
    ends = np.array([checkpoints(steps)], int)
    window = jnp.sum((count[:, None] == ends) * np.diff(ends, prepend=0), axis=1)  # zero between checkpoints
    checkpoint = window > 0
    halve = checkpoint & ((rises <= RISING_SHARE * window) | (best.loss <= state.loss_to_beat))
    step_size = jnp.where(halve, state.step_size / 2, state.step_size)
    point, _, gradient = choose(halve, best, current)

    ahead = threat.project(point + per_image(step_size, point) * threat.direction(gradient), images)
    weight = per_image(jnp.where(first, 1, STEP_WEIGHT), point)
    moved = point + weight * (ahead - point) + (1 - weight) * (point - state.previous)
    return State(
        point=threat.project(moved, images),
        previous=point,
        best=best,
        step_size=step_size,
        last_loss=jnp.where(first, 0, loss),  # The authors' code compares step 1 with 0, not with the start.
        rises=jnp.where(checkpoint, 0, rises),
        loss_to_beat=jnp.where(halve, -jnp.inf, jnp.where(checkpoint, best.loss, state.loss_to_beat)),
    )
