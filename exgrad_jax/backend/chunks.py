"""Goes through a batch a few images at a time, so that intermediate values stay in a CPU's cache."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.backend import cores
from exgrad_jax.backend.loops import hoisted
from exgrad_jax.backend.sharding import on_each_core, padded

Function = Callable[..., jax.Array]


def by_chunks(function: Function, ideal: float, *batches: jax.Array) -> jax.Array:
    """`function(*batches)`, which treats their images one by one, on about `ideal` images at a time on each core."""
    return on_each_core(lambda *shares: share_by_chunks(function, ideal, *shares), *batches)


def share_by_chunks(function: Function, ideal: float, *shares: jax.Array, hoist: bool = False) -> jax.Array:
    """The same on one core. With `hoist`, what does not depend on the images is computed once, and gets no gradient."""
    size = chunk_size(ideal, len(shares[0]))
    if size == len(shares[0]):
        return function(*shares)
    of_chunk = hoisted(function, *(share[:size] for share in shares)) if hoist else function
    return lax.collapse(lax.map(lambda parts: of_chunk(*parts), _cut(shares, size)), 0, 2)[: len(shares[0])]


def sum_of_chunks(
    function: Function, ideal: float, *batches: jax.Array, then: Function = lambda total: total
) -> jax.Array:
    """`then(function(*batches))`, where `function` sums over their images and `then` is linear."""

    def of_share(*shares: jax.Array) -> jax.Array:
        size = chunk_size(ideal, len(shares[0]))
        if size == len(shares[0]):
            return then(function(*shares))
        like = jax.eval_shape(function, *(share[:size] for share in shares))
        nothing = jnp.zeros_like(shares[0], like.dtype, like.shape)
        return then(lax.scan(lambda total, parts: (total + function(*parts), None), nothing, _cut(shares, size))[0])

    return on_each_core(of_share, *batches, summed=True)


def chunk_size(ideal: float, images: int) -> int:
    """Near `ideal`, with the least padding. A loop of few turns would cost more in copies than it saves."""
    if images < 2 * ideal or not _can_loop():
        return images
    least = max(math.ceil(0.75 * ideal), 1)
    return min(range(least, 2 * least + 1), key=lambda size: -images % size)


def _can_loop() -> bool:
    """A loop over a batch that the user has split over devices would gather it."""
    users = jax.sharding.get_abstract_mesh()
    return jax.device_count() == 1 or bool(users.manual_axes) or (cores.requested and users.empty)


def _cut(batches: tuple[jax.Array, ...], size: int) -> list[jax.Array]:
    return [padded(batch, size).reshape(-1, size, *batch.shape[1:]) for batch in batches]
