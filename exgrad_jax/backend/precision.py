"""Mixed precision for any function: its convolutions and matrix products in 16 bits, and the rest as written."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from exgrad_jax.backend.interpreter import rewritten
from exgrad_jax.backend.programs import PRODUCTS


def with_products_in[T](dtype: Any, function: Callable[..., T]) -> Callable[..., T]:
    """`function` with its convolutions and matrix products, and so their gradients, computed in `dtype`.

    Each product's operands are rounded to `dtype`, and its result is cast back. `None` changes nothing.
    """
    if dtype is None:
        return function
    return rewritten(function, functools.partial(_in_dtype, jnp.dtype(dtype)), everywhere=True)


def _in_dtype(dtype: Any, primitive: core.Primitive, types: list[Any], params: dict[str, Any]) -> Any:
    if primitive is core.primitives.jit_p and params["name"] == "_resize":
        # Resizing is made of matrix products, and may come before the model has normalised its pixels.
        return functools.partial(primitive.bind, **params)
    if primitive.name not in PRODUCTS or not all(jnp.issubdtype(array.dtype, jnp.floating) for array in types):
        return None

    def product(*operands: Any) -> Any:
        result, _ = primitive.abstract_eval(*types, **params)
        rounded = (jnp.asarray(operand).astype(dtype) for operand in operands)
        options = params | {"precision": None, "preferred_element_type": dtype}
        return primitive.bind(*rounded, **options).astype(result.dtype)

    return product
