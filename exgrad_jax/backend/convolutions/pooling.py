"""Pooling as arithmetic on slices, whose gradient takes a fraction of the work of XLA's own."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax


def _larger(first: jax.Array, second: jax.Array) -> jax.Array:
    # As in XLA's pooling, the first of equals takes the whole gradient, where jnp.maximum would share it.
    return jnp.where((second > first) | jnp.isnan(second), second, first)


# By JAX's primitive: how two values are combined, and the identity of that operation.
KINDS: dict[str, tuple[Callable[[jax.Array, jax.Array], jax.Array], float]] = {
    "reduce_window_max": (_larger, -jnp.inf),
    "reduce_window_sum": (jnp.add, 0.0),
}


def pool(
    kind: str, array: jax.Array, window: Sequence[int], strides: Sequence[int], padding: Sequence[tuple[int, int]]
) -> jax.Array:
    """`lax.reduce_window`, one axis at a time. The last goes first, so that ties fall as they do there."""
    join, neutral = KINDS[kind]
    for axis in reversed(range(array.ndim)):
        taps, stride, (before, after) = window[axis], strides[axis], padding[axis]
        if (taps, stride, before, after) == (1, 1, 0, 0):
            continue
        outputs = (before + array.shape[axis] + after - taps) // stride + 1
        groups = outputs + (taps - 1) // stride
        borders = [(0, 0, 0)] * array.ndim
        borders[axis] = (before, groups * stride - before - array.shape[axis], 0)
        padded = lax.pad(array, jnp.asarray(neutral, array.dtype), borders)
        # A reshape stands in for strided slices, whose gradients would have to be interleaved with zeros.
        grouped = padded.reshape(*array.shape[:axis], groups, stride, *array.shape[axis + 1 :])
        phases = jnp.unstack(grouped, axis=axis + 1)
        shifts = (divmod(tap, stride) for tap in range(taps))
        shifted = (lax.slice_in_dim(phases[phase], shift, shift + outputs, axis=axis) for shift, phase in shifts)
        array = functools.reduce(join, shifted)
    return array
