"""Matrix products in bfloat16 that reach a CPU's instructions for them, which XLA uses only for a float32 result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from exgrad_jax.backend import processor
from exgrad_jax.backend.interpreter import rewritten


def faster_product(primitive: core.Primitive, types: list[Any], params: dict[str, Any]) -> Callable[..., Any] | None:
    """A rule for `rewritten`: the same product, with the products of its gradient made as fast."""
    if not (wide := _with_float32_result(primitive, types, params)):
        return None

    def backward(operands: tuple[jax.Array, ...], cotangent: jax.Array) -> Any:
        _, pull_back = jax.vjp(lambda *operands: primitive.bind(*operands, **params), *operands)
        return rewritten(pull_back, _with_float32_result)(cotangent)

    product = jax.custom_vjp(wide)
    product.defvjp(lambda *operands: (wide(*operands), operands), backward)
    return product


def _with_float32_result(primitive: core.Primitive, types: list[Any], params: dict[str, Any]) -> Any:
    if primitive.name != "dot_general" or not processor.cpu_has_bfloat16():
        return None
    if any(array.dtype != jnp.bfloat16 for array in (*types, primitive.abstract_eval(*types, **params)[0])):
        return None
    options = params | {"preferred_element_type": jnp.dtype(jnp.float32)}
    return lambda left, right: primitive.bind(left, right, **options).astype(jnp.bfloat16)
