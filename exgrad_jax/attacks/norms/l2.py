"""The L2 norm: the Euclidean length of a perturbation."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from exgrad_jax.attacks.threat import per_image, unit

DEFAULT_EPSILON = 0.5


def diameter(pixels: float) -> float:
    return math.sqrt(pixels)


def size(rows: Any, xp: Any) -> Any:
    return xp.linalg.norm(rows, 2, axis=1)


def direction(gradient: jax.Array) -> jax.Array:
    return unit(gradient)


def project(point: jax.Array, origin: jax.Array, epsilon: float) -> jax.Array:
    delta = point - origin
    length = per_image(size(delta.reshape(len(delta), -1), jnp), delta)
    return origin + delta * jnp.where(length > epsilon, epsilon / length, 1)


def sample_ball(key: jax.Array, like: jax.Array, epsilon: float) -> jax.Array:
    direction_key, length_key = jax.random.split(key)
    length = jax.random.uniform(length_key, like.shape[:1], like.dtype) ** (1 / math.prod(like.shape[1:]))
    return epsilon * per_image(length, like) * unit(sample_direction(direction_key, like))


def sample_direction(key: jax.Array, like: jax.Array) -> jax.Array:
    return jax.random.normal(key, like.shape, like.dtype)


def fab_speeds(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    moves = weight > 1e-8  # the authors' threshold
    return moves, jnp.where(moves, weight, 1)
