"""Goes through a batch a few images at a time, so that what is made of them on the way stays in a CPU's cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

_CACHED_FLOATS = 2**20


def by_chunks(function: Callable[[jax.Array], jax.Array], images: jax.Array, each: int, shared: int) -> jax.Array:
    """`function(images)`, which treats them one by one. It makes `each` floats of one, and reads `shared` for all."""
    count = _count(len(images), each, shared)
    if count == 1:
        return function(images)

    def fill(number: jax.Array, out: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(out, function(_chunk(images, count, number)), number, 1)

    like = jax.eval_shape(lambda: function(_chunk(images, count, 0)))
    out = lax.fori_loop(0, count, fill, jnp.zeros_like(images, shape=(len(like), count, *like.shape[1:])))
    return lax.collapse(out, 0, 2)


def sum_of_chunks(
    function: Callable[..., jax.Array], arrays: tuple[jax.Array, ...], each: int, shared: int
) -> jax.Array:
    """`function(*arrays)`, which sums over their images."""
    count = _count(len(arrays[0]), each, shared)
    if count == 1:
        return function(*arrays)

    def part(number: jax.Array | int) -> jax.Array:
        return function(*(_chunk(array, count, number) for array in arrays))

    nothing = jnp.zeros_like(arrays[0], shape=jax.eval_shape(part, 0).shape)
    return lax.fori_loop(0, count, lambda number, total: total + part(number), nothing)


def _count(images: int, each: int, shared: int) -> int:
    if images * each <= 4 * _CACHED_FLOATS:  # the loop's own copies would cost more than it saves
        return 1
    least = max(_CACHED_FLOATS, 2 * shared) / each
    return max((n for n in range(1, images + 1) if images % n == 0 and images // n >= least), default=1)


def _chunk(images: jax.Array, count: int, number: jax.Array | int) -> jax.Array:
    """Every `count`-th image, so that a batch that is split over devices stays so."""
    return lax.dynamic_index_in_dim(images.reshape(-1, count, *images.shape[1:]), number, 1, keepdims=False)
