"""Goes through a batch a few images at a time, so that intermediate values stay in a CPU's cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.backend import compiler

_CACHED_FLOATS = 2**20

Function = Callable[..., jax.Array]


def chunk_size(each: int, shared: int, images: int) -> int:
    """Images in a chunk, for a function that writes `each` floats per image and reads `shared` floats per chunk."""
    # A loop over a split batch would gather it, and in a small one the loop's own copies cost more than it saves.
    if jax.device_count() > 1 or images * each <= 4 * _CACHED_FLOATS:
        return images
    if compiler.YNN_USES_ONE_CORE and not compiler.for_eigen.value:  # YNNPACK uses all cores only on large products
        return images
    least = max(_CACHED_FLOATS, 2 * shared) / each
    return min((size for size in range(1, images) if images % size == 0 and size >= least), default=images)


def by_chunks(function: Function, size: int, *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, which treats their images one by one."""
    if size == len(arrays[0]):
        return function(*arrays)
    return lax.collapse(lax.map(lambda parts: function(*parts), _cut(arrays, size)), 0, 2)


def sum_of_chunks(function: Function, size: int, *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, which sums over their images."""
    if size == len(arrays[0]):
        return function(*arrays)
    nothing = jnp.zeros_like(arrays[0], shape=jax.eval_shape(function, *arrays).shape)
    return lax.scan(lambda total, parts: (total + function(*parts), None), nothing, _cut(arrays, size))[0]


def _cut(arrays: tuple[jax.Array, ...], size: int) -> list[jax.Array]:
    return [array.reshape(-1, size, *array.shape[1:]) for array in arrays]
