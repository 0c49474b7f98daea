"""A convolution of NHWC images with an HWIO kernel: XLA's own on an accelerator, and the forms of `cpu` on a CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from exgrad_jax.backend.convolutions import cpu
from exgrad_jax.backend.convolutions.cpu import Window, direct


def convolve(images: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Under the highest matmul precision it is exact to rounding, and has forward-mode derivatives too."""
    if jax.default_matmul_precision.value in ("highest", "float32"):
        return _forward(images, kernel, window, exact=True)
    return _tuned(images, kernel, window, images.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _tuned(images: jax.Array, kernel: jax.Array, window: Window, shape: tuple[int, ...]) -> jax.Array:
    return _forward(images, kernel, window)


def _saving(images: CustomVJPPrimal, kernel: CustomVJPPrimal, window: Window, _: tuple[int, ...]) -> tuple[Any, Any]:
    # An attack needs no gradient for the kernel, so the images need not be saved for it.
    return _forward(images.value, kernel.value, window), (images.value if kernel.perturbed else None, kernel.value)


def _backward(window: Window, shape: tuple[int, ...], saved: tuple[Any, Any], cotangent: Any) -> tuple[Any, Any]:
    images, kernel = saved
    if isinstance(cotangent, SymbolicZero):
        return None, None
    to_kernel = None if images is None else _kernel_gradient(images, cotangent, kernel, window)
    return _input_gradient(cotangent, kernel, window, shape), to_kernel


_tuned.defvjp(_saving, _backward, symbolic_zeros=True)


# These are jitted so that layers of one shape are traced once.
@functools.partial(jax.jit, static_argnames=("window", "exact"))
def _forward(images: jax.Array, kernel: jax.Array, window: Window, exact: bool = False) -> jax.Array:
    return lax.platform_dependent(
        images, kernel, cpu=lambda x, k: cpu.forward(x, k, window, exact), default=lambda x, k: direct(x, k, window)
    )


@functools.partial(jax.jit, static_argnames=("window", "shape"))
def _input_gradient(cotangent: jax.Array, kernel: jax.Array, window: Window, shape: tuple[int, ...]) -> jax.Array:
    def transposed(g: jax.Array, k: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda x: direct(x, k, window), jnp.zeros_like(g, shape=shape))(g)[0]

    return lax.platform_dependent(
        cotangent, kernel, cpu=lambda g, k: cpu.input_gradient(g, k, window, shape), default=transposed
    )


@functools.partial(jax.jit, static_argnames="window")
def _kernel_gradient(images: jax.Array, cotangent: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    forms = {"cpu": cpu.kernel_gradient, "default": cpu.direct_kernel_gradient}
    return lax.platform_dependent(
        images, cotangent, kernel, **{name: functools.partial(form, window=window) for name, form in forms.items()}
    )
