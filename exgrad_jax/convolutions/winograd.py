"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016): Y = A^T [(G k G^T) * (B^T X B)] A on 6x6 tiles.

It needs 36 multiplications where the direct form needs 144. Its error is about 5e-5 of the output's deviation.
Images are NHWC and kernels HWIO; the stride is 1.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

Padding = tuple[tuple[int, int], tuple[int, int]]  # (top, bottom), (left, right); a negative one crops

_POINTS = np.array([0, 1, -1, 2, -2])  # where the polynomials are evaluated, besides infinity


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


# Toom-Cook: evaluate both factors at the six points, and interpolate. The scale makes B's entries small integers.
_SCALE = np.array([4, 6, 6, 24, 24, 1])[:, None]
_A = _powers(4)
_G = _powers(3) / _SCALE
_BT = np.round(np.linalg.inv(_powers(6)).T * _SCALE)
_GG = np.kron(_G, _G)


def convolve(images: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    height, width = (side + sum(border) - 2 for side, border in zip(images.shape[1:3], padding, strict=True))
    spectrum = (_GG.astype(kernel.dtype) @ kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])
    products = jnp.einsum("ptc,pco->pto", _tiles(pad(images, padding), _BT), spectrum)
    products = products.reshape(6, 6, len(images), -(-height // 4), -(-width // 4), -1)
    rows = jnp.stack(_mix(_A.T, list(products)), 3)
    out = jnp.stack(_mix(_A.T, list(rows)), 4)
    return out.reshape(len(images), -1, 4 * out.shape[3], out.shape[-1])[:, :height, :width]


def kernel_gradient(images: jax.Array, cotangent: jax.Array, padding: Padding) -> jax.Array:
    """The gradient of `sum(cotangent * convolve(images, kernel, padding))`."""
    products = jnp.einsum("ptc,pto->pco", _tiles(pad(images, padding), _BT), _tiles(cotangent, _A))
    return (_GG.T.astype(images.dtype) @ products.reshape(36, -1)).reshape(3, 3, *products.shape[1:])


def pad(images: jax.Array, padding: Padding) -> jax.Array:
    return jax.lax.pad(images, np.zeros((), images.dtype), [(*edges, 0) for edges in ((0, 0), *padding, (0, 0))])


def _tiles(images: jax.Array, matrix: np.ndarray) -> jax.Array:
    """`matrix @ tile @ matrix.T` for the tile at every fourth pixel, as `[36, tiles, channels]`."""
    side = matrix.shape[1]
    images = pad(images, ((0, (side - images.shape[1]) % 4), (0, (side - images.shape[2]) % 4)))

    def mixed(array: jax.Array, axis: int) -> list[jax.Array]:
        span = array.shape[axis] - side + 1
        return _mix(matrix, [jax.lax.slice_in_dim(array, i, i + span, 4, axis) for i in range(side)])

    return jnp.stack(mixed(jnp.stack(mixed(images, 1)), 3), 1).reshape(36, -1, images.shape[-1])


def _mix(matrix: np.ndarray, parts: Sequence[jax.Array]) -> list[jax.Array]:
    """`matrix @ parts`, spelled out: XLA fuses these few sums into one sweep, which beats its matrix product."""
    return [
        functools.reduce(operator.add, [p if m == 1 else float(m) * p for m, p in zip(row, parts, strict=True) if m])
        for row in matrix
    ]
