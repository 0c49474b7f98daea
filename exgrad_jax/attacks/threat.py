"""The threat model: a ball around each image, inside the range of valid pixels.

Arrays are `[batch, ...]`, and every norm is taken image by image. The formulas of each norm are in `norms/`.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks import norms

Norm = str  # one of `norms.NAMES`
Bounds = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Threat:
    """What an attacker may do: move an image by `epsilon` in `norm`, keeping pixels within `bounds`.

    `epsilon` may be traced, and is then not checked.
    """

    epsilon: float
    norm: Norm = "linf"
    bounds: Bounds = (0.0, 1.0)

    def __post_init__(self) -> None:
        norms.load(self.norm)
        if not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"bounds={self.bounds} must be (lowest, highest) pixel value, such as (0.0, 1.0).")
        if not isinstance(self.epsilon, jax.core.Tracer) and not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon={self.epsilon} must be a finite number, zero or more.")
        self.check_size("epsilon", self.epsilon)

    def check_size(self, name: str, size: float, pixels: float = math.inf) -> None:
        """Refuses a distance that spans all images of this many `pixels`. It was probably given on the 0-255 scale."""
        low, high = self.bounds
        diameter = (high - low) * norms.load(self.norm).diameter(pixels)
        if not isinstance(size, jax.core.Tracer) and size >= diameter:
            raise ValueError(
                f"{name}={size:g} is too large for the {self.norm} norm: images in [{low:g}, {high:g}] are at most "
                f"{diameter:.3g} apart. Did you mean {size:g}/255?"
            )

    def check_shape(self, image_shape: tuple[int, ...]) -> None:
        """Refuses a ball that holds every image of this shape."""
        self.check_size("epsilon", self.epsilon, math.prod(image_shape))

    @property
    def tolerated_distance(self) -> float:
        """The largest distance that counts as inside the ball: epsilon, with room for float32 rounding."""
        return self.epsilon * (1 + 1e-5) + 1e-6

    def size(self, delta: jax.Array) -> jax.Array:
        """The norm of each perturbation, `[batch]`."""
        return norms.load(self.norm).size(_rows(delta), jnp)

    def distance(self, images: ArrayLike, candidates: ArrayLike) -> np.ndarray:
        """How far each candidate is from its image, computed by NumPy in float64."""
        delta = np.asarray(candidates, np.float64) - np.asarray(images, np.float64)
        return norms.load(self.norm).size(_rows(delta), np)

    def contains(self, images: jax.Array, candidates: jax.Array) -> jax.Array:
        """Whether each candidate is finite, in the pixel range of `clip`, and in the ball of its image. Traceable."""
        in_range = _rows(self.clip(candidates, images) == candidates).all(axis=1)
        return in_range & (self.size(candidates - images) <= self.tolerated_distance)

    def direction(self, gradient: jax.Array) -> jax.Array:
        """The direction of steepest ascent, with norm 1; zero where the gradient is zero."""
        return norms.load(self.norm).direction(gradient)

    def project(self, point: jax.Array, origin: jax.Array) -> jax.Array:
        """Brings `point` into the ball around `origin`, and then into the pixel range."""
        return self.clip(norms.load(self.norm).project(point, origin, self.epsilon), origin)

    def clip(self, point: jax.Array, origin: jax.Array) -> jax.Array:
        """Brings `point` into the pixel range.

        Resizing can leave pixels of `origin` outside the range. They may stay there, or they could leave the ball.
        """
        return jnp.clip(point, jnp.minimum(origin, self.bounds[0]), jnp.maximum(origin, self.bounds[1]))

    def sample_inside(self, key: jax.Array, images: jax.Array) -> jax.Array:
        """A uniformly random point in the ball of each image, clipped to the pixel range."""
        return self.project(images + norms.load(self.norm).sample_ball(key, images, self.epsilon), images)

    def sample_surface(self, keys: jax.Array, images: jax.Array) -> jax.Array:
        """A random point on the surface of each image's ball, clipped to the pixel range. Each image has its key."""
        noise = jax.vmap(norms.load(self.norm).sample_direction)(keys, _rows(images))
        noise *= self.epsilon / (self.size(noise)[:, None] + 1e-12)
        return self.clip(images + noise.reshape(images.shape), images)


def default_epsilon(norm: Norm) -> float:
    """The usual radius on CIFAR: 8/255 for "linf" and 0.5 for "l2"."""
    return norms.load(norm).DEFAULT_EPSILON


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


def _rows(images: Any) -> Any:
    return images.reshape(len(images), math.prod(images.shape[1:]))
