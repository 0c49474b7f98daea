"""Winograd's F(m x m, 3x3) convolution (Lavin and Gray, 2016): Y = A^T [(G k G^T) * (B^T X B)] A, tile by tile.

Images are NHWC and kernels HWIO; the stride is 1. G k G^T is called the kernel's spectrum.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.backend.chunks import by_chunks, sum_of_chunks
from exgrad_jax.backend.convolutions.window import Window, operand, pad, product

_TILES = 64  # in a chunk. With 64 channels, their transforms fit a core's own cache.
_TILES_SUMMED = 256  # in a chunk of the kernel's gradient, which reads and writes the whole sum


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    a: np.ndarray
    g: np.ndarray
    bt: np.ndarray

    @property
    def side(self) -> int:
        """The side of a tile of the output."""
        return self.a.shape[1]


def _toom_cook(points: list[float]) -> Tiling:
    """Evaluates both factors at the points and at infinity, and interpolates."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # Each row of B^T is scaled to end in 1, so that float32 holds all its entries exactly.
    size = len(points) + 1
    bt = np.linalg.inv(powers(size)).T.round(12)
    scale = np.array([row[np.flatnonzero(row)[-1]] for row in bt])[:, None]
    return Tiling(powers(size - 2), powers(3) * scale, (bt / scale).round(9))


# A quarter of the direct form's multiplications. These points round half as much as the usual 0, ±1 and ±2.
FAST = _toom_cook([0, 0.625, -0.625, 1.5, -1.5])
# Four ninths of them. Its transforms only add and halve, so it rounds about as much as the direct form.
EXACT = _toom_cook([0, 1, -1])


def convolve(images: jax.Array, kernel: jax.Array, window: Window, tiling: Tiling) -> jax.Array:
    # The spectrum is made apart from the rest, so that an attack can take it out of its loop.
    return _convolve(images, operand(_sandwich(tiling.g, kernel), window), window, tiling)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _convolve(images: jax.Array, spectrum: jax.Array, window: Window, tiling: Tiling) -> jax.Array:
    height, width = (side + sum(border) - 2 for side, border in zip(images.shape[1:3], window.padding, strict=True))
    size, grid = len(tiling.a), (-(-height // tiling.side), -(-width // tiling.side))

    def some(images: jax.Array) -> jax.Array:
        products = product(
            "ptc,pco->pto", operand(_tiles(pad(images, window.padding), tiling.bt, tiling.side), window), spectrum
        )
        rows = jnp.stack(_mix(tiling.a.T, list(products.reshape(size, size, len(images), *grid, -1))), 3)
        out = jnp.stack(_mix(tiling.a.T, list(rows)), 4)
        return out.reshape(len(images), -1, tiling.side * out.shape[3], out.shape[-1])[:, :height, :width]

    # Each chunk reads the whole spectrum, so a wide layer needs more tiles to be worth that.
    return by_chunks(some, max(_TILES, min(spectrum.shape[1:]) / 2) / math.prod(grid), images)


@functools.partial(jax.jit, static_argnums=2)
def kernel_gradient(images: jax.Array, cotangent: jax.Array, window: Window) -> jax.Array:
    """The gradient of `sum(cotangent * convolve(images, kernel, window, FAST))`."""

    def some(images: jax.Array, cotangent: jax.Array) -> jax.Array:
        return jnp.einsum("ptc,pto->pco", _tiles(pad(images, window.padding), FAST.bt, 4), _tiles(cotangent, FAST.a, 4))

    def from_spectrum(products: jax.Array) -> jax.Array:
        return _sandwich(FAST.g.T, products).reshape(3, 3, *products.shape[1:])

    ideal = _TILES_SUMMED * 16 / math.prod(cotangent.shape[1:3])
    return sum_of_chunks(some, ideal, images, cotangent, then=from_spectrum)


def _tiles(images: jax.Array, matrix: np.ndarray, stride: int) -> jax.Array:
    """`matrix @ tile @ matrix.T` for the tile at every `stride`-th pixel, as `[products, tiles, channels]`."""
    side = matrix.shape[1]
    images = pad(images, ((0, (side - images.shape[1]) % stride), (0, (side - images.shape[2]) % stride)))

    def mixed(array: jax.Array, axis: int) -> list[jax.Array]:
        span = array.shape[axis] - side + 1
        return _mix(matrix, [jax.lax.slice_in_dim(array, i, i + span, stride, axis) for i in range(side)])

    return jnp.stack(mixed(jnp.stack(mixed(images, 1)), 3), 1).reshape(len(matrix) ** 2, -1, images.shape[-1])


def _sandwich(matrix: np.ndarray, array: jax.Array) -> jax.Array:
    """`matrix @ array @ matrix.T` for each pair of channels, which are the last two axes. The rest become one axis."""
    both = np.kron(matrix, matrix).astype(array.dtype)
    return jnp.matmul(both, array.reshape(both.shape[1], -1), precision="highest").reshape(-1, *array.shape[-2:])


def _mix(matrix: np.ndarray, parts: Sequence[jax.Array]) -> list[jax.Array]:
    """`matrix @ parts`, spelled out: XLA fuses these few sums into one sweep, which beats its matrix product."""
    return [
        functools.reduce(operator.add, [p if m == 1 else float(m) * p for m, p in zip(row, parts, strict=True) if m])
        for row in matrix
    ]
