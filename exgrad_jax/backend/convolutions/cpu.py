"""The fastest form of a convolution and its gradients on a CPU, by its shape.

XLA's own gradients multiply by the zeros that a stride leaves, and are 5 to 100 times slower again inside a compiled
loop. Here wide 3x3 layers use Winograd's form, and strided or thin ones a matrix product. The choice ignores the batch
size, so that cannot change an image's result. A tap is one position in the kernel.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.backend import compiler
from exgrad_jax.backend.convolutions import winograd
from exgrad_jax.backend.convolutions.chunks import by_chunks, chunk_size, sum_of_chunks
from exgrad_jax.backend.convolutions.winograd import Padding, pad

_THIN = 4  # channels, as in a network's first layer


class Window(NamedTuple):
    strides: tuple[int, int]
    padding: Padding
    precision: Any = None


def direct(images: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """XLA's own convolution."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, *window[:2], dimension_numbers=layout, precision=window.precision)


def direct_kernel_gradient(images: jax.Array, cotangent: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    return jax.linear_transpose(lambda k: direct(images, k, window), kernel)(cotangent)[0]


def forward(images: jax.Array, kernel: jax.Array, window: Window, exact: bool = False) -> jax.Array:
    if _winograd_wins(images, kernel, window):
        return winograd.convolve(images, kernel, window.padding, winograd.EXACT if exact else winograd.FAST)
    # Eigen's own convolution is slow on thin layers. YNNPACK's is good on all, if it may use every core.
    thin = kernel.shape[2] <= _THIN
    if _patches_win(kernel, window) and (thin if compiler.for_eigen.value else compiler.YNN_USES_ONE_CORE and not thin):

        def some(images: jax.Array) -> jax.Array:
            patches = _patches(images, kernel, window)
            return (lax.collapse(patches, 0, 3) @ lax.collapse(kernel, 0, 3)).reshape(*patches.shape[:3], -1)

        return by_chunks(some, _chunk(images.shape, kernel, window), images)
    return direct(images, kernel, window)


def input_gradient(cotangent: jax.Array, kernel: jax.Array, window: Window, shape: tuple[int, ...]) -> jax.Array:
    height, width, _, features = kernel.shape
    if not _patches_win(kernel, window):
        (top, bottom), (left, right) = window.padding
        rest = (height - 1 - top, height - 1 - bottom), (width - 1 - left, width - 1 - right)
        return forward(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), window._replace(padding=rest))

    def some(cotangent: jax.Array) -> jax.Array:
        # One product gives each output's contribution to the gradient of every pixel in its window.
        shares = cotangent.reshape(-1, features) @ kernel.reshape(-1, features).T
        shares = shares.reshape(*cotangent.shape[:3], height, width, -1)
        rows = [_fold([shares[:, :, :, i, j] for j in range(width)], window, shape, axis=2) for i in range(height)]
        return _fold(rows, window, shape, axis=1)

    return by_chunks(some, _chunk(shape, kernel, window), cotangent)


def kernel_gradient(images: jax.Array, cotangent: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    if _winograd_wins(images, kernel, window):
        return winograd.kernel_gradient(images, cotangent, window.padding)
    if _patches_win(kernel, window):

        def some(images: jax.Array, cotangent: jax.Array) -> jax.Array:
            return lax.collapse(_patches(images, kernel, window), 0, 3).T @ lax.collapse(cotangent, 0, 3)

        return sum_of_chunks(some, _chunk(images.shape, kernel, window), images, cotangent).reshape(kernel.shape)
    return direct_kernel_gradient(images, cotangent, kernel, window)


def _winograd_wins(images: jax.Array, kernel: jax.Array, window: Window) -> bool:
    """Whether the products that it saves outweigh the transforms of the tiles and of the kernel."""
    fits = kernel.shape[:2] == (3, 3) and window.strides == (1, 1) and jnp.finfo(images.dtype).bits >= 32
    thinner, wider = sorted(kernel.shape[2:])
    return fits and thinner >= 16 and wider >= 32 and min(images.shape[1:3]) >= (4 if thinner >= 128 else 7)


def _patches_win(kernel: jax.Array, window: Window) -> bool:
    """Whether to use one matrix product on patches, which copy the images once for each tap of the kernel."""
    return window.strides != (1, 1) or kernel.shape[2] <= _THIN or kernel.shape[:2] == (1, 1)


def _chunk(shape: tuple[int, ...], kernel: jax.Array, window: Window) -> int:
    taps = kernel.shape[0] * kernel.shape[1]
    copied = taps * math.prod(shape[1:]) // math.prod(window.strides)
    return shape[0] if taps == 1 else chunk_size(copied, kernel.size, shape[0])


def _patches(images: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """The pixels that each output sees, as `[batch, height, width, taps * channels]`."""
    patches = pad(images, window.padding)
    for axis in (2, 1):
        taps, stride = kernel.shape[axis - 1], window.strides[axis - 1]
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
