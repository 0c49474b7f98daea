"""The threat model: an L-infinity or L2 ball around each image, inside the range of valid pixels.

Arrays are `[batch, ...]`, and every norm is taken image by image.
"""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp

Norm = Literal["linf", "l2"]
Bounds = tuple[float, float]

DEFAULT_EPSILON: dict[Norm, float] = {"linf": 8 / 255, "l2": 0.5}


@dataclasses.dataclass(frozen=True)
class Threat:
    """What an attacker may do: move an image by `epsilon` in `norm`, keeping pixels within `bounds`."""

    epsilon: float
    norm: Norm = "linf"
    bounds: Bounds = (0.0, 1.0)

    def __post_init__(self) -> None:
        low, high = self.bounds
        if self.norm not in DEFAULT_EPSILON:
            raise ValueError(f"norm={self.norm!r} is not a norm. Use 'linf' or 'l2'.")
        if not low < high:
            raise ValueError(f"bounds={self.bounds} must be (lowest, highest) pixel value, such as (0.0, 1.0).")
        if isinstance(self.epsilon, jax.core.Tracer):
            return
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon={self.epsilon} must be a finite number, zero or more.")
        if self.norm == "linf" and self.epsilon >= high - low:
            raise ValueError(
                f"epsilon={self.epsilon:g} is too large for an Linf ball on images in [{low:g}, {high:g}]. "
                f"Did you mean {self.epsilon:g}/255?"
            )

    def check_shape(self, image_shape: tuple[int, ...]) -> None:
        """Refuses an L2 ball that holds every image of this shape, which is an epsilon on the 0-255 scale."""
        diameter = (self.bounds[1] - self.bounds[0]) * math.sqrt(math.prod(image_shape))
        if self.norm == "l2" and not isinstance(self.epsilon, jax.core.Tracer) and self.epsilon >= diameter:
            raise ValueError(
                f"epsilon={self.epsilon:g} is too large for an L2 ball: no two images of shape {image_shape} are "
                f"more than {diameter:.3g} apart. Did you mean {self.epsilon:g}/255?"
            )

    def size(self, delta: jax.Array) -> jax.Array:
        """The norm of each perturbation, `[batch]`."""
        flat = delta.reshape(len(delta), -1)
        return jnp.linalg.norm(flat, ord=jnp.inf if self.norm == "linf" else 2, axis=1)

    def direction(self, gradient: jax.Array) -> jax.Array:
        """The move of norm 1 that climbs fastest; zero where the gradient is."""
        return jnp.sign(gradient) if self.norm == "linf" else unit(gradient)

    def project(self, point: jax.Array, origin: jax.Array) -> jax.Array:
        """Brings `point` into the ball around `origin`, and then into the pixel range."""
        if self.norm == "linf":
            point = jnp.clip(point, origin - self.epsilon, origin + self.epsilon)
        else:
            delta = point - origin
            size = per_image(self.size(delta), delta)
            point = origin + delta * jnp.where(size > self.epsilon, self.epsilon / size, 1)
        # A pixel that is already out of range (resizing overshoots) must not be dragged out of the ball.
        return jnp.clip(point, jnp.minimum(origin, self.bounds[0]), jnp.maximum(origin, self.bounds[1]))


def unit(v: jax.Array) -> jax.Array:
    """Each image scaled to L2 norm 1, however small it is; zero stays zero."""
    axes = tuple(range(1, v.ndim))
    # The squares of a confident model's gradient underflow unless it is scaled up first.
    largest = jnp.max(jnp.abs(v), axes, keepdims=True)
    v = v / jnp.where(largest > 0, largest, 1)
    return v / jnp.maximum(jnp.sqrt(jnp.sum(v * v, axes, keepdims=True)), 0.5)


def per_image(values: jax.Array, like: jax.Array) -> jax.Array:
    """`[batch]` values, shaped to broadcast against the images `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))
