"""A depthwise convolution as a sum of shifted images. XLA's own goes through the channels one at a time."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from exgrad_jax.backend.chunks import by_chunks, sum_of_chunks
from exgrad_jax.backend.convolutions.patches import fold
from exgrad_jax.backend.convolutions.window import Window, pad

_CACHED_FLOATS = 2**16


@functools.partial(jax.jit, static_argnums=2)
def convolve(images: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    def some(images: jax.Array) -> jax.Array:
        terms = (seen * kernel[tap][0] for tap, seen in _seen(images, kernel.shape, window).items())
        # Without the barrier, XLA computes this sum again wherever the backward pass needs a ReLU's mask.
        return lax.optimization_barrier(functools.reduce(operator.add, terms))

    return by_chunks(some, _CACHED_FLOATS / images[0].size, images)


@functools.partial(jax.jit, static_argnums=(2, 3))
def input_gradient(cotangent: jax.Array, kernel: jax.Array, window: Window, shape: tuple[int, ...]) -> jax.Array:
    def some(cotangent: jax.Array) -> jax.Array:
        shares = [[cotangent * weights[0] for weights in row] for row in kernel]
        return fold(shares, window, shape)

    return by_chunks(some, _CACHED_FLOATS / np.prod(shape[1:]), cotangent)


@functools.partial(jax.jit, static_argnums=(2, 3))
def kernel_gradient(images: jax.Array, cotangent: jax.Array, shape: tuple[int, ...], window: Window) -> jax.Array:
    def some(images: jax.Array, cotangent: jax.Array) -> jax.Array:
        return jnp.stack([jnp.sum(seen * cotangent, (0, 1, 2)) for seen in _seen(images, shape, window).values()])

    return sum_of_chunks(some, _CACHED_FLOATS / images[0].size, images, cotangent).reshape(shape)


def _seen(images: jax.Array, kernel_shape: tuple[int, ...], window: Window) -> dict[tuple[int, ...], jax.Array]:
    """For each tap, the pixel that it sees from each output."""
    padded = pad(images, window.padding)
    count, height, width, channels = padded.shape
    height, width = height - kernel_shape[0] + 1, width - kernel_shape[1] + 1
    return {
        (i, j): lax.slice(padded, (0, i, j, 0), (count, i + height, j + width, channels), (1, *window.strides, 1))
        for i, j in np.ndindex(kernel_shape[:2])
    }
