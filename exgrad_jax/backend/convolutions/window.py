"""What every form of a convolution shares: its geometry, XLA's own form, and matrix products that suit the CPU."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from exgrad_jax.backend import processor

Padding = tuple[tuple[int, int], tuple[int, int]]  # (top, bottom), (left, right); a negative one crops


class Window(NamedTuple):
    strides: tuple[int, int]
    padding: Padding
    precision: Any = None
    in_bfloat16: bool = False  # whether the operands of its products are rounded to that


def direct(images: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """XLA's own convolution. A kernel with fewer input channels than the images is that of a grouped one."""
    layout, groups = ("NHWC", "HWIO", "NHWC"), images.shape[3] // kernel.shape[2]
    return lax.conv_general_dilated(images, kernel, *window[:2], None, None, layout, groups, precision=window.precision)


def pad(images: jax.Array, padding: Padding) -> jax.Array:
    return lax.pad(images, np.zeros((), images.dtype), [(*edges, 0) for edges in ((0, 0), *padding, (0, 0))])


def operand(array: jax.Array, window: Window) -> jax.Array:
    """`array` as it goes into a product. It stays in bfloat16 only if the processor multiplies that."""
    if not window.in_bfloat16:
        return array
    rounded = array.astype(jnp.bfloat16)
    return rounded if processor.cpu_has_bfloat16() else rounded.astype(array.dtype)


def product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """In float32 at least. XLA uses the CPU's bfloat16 instructions only for a product with a float32 result."""
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.promote_types(left.dtype, jnp.float32))
