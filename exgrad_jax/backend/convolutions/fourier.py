"""A convolution with a large kernel as a product of discrete Fourier transforms, tile by tile (Mathieu et al., 2014).

Images are NHWC and kernels HWIO; the stride is 1. Each transform is a matrix product of real numbers, and a complex
number is a pair along an axis of length 2. The transforms are orthogonal, so this rounds no worse than the direct form.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.backend.chunks import by_chunks, sum_of_chunks
from exgrad_jax.backend.convolutions.window import Window, pad

_LARGEST_TILE = 8  # outputs along a side. A larger tile has less overlap, but a dearer transform and a larger spectrum.
_TILES = 16  # in a chunk

Sides = tuple[int, ...]


def convolve(images: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    # The spectrum is made apart from the rest, so that an attack can take it out of its loop.
    _, _, sides = _tiling(images.shape, kernel.shape, window)
    return _convolve(images, _spectrum(kernel, sides), kernel.shape, window)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _convolve(images: jax.Array, spectrum: jax.Array, shape: Sides, window: Window) -> jax.Array:
    grid, _, _ = _tiling(images.shape, shape, window)
    return by_chunks(lambda some: _with_spectrum(some, spectrum, shape, window), _TILES / math.prod(grid), images)


@functools.partial(jax.jit, static_argnums=(2, 3))
def kernel_gradient(images: jax.Array, cotangent: jax.Array, shape: Sides, window: Window) -> jax.Array:
    grid, _, sides = _tiling(images.shape, shape, window)
    spectrum_of = functools.partial(_spectrum, sides=sides)

    # The zeros only give a type, which under a user's shard_map must vary over the same axes as the images.
    def to_spectrum(images: jax.Array, cotangent: jax.Array) -> jax.Array:
        forward = functools.partial(_with_spectrum, images, shape=shape, window=window)
        return jax.linear_transpose(forward, spectrum_of(jnp.zeros_like(images, shape=shape)))(cotangent)[0]

    def to_kernel(total: jax.Array) -> jax.Array:
        return jax.linear_transpose(spectrum_of, jnp.zeros_like(total, shape=shape))(total)[0]

    # Each chunk reads and writes the whole sum, so these are larger.
    return sum_of_chunks(to_spectrum, 4 * _TILES / math.prod(grid), images, cotangent, then=to_kernel)


def _with_spectrum(images: jax.Array, spectrum: jax.Array, shape: Sides, window: Window) -> jax.Array:
    grid, outputs, sides = _tiling(images.shape, shape, window)
    images = pad(images, window.padding)
    height, width = (side - taps + 1 for side, taps in zip(images.shape[1:3], shape[:2], strict=True))
    images = pad(images, ((0, grid[0] * outputs[0] - height), (0, grid[1] * outputs[1] - width)))
    for axis, count, step, side in zip((1, 3), grid, outputs, sides, strict=True):
        overlapping = [jax.lax.slice_in_dim(images, i * step, i * step + side, axis=axis) for i in range(count)]
        images = jnp.stack(overlapping, axis)
    waves = _transform(images.transpose(2, 4, 0, 1, 3, 5), sides)

    # Each frequency is one matrix product over the channels, with the conjugate of the kernel's transform.
    both = jnp.matmul(waves.reshape(len(spectrum), -1, shape[2]), spectrum).reshape(len(spectrum), 2, -1, 2, shape[3])
    products = jnp.stack([both[:, 0, :, 0] + both[:, 1, :, 1], both[:, 1, :, 0] - both[:, 0, :, 1]], 1)

    tiles = _inverse(products, sides, outputs).reshape(*outputs, len(images), *grid, shape[3])
    out = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(len(images), grid[0] * outputs[0], -1, shape[3])
    return out[:, :height, :width]


def _tiling(images: Sides, kernel: Sides, window: Window) -> tuple[Sides, Sides, Sides]:
    """Down and across: the number of tiles, the outputs of each, and the inputs that those see."""
    taps = np.array(kernel[:2])
    all_outputs = np.sum(window.padding, 1) + images[1:3] - taps + 1
    grid = -(-all_outputs // _LARGEST_TILE)
    outputs = -(-all_outputs // grid)
    return tuple(grid.tolist()), tuple(outputs.tolist()), tuple((outputs + taps - 1).tolist())


def _spectrum(kernel: jax.Array, sides: Sides) -> jax.Array:
    """The kernel's transform, as `[frequencies, inputs, 2 * outputs]`."""
    waves = _transform(kernel, sides).reshape(-1, 2, *kernel.shape[2:])
    return jax.lax.collapse(waves.swapaxes(1, 2), 2)


def _transform(tiles: jax.Array, sides: Sides) -> jax.Array:
    """Of the first two axes, as if padded to `sides`. It gives `[frequencies down, 2 * frequencies across, rest]`."""
    down, across = _matrices(sides, tiles.shape[:2])
    rows = _times(down.reshape(-1, len(tiles)), tiles.reshape(len(tiles), -1))
    return _times(across, rows.reshape(len(down), 2 * tiles.shape[1], -1))


def _inverse(waves: jax.Array, sides: Sides, outputs: Sides) -> jax.Array:
    """The first `outputs` pixels of each axis."""
    down, across = _matrices(sides, outputs)
    # Each frequency down stands for its mirror image too, unless it is its own.
    copies = np.where(2 * np.arange(len(down)) % sides[0], 2, 1)[:, None, None]
    rows = _times(across.T, waves.reshape(len(down), len(across), -1))
    return _times((copies * down).reshape(-1, outputs[0]).T / math.prod(sides), rows.reshape(2 * len(down), -1))


def _matrices(sides: Sides, pixels: Sides) -> tuple[np.ndarray, np.ndarray]:
    """The transform down, from real numbers to half of the frequencies, and the one across, from complex numbers."""
    down = np.fft.rfft(np.eye(sides[0]), axis=0)[:, : pixels[0]]
    across = np.fft.fft(np.eye(sides[1]), axis=0)[:, : pixels[1]]
    across = np.hstack([across, 1j * across])
    return np.stack([down.real, down.imag], 1), np.stack([across.real, across.imag], 1).reshape(2 * sides[1], -1)


def _times(matrix: np.ndarray, array: jax.Array) -> jax.Array:
    # Without a matrix for each of the array's own, XLA would transpose the array.
    return jnp.matmul(jnp.broadcast_to(matrix.astype(array.dtype), (*array.shape[:-2], *matrix.shape)), array)
