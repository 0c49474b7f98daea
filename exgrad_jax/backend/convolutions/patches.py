"""A convolution as one matrix product with patches: the pixels that each output sees. A tap is one kernel position."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.backend.chunks import by_chunks, sum_of_chunks
from exgrad_jax.backend.convolutions.window import Window, operand, pad, product

_CACHED_FLOATS = 2**17


@functools.partial(jax.jit, static_argnums=2)
def convolve(images: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    matrix = operand(lax.collapse(kernel, 0, 3), window)

    def some(images: jax.Array) -> jax.Array:
        patches = operand(_patches(images, kernel.shape, window), window)
        out = product("pk,ko->po", lax.collapse(patches, 0, 3), matrix)
        return out.reshape(*patches.shape[:3], -1)

    return by_chunks(some, _chunk(images.shape, kernel.shape, window), images)


def of_tiles(images: jax.Array, kernel: jax.Array, precision: Any) -> jax.Array:
    """For strides as large as the kernel, where the patches are a reshape of the image."""
    (count, height, width, channels), (down, across) = images.shape, kernel.shape[:2]
    covered = images[:, : height - height % down, : width - width % across]
    tiles = covered.reshape(count, height // down, down, width // across, across, channels)
    return jnp.einsum("nidjac,daco->nijo", tiles, kernel, precision=precision)


def input_gradient(cotangent: jax.Array, kernel: jax.Array, window: Window, shape: tuple[int, ...]) -> jax.Array:
    # The transposition is apart from the rest, so that an attack can take it out of its loop.
    return _input_gradient(cotangent, operand(kernel.transpose(3, 0, 1, 2), window), window, shape)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _input_gradient(cotangent: jax.Array, transposed: jax.Array, window: Window, shape: tuple[int, ...]) -> jax.Array:
    features, height, width, channels = transposed.shape

    def some(cotangent: jax.Array) -> jax.Array:
        # One product gives each output's contribution to the gradient of every pixel in its window.
        flat = operand(cotangent.reshape(-1, features), window)
        shares = product("po,ok->pk", flat, lax.collapse(transposed, 1)).reshape(
            *cotangent.shape[:3], height, width, -1
        )
        by_tap = [[shares[:, :, :, i, j] for j in range(width)] for i in range(height)]
        return fold(by_tap, window, shape)

    return by_chunks(some, _chunk(shape, (height, width, channels, features), window), cotangent)


@functools.partial(jax.jit, static_argnums=(2, 3))
def kernel_gradient(images: jax.Array, cotangent: jax.Array, shape: tuple[int, ...], window: Window) -> jax.Array:
    def some(images: jax.Array, cotangent: jax.Array) -> jax.Array:
        return lax.collapse(_patches(images, shape, window), 0, 3).T @ lax.collapse(cotangent, 0, 3)

    return sum_of_chunks(some, _chunk(images.shape, shape, window), images, cotangent).reshape(shape)


def fold(shares: list[list[jax.Array]], window: Window, shape: tuple[int, ...]) -> jax.Array:
    """Sums each tap's share of the gradient, given by row and column, into the pixels that it belongs to."""
    return _fold([_fold(row, window, shape, axis=2) for row in shares], window, shape, axis=1)


def _chunk(shape: tuple[int, ...], kernel_shape: tuple[int, ...], window: Window) -> float:
    taps = kernel_shape[0] * kernel_shape[1]
    copied = taps * math.prod(shape[1:]) / math.prod(window.strides)
    return math.inf if taps == 1 else max(_CACHED_FLOATS, 2 * math.prod(kernel_shape)) / copied


def _patches(images: jax.Array, kernel_shape: tuple[int, ...], window: Window) -> jax.Array:
    """As `[batch, height, width, taps * channels]`."""
    patches = pad(images, window.padding)
    for axis in (2, 1):
        taps, stride = kernel_shape[axis - 1], window.strides[axis - 1]
        span = patches.shape[axis] - taps + 1
        patches = jnp.stack([lax.slice_in_dim(patches, i, i + span, stride, axis) for i in range(taps)], 3)
    return lax.collapse(patches, 3)


def _fold(taps: list[jax.Array], window: Window, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Along one axis, sums the shares of the kernel's taps into the pixels that they belong to."""
    stride, (border, _) = window.strides[axis - 1], window.padding[axis - 1]
    count = -(-shape[axis] // stride)

    def placed(tap: jax.Array, shift: int) -> jax.Array:
        moved, unmoved = (shift, count - tap.shape[axis] - shift), (0, 0)
        return pad(tap, (moved, unmoved) if axis == 1 else (unmoved, moved))

    # Tap t of output i saw pixel i * stride + t - border, so each remainder of the stride has taps of its own.
    phases = [jnp.zeros_like(placed(taps[0], 0))] * stride
    for number, tap in enumerate(taps):
        shift, phase = divmod(number - border, stride)
        phases[phase] += placed(tap, shift)
    return lax.slice_in_dim(lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2), 0, shape[axis], axis=axis)
