"""A convolution of NHWC images with an HWIO kernel: XLA's own on an accelerator, and the forms of `cpu` on a CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from exgrad_jax.backend import processor, sharding
from exgrad_jax.backend.convolutions import cpu
from exgrad_jax.backend.convolutions.window import Window, direct


def convolve(images: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """Under the highest matmul precision it is exact to rounding, and has forward-mode derivatives too."""
    if not processor.is_cpu():
        return direct(images, kernel, window)
    kernel, window = _without_idle_taps(images.shape, kernel, window)
    if jnp.finfo(images.dtype).bits < 32:
        # A CPU adds in float32 anyway, and XLA drops most of these casts against those of the layers around.
        window = window._replace(in_bfloat16=images.dtype == jnp.bfloat16)
        return convolve(images.astype(jnp.float32), kernel.astype(jnp.float32), window).astype(images.dtype)
    if jax.default_matmul_precision.value in ("highest", "float32"):
        return cpu.forward(images, kernel, window, exact=True)
    return _tuned(images, kernel, window, images.shape, sharding.mesh.value)


def _without_idle_taps(shape: tuple[int, ...], kernel: jax.Array, window: Window) -> tuple[jax.Array, Window]:
    """On a tiny image, as deep in a network that was made for larger ones, some of a kernel sees only padding."""
    padding = []
    for axis, (side, stride, (before, after)) in enumerate(zip(shape[1:3], *window[:2], strict=True)):
        taps = kernel.shape[axis]
        last_start = (side + before + after - taps) // stride * stride
        first, end = max(before - last_start, 0), min(side + before, taps)
        if first < end:
            kernel = jax.lax.slice_in_dim(kernel, first, end, axis=axis)
            # Each tap that is cut off takes a line of padding with it.
            before -= first
            after -= taps - end
        padding.append((before, after))
    return kernel, window._replace(padding=(padding[0], padding[1]))


# The gradient may be traced later and elsewhere, so it is handed the mesh.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _tuned(images: jax.Array, kernel: jax.Array, window: Window, shape: tuple[int, ...], mesh: Any) -> jax.Array:
    with sharding.mesh(mesh):
        return cpu.forward(images, kernel, window)


def _saving(images: CustomVJPPrimal, kernel: CustomVJPPrimal, *fixed: Any) -> tuple[Any, Any]:
    # An attack needs no gradient for the kernel, so the images need not be saved for it.
    return _tuned.fun(images.value, kernel.value, *fixed), (images.value if kernel.perturbed else None, kernel.value)


def _backward(window: Window, shape: tuple[int, ...], mesh: Any, saved: tuple[Any, Any], cotangent: Any) -> Any:
    images, kernel = saved
    if isinstance(cotangent, SymbolicZero):
        return None, None
    with sharding.mesh(mesh):
        to_kernel = None if images is None else cpu.kernel_gradient(images, cotangent, kernel, window)
        return cpu.input_gradient(cotangent, kernel, window, shape), to_kernel


_tuned.defvjp(_saving, _backward, symbolic_zeros=True)
