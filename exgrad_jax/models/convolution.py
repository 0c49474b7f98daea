"""The 3x3 convolution of the built-in networks: XLA's own on an accelerator, and faster forms of it on a CPU.

On a CPU, wide layers use Winograd's form, and input gradients are matrix products, which stay fast inside a
compiled loop. Under the highest matmul precision it is XLA's own everywhere.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.models import winograd


def convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """NHWC images and a 3x3 HWIO kernel, padded by 1 on every side, as PyTorch does."""
    exact = jax.config.jax_default_matmul_precision in ("highest", "float32")  # type: ignore[attr-defined]
    return _direct(images, kernel, stride) if exact else _tuned(images, kernel, stride)


def _direct(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, (stride, stride), ((1, 1), (1, 1)), dimension_numbers=layout)


def _winograd_wins(images: jax.Array, kernel: jax.Array, stride: int) -> bool:
    """It must repay the transforms of the tiles and the kernel. The batch size has no say, so it cannot change an
    image's result."""
    wide, large = min(kernel.shape[2:]) >= 32, min(images.shape[1:3]) >= 7
    return stride == 1 and wide and large and jnp.finfo(images.dtype).bits >= 32


def _on_cpu(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    if _winograd_wins(images, kernel, stride):
        return winograd.convolve(images, kernel)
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
@functools.partial(jax.jit, static_argnums=2)
def _forward(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return lax.platform_dependent(
        images, kernel, cpu=lambda x, k: _on_cpu(x, k, stride), default=lambda x, k: _direct(x, k, stride)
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

    if not _winograd_wins(images, kernel, stride):
        return transposed(images, cotangent)
    return lax.platform_dependent(images, cotangent, cpu=winograd.kernel_gradient, default=transposed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _tuned(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return _forward(images, kernel, stride)


def _backward(stride: int, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    images, kernel = saved
    return _input_gradient(cotangent, kernel, stride, images.shape), _kernel_gradient(images, cotangent, kernel, stride)


_tuned.defvjp(lambda images, kernel, stride: (_forward(images, kernel, stride), (images, kernel)), _backward)
