"""Winograd's F(m x m, 3x3) convolution (Lavin and Gray, 2016): Y = A^T [(G k G^T) * (B^T X B)] A, tile by tile.

Images are NHWC and kernels HWIO; the stride is 1.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.backend.convolutions.chunks import by_chunks, chunk_size, sum_of_chunks

Padding = tuple[tuple[int, int], tuple[int, int]]  # (top, bottom), (left, right); a negative one crops


class Tiling(NamedTuple):
    a: np.ndarray
    g: np.ndarray
    bt: np.ndarray

    @property
    def side(self) -> int:
        """The side of a tile of the output."""
        return self.a.shape[1]


def _toom_cook(points: list[int], scale: list[int]) -> Tiling:
    """Evaluates both factors at the points and at infinity, and interpolates. `scale` makes B's entries integers."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    column, size = np.array(scale)[:, None], len(scale)
    return Tiling(powers(size - 2), powers(3) / column, np.round(np.linalg.inv(powers(size)).T * column))


# A quarter of the direct form's multiplications, with an error of about 5e-5 of the output's deviation.
FAST = _toom_cook([0, 1, -1, 2, -2], [4, 6, 6, 24, 24, 1])
# Four ninths of them. Its transforms only add and halve, so it rounds about as much as the direct form.
EXACT = _toom_cook([0, 1, -1], [1, 2, 2, 1])


def convolve(images: jax.Array, kernel: jax.Array, padding: Padding, tiling: Tiling) -> jax.Array:
    height, width = (side + sum(border) - 2 for side, border in zip(images.shape[1:3], padding, strict=True))
    spectrum, size = _sandwich(tiling.g, kernel).reshape(-1, *kernel.shape[2:]), len(tiling.a)

    def some(images: jax.Array) -> jax.Array:
        products = jnp.einsum("ptc,pco->pto", _tiles(pad(images, padding), tiling.bt, tiling.side), spectrum)
        products = products.reshape(size, size, len(images), -(-height // tiling.side), -(-width // tiling.side), -1)
        rows = jnp.stack(_mix(tiling.a.T, list(products)), 3)
        out = jnp.stack(_mix(tiling.a.T, list(rows)), 4)
        return out.reshape(len(images), -1, tiling.side * out.shape[3], out.shape[-1])[:, :height, :width]

    return by_chunks(some, _chunk(images, spectrum.shape, tiling), images)


def kernel_gradient(images: jax.Array, cotangent: jax.Array, padding: Padding) -> jax.Array:
    """The gradient of `sum(cotangent * convolve(images, kernel, padding, FAST))`."""
    shape = 36, images.shape[-1], cotangent.shape[-1]

    def some(images: jax.Array, cotangent: jax.Array) -> jax.Array:
        return jnp.einsum("ptc,pto->pco", _tiles(pad(images, padding), FAST.bt, 4), _tiles(cotangent, FAST.a, 4))

    products = sum_of_chunks(some, _chunk(images, shape, FAST), images, cotangent)
    return _sandwich(FAST.g.T, products.reshape(6, 6, *shape[1:]))


def pad(images: jax.Array, padding: Padding) -> jax.Array:
    return jax.lax.pad(images, np.zeros((), images.dtype), [(*edges, 0) for edges in ((0, 0), *padding, (0, 0))])


def _chunk(images: jax.Array, spectrum: tuple[int, ...], tiling: Tiling) -> int:
    transformed = images.shape[1] * images.shape[2] * spectrum[0] * max(spectrum[1:]) // tiling.side**2
    return chunk_size(transformed, math.prod(spectrum), len(images))


def _tiles(images: jax.Array, matrix: np.ndarray, stride: int) -> jax.Array:
    """`matrix @ tile @ matrix.T` for the tile at every `stride`-th pixel, as `[products, tiles, channels]`."""
    side = matrix.shape[1]
    images = pad(images, ((0, (side - images.shape[1]) % stride), (0, (side - images.shape[2]) % stride)))

    def mixed(array: jax.Array, axis: int) -> list[jax.Array]:
        span = array.shape[axis] - side + 1
        return _mix(matrix, [jax.lax.slice_in_dim(array, i, i + span, stride, axis) for i in range(side)])

    return jnp.stack(mixed(jnp.stack(mixed(images, 1)), 3), 1).reshape(len(matrix) ** 2, -1, images.shape[-1])


def _sandwich(matrix: np.ndarray, array: jax.Array) -> jax.Array:
    """`matrix @ array @ matrix.T` on the first two axes."""
    rows = jnp.stack(_mix(matrix, list(array)))
    return jnp.stack(_mix(matrix, [rows[:, i] for i in range(rows.shape[1])]), 1)


def _mix(matrix: np.ndarray, parts: Sequence[jax.Array]) -> list[jax.Array]:
    """`matrix @ parts`, spelled out: XLA fuses these few sums into one sweep, which beats its matrix product."""
    return [
        functools.reduce(operator.add, [p if m == 1 else float(m) * p for m, p in zip(row, parts, strict=True) if m])
        for row in matrix
    ]
