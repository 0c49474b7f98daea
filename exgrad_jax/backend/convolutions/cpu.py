"""Chooses the fastest form of a convolution and of its gradients on a CPU, by its shape.

XLA's own gradients multiply by the zeros that a stride leaves, and are 5 to 100 times slower again inside a compiled
loop. The choice ignores the batch size, so that cannot change an image's result.
"""

from typing import Any

import jax
import jax.numpy as jnp

from exgrad_jax.backend import processor
from exgrad_jax.backend.convolutions import depthwise, fourier, patches, winograd
from exgrad_jax.backend.convolutions.window import Window, direct

_THIN = 4  # channels, as in a network's first layer
_WIDE = 2**17  # entries of a kernel, as in 3 x 3 x 128 x 128


def forward(images: jax.Array, kernel: jax.Array, window: Window, exact: bool = False) -> jax.Array:
    window = _without_slow_rounding(window, kernel)
    if _is_depthwise(images.shape, kernel):
        return depthwise.convolve(images, kernel, window)
    if _winograd_wins(images, kernel, window):
        return winograd.convolve(images, kernel, window, winograd.EXACT if exact else winograd.FAST)
    if _fourier_wins(kernel, window):
        return fourier.convolve(images, kernel, window)
    # XLA's own convolution is good, but for thin layers and wide strided ones, and it never multiplies in bfloat16.
    in_bfloat16 = window.in_bfloat16 and processor.cpu_has_bfloat16() and kernel.shape[2] >= 64
    is_slow = kernel.shape[2] <= _THIN or (kernel.size >= _WIDE and min(window.strides) > 1)
    if is_slow or kernel.shape[:2] == (1, 1) or in_bfloat16 or _is_tiny(images.shape, kernel):
        return patches.convolve(images, kernel, window)
    return direct(images, kernel, window)


def input_gradient(cotangent: jax.Array, kernel: jax.Array, window: Window, shape: tuple[int, ...]) -> jax.Array:
    window = _without_slow_rounding(window, kernel)
    is_depthwise, is_strided = _is_depthwise(shape, kernel), window.strides != (1, 1)
    if is_depthwise and is_strided:
        return depthwise.input_gradient(cotangent, kernel, window, shape)
    if is_strided or (kernel.shape[2] <= _THIN and not is_depthwise):
        return patches.input_gradient(cotangent, kernel, window, shape)
    # With a stride of 1, it is a convolution with the flipped kernel.
    (height, width), ((top, bottom), (left, right)) = kernel.shape[:2], window.padding
    rest = (height - 1 - top, height - 1 - bottom), (width - 1 - left, width - 1 - right)
    flipped = jnp.flip(kernel, (0, 1))
    return forward(cotangent, flipped if is_depthwise else flipped.swapaxes(2, 3), window._replace(padding=rest))


def kernel_gradient(images: jax.Array, cotangent: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    if _is_depthwise(images.shape, kernel):
        return depthwise.kernel_gradient(images, cotangent, kernel.shape, window)
    if _winograd_wins(images, kernel, window):
        return winograd.kernel_gradient(images, cotangent, window)
    if _fourier_wins(kernel, window):
        return fourier.kernel_gradient(images, cotangent, kernel.shape, window)
    return patches.kernel_gradient(images, cotangent, kernel.shape, window)


def xla_crawls(shape: tuple[int, ...], kernel: Any) -> bool:
    """Whether XLA's own form is some ten times slower than ours, which is then a plain sum that rounds no worse."""
    return _is_depthwise(shape, kernel) or _is_tiny(shape, kernel)


def _is_tiny(shape: tuple[int, ...], kernel: jax.Array) -> bool:
    """XLA swaps an image with a kernel that is larger, and then has no fast code for it."""
    return shape[1] * shape[2] <= kernel.shape[0] * kernel.shape[1]


def _without_slow_rounding(window: Window, kernel: jax.Array) -> Window:
    """In a thin layer, casting the operands to bfloat16 costs more than the faster product saves."""
    return window._replace(in_bfloat16=False) if min(kernel.shape[2:]) < 32 else window


def _is_depthwise(shape: tuple[int, ...], kernel: jax.Array) -> bool:
    return kernel.shape[2] < shape[3]


def _winograd_wins(images: jax.Array, kernel: jax.Array, window: Window) -> bool:
    """Whether the products that it saves outweigh the transforms of the tiles and of the kernel."""
    fits = kernel.shape[:2] == (3, 3) and window.strides == (1, 1)
    thinner, wider = sorted(kernel.shape[2:])
    return fits and thinner >= 16 and wider >= 32 and min(images.shape[1:3]) >= (4 if thinner >= 128 else 7)


def _fourier_wins(kernel: jax.Array, window: Window) -> bool:
    return window.strides == (1, 1) and min(kernel.shape[:2]) >= 5 and min(kernel.shape[2:]) >= 32
