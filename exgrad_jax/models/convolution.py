"""The 3x3 convolution of the built-in networks: XLA's own on an accelerator, and faster forms of it on a CPU.

On a CPU, wide layers use Winograd's form, and strided ones a matrix product, which XLA spreads over more cores. Input
gradients are matrix products too, which stay fast inside a compiled loop. Under the highest matmul precision, Winograd's
form and the custom gradients give way.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from exgrad_jax.models import winograd


def convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """NHWC images and a 3x3 HWIO kernel, padded by 1 on every side, as PyTorch does."""
    exact = jax.default_matmul_precision.value in ("highest", "float32")
    return _forward(images, kernel, stride, exact) if exact else _tuned(images, kernel, stride, images.shape)


def _direct(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, (stride, stride), ((1, 1), (1, 1)), dimension_numbers=layout)


def _winograd_wins(images: jax.Array, kernel: jax.Array, stride: int) -> bool:
    """It must repay the transforms of the tiles and the kernel. The batch size has no say, so it cannot change an
    image's result."""
    wide, large = min(kernel.shape[2:]) >= 32, min(images.shape[1:3]) >= 7
    return stride == 1 and wide and large and jnp.finfo(images.dtype).bits >= 32


def _patches_win(images: jax.Array, stride: int) -> bool:
    return stride > 1 or images.shape[-1] <= 4


def _patches(images: jax.Array, stride: int) -> jax.Array:
    """The nine pixels that each output sees, as `[batch, height, width, 9 * channels]`."""
    patches = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for axis in (2, 1):
        patches = jnp.stack([lax.slice_in_dim(patches, i, i + images.shape[axis], stride, axis) for i in range(3)], 3)
    return lax.collapse(patches, 3)


def _on_cpu(images: jax.Array, kernel: jax.Array, stride: int, exact: bool) -> jax.Array:
    if _winograd_wins(images, kernel, stride) and not exact:
        return winograd.convolve(images, kernel)
    if _patches_win(images, stride):
        patches = _patches(images, stride)
        return (lax.collapse(patches, 0, 3) @ lax.collapse(kernel, 0, 3)).reshape(*patches.shape[:3], -1)
    return _direct(images, kernel, stride)


def _input_gradient_on_cpu(cotangent: jax.Array, kernel: jax.Array, stride: int, shape: tuple[int, ...]) -> jax.Array:
    if _winograd_wins(cotangent, kernel, stride):
        return winograd.convolve(cotangent, kernel[::-1, ::-1].swapaxes(2, 3))
    # One product gives what each output owes to the nine pixels that it saw.
    width = kernel.shape[-1]
    shares = (cotangent.reshape(-1, width) @ kernel.reshape(-1, width).T).reshape(*cotangent.shape[:3], 3, 3, -1)
    rows = [_fold([shares[:, :, :, i, j] for j in range(3)], stride, axis=2) for i in range(3)]
    return _fold(rows, stride, axis=1)[:, : shape[1], : shape[2]]


def _fold(taps: list[jax.Array], stride: int, axis: int) -> jax.Array:
    """Sums, along one axis, the shares of the kernel's three taps into the pixels that they belong to."""

    def shift(tap: jax.Array, by: int) -> jax.Array:
        return lax.pad(tap, jnp.zeros((), tap.dtype), [(by, -by, 0) if i == axis else (0, 0, 0) for i in range(4)])

    before, middle, after = taps
    if stride == 1:
        return shift(before, -1) + middle + shift(after, 1)
    even_and_odd = jnp.stack([middle, after + shift(before, -1)], axis + 1)
    return lax.collapse(even_and_odd, axis, axis + 2)


# Jitted so that layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _forward(images: jax.Array, kernel: jax.Array, stride: int, exact: bool = False) -> jax.Array:
    return lax.platform_dependent(
        images, kernel, cpu=lambda x, k: _on_cpu(x, k, stride, exact), default=lambda x, k: _direct(x, k, stride)
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _input_gradient(cotangent: jax.Array, kernel: jax.Array, stride: int, shape: tuple[int, ...]) -> jax.Array:
    def transposed(g: jax.Array, k: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda x: _direct(x, k, stride), jnp.zeros_like(g, shape=shape))(g)[0]

    return lax.platform_dependent(
        cotangent, kernel, cpu=lambda g, k: _input_gradient_on_cpu(g, k, stride, shape), default=transposed
    )


@functools.partial(jax.jit, static_argnums=3)
def _kernel_gradient(images: jax.Array, cotangent: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    def transposed(x: jax.Array, g: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda k: _direct(x, k, stride), kernel)(g)[0]

    def on_cpu(x: jax.Array, g: jax.Array) -> jax.Array:
        if _winograd_wins(x, kernel, stride):
            return winograd.kernel_gradient(x, g)
        if _patches_win(x, stride):
            return (lax.collapse(_patches(x, stride), 0, 3).T @ lax.collapse(g, 0, 3)).reshape(kernel.shape)
        return transposed(x, g)

    return lax.platform_dependent(images, cotangent, cpu=on_cpu, default=transposed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _tuned(images: jax.Array, kernel: jax.Array, stride: int, shape: tuple[int, ...]) -> jax.Array:
    return _forward(images, kernel, stride)


def _saving(images: CustomVJPPrimal, kernel: CustomVJPPrimal, stride: int, shape: tuple[int, ...]) -> tuple[Any, Any]:
    # An attack leaves the kernel alone, and so keeps no activations.
    return _forward(images.value, kernel.value, stride), (images.value if kernel.perturbed else None, kernel.value)


def _backward(stride: int, shape: tuple[int, ...], saved: tuple[Any, Any], cotangent: Any) -> tuple[Any, Any]:
    images, kernel = saved
    if isinstance(cotangent, SymbolicZero):
        return None, None
    to_kernel = None if images is None else _kernel_gradient(images, cotangent, kernel, stride)
    return _input_gradient(cotangent, kernel, stride, shape), to_kernel


_tuned.defvjp(_saving, _backward, symbolic_zeros=True)
