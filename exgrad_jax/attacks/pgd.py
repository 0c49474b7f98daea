"""Projected gradient descent (Madry et al., 2018): x <- project(x + step_size * direction(grad loss(x)))."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax import backend
from exgrad_jax.attacks.threat import Bounds, Norm, Threat, default_epsilon

Start = Literal["uniform", "gaussian", "none"]
LossOfInputs = Callable[[jax.Array], jax.Array]

_GAUSSIAN_DEVIATION = 0.001


@dataclasses.dataclass(frozen=True)
class PGD:
    """An attack: `PGD(...)(loss_of_inputs, inputs, key)` gives the last iterate, which carries no gradient.

    Each step costs one forward and one backward pass.

    Attributes:
        epsilon: Radius of the ball, in the units of the pixels. `None` is 8/255 for "linf" and 0.5 for "l2".
        step_size: `None` is max(epsilon / 4, 1.25 * epsilon / steps), which always reaches the ball's edge.
        steps: Number of gradient steps.
        norm: "linf" or "l2".
        start: "uniform" in the ball, "gaussian" of deviation 0.001 (TRADES), or "none".
        bounds: The lowest and highest valid pixel.
    """

    epsilon: float | None = None
    step_size: float | None = None
    steps: int = 10
    norm: Norm = "linf"
    start: Start = "uniform"
    bounds: Bounds = (0.0, 1.0)

    def __post_init__(self) -> None:
        threat = self.threat
        if self.start not in get_args(Start):
            raise ValueError(f"start={self.start!r} must be one of {get_args(Start)}.")
        check_steps(self.steps)
        if self.step_size is not None and not isinstance(self.step_size, jax.core.Tracer):
            if not 0 < self.step_size < math.inf:
                raise ValueError(f"step_size={self.step_size} must be positive, or None for the default.")
            threat.check_size("step_size", self.step_size)

    @property
    def threat(self) -> Threat:
        epsilon = default_epsilon(self.norm) if self.epsilon is None else self.epsilon
        return Threat(epsilon, self.norm, self.bounds)

    def __call__(self, loss_of_inputs: LossOfInputs, inputs: jax.Array, key: jax.Array) -> jax.Array:
        """Maximises the scalar `loss_of_inputs` around `inputs`, which are `[batch, ...]`."""
        inputs = jnp.asarray(inputs)
        check_images(inputs)
        self.threat.check_shape(inputs.shape[1:])
        return self.iterate(loss_of_inputs, inputs, self.first_point(inputs, key))

    def first_point(self, inputs: jax.Array, key: jax.Array) -> jax.Array:
        """The random start."""
        if self.start == "none":
            return inputs
        inputs = inputs.astype(jnp.promote_types(inputs.dtype, jnp.float32))
        if self.start == "gaussian":
            noise = _GAUSSIAN_DEVIATION * jax.random.normal(key, inputs.shape, inputs.dtype)
            return self.threat.project(inputs + noise, inputs)
        return self.threat.sample_inside(key, inputs)

    @jax.named_scope("pgd")  # for profiles
    def iterate(self, loss_of_inputs: LossOfInputs, inputs: jax.Array, first_point: jax.Array) -> jax.Array:
        """The gradient steps from a given start."""
        threat = self.threat
        default_size = threat.epsilon * max(0.25, 1.25 / max(self.steps, 1))
        size = default_size if self.step_size is None else self.step_size

        inputs, point = lax.stop_gradient((inputs, first_point))
        gradient = backend.hoisted(jax.grad(backend.with_fast_convolutions(loss_of_inputs)), point)

        def step(point: jax.Array) -> jax.Array:
            return threat.project(point + size * threat.direction(gradient(point)), inputs).astype(point.dtype)

        return lax.stop_gradient(backend.repeat(step, point, self.steps))


def check_steps(steps: int) -> None:
    """Refuses a number of steps that is negative or not an integer."""
    if not hasattr(steps, "__index__") or steps < 0:
        raise ValueError(f"steps={steps!r} must be a whole number, zero or more.")


def check_images(inputs: jax.Array) -> None:
    """Refuses arrays that cannot hold a batch of perturbed images."""
    if not jnp.issubdtype(inputs.dtype, jnp.floating):
        raise TypeError(f"inputs have dtype {inputs.dtype}, but attacks need floats. For bytes, pass inputs / 255.")
    if jnp.finfo(inputs.dtype).bits < 32:
        raise TypeError(
            f"inputs have dtype {inputs.dtype}, whose rounding would carry them out of the attack's ball. "
            "Pass float32, and cast inside the loss."
        )
    if inputs.ndim < 2 or inputs.size == 0:
        raise ValueError(f"inputs have shape {inputs.shape}, but must be [batch, ...] with at least one image.")
