"""The L-infinity norm: the largest change of any pixel."""

from typing import Any

import jax
import jax.numpy as jnp

DEFAULT_EPSILON = 8 / 255


def diameter(pixels: float) -> float:
    return 1.0


def size(rows: Any, xp: Any) -> Any:
    return xp.linalg.norm(rows, xp.inf, axis=1)


def direction(gradient: jax.Array) -> jax.Array:
    return jnp.sign(gradient)


def project(point: jax.Array, origin: jax.Array, epsilon: float) -> jax.Array:
    return jnp.clip(point, origin - epsilon, origin + epsilon)


def sample_ball(key: jax.Array, like: jax.Array, epsilon: float) -> jax.Array:
    return epsilon * sample_direction(key, like)


def sample_direction(key: jax.Array, like: jax.Array) -> jax.Array:
    return jax.random.uniform(key, like.shape, like.dtype, -1, 1)


def fab_speeds(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    return weight > 0, jnp.ones_like(weight)
