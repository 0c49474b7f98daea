"""Finite differences of a program whose products round coarsely, as in TF32.

Two separate runs would each be rounded by more than their difference. So the runs go through the program side by
side. The first, the *anchor*, computes each product y = x * w as it is, and the others compute only what changes:

    x' * w' = y + x * (w' - w) + (x' - x) * w'

The rounding of y is the same in every run, and that of the other two terms is in proportion to the move.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from exgrad_jax.backend.interpreter import REACHED, rewritten
from exgrad_jax.backend.loops import hoisted
from exgrad_jax.backend.programs import PRODUCTS, coarse_product, equations, is_coarse_product

Product = Callable[[jax.Array, jax.Array], jax.Array]

_HIGHEST = (jax.lax.Precision.HIGHEST,) * 2


def anchored(function: Callable[..., jax.Array], *stacks: jax.Array) -> jax.Array:
    """`jax.vmap(function)(*stacks)`, for rows that are near the first. `can_anchor` must hold for its program."""
    # Layers that are the same in every row, such as frozen ones, are computed first and as written. Otherwise a user's
    # outer vmap, as over seeds, would take their products as differences between its own rows.
    function = hoisted(function, *(stack[0] for stack in stacks))
    return jax.vmap(rewritten(function, _as_differences, everywhere=True))(*stacks)


def can_anchor(program: core.ClosedJaxpr) -> bool:
    """Whether all its coarse products can be replaced, and `vmap` can take it, which rules out most callbacks."""
    for equation in equations(program.jaxpr):
        if equation.primitive not in REACHED and any(map(coarse_product, core.jaxprs_in_params(equation.params))):
            return False
    try:
        jax.eval_shape(jax.vmap(core.jaxpr_as_fun(program)), *map(_stacked, program.in_avals))
    except (NotImplementedError, ValueError):
        return False
    return True


def _stacked(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2, *array.shape), array.dtype)


def _as_differences(primitive: core.Primitive, types: list[Any], params: dict[str, Any]) -> Any:
    if primitive.name not in PRODUCTS:
        return None
    # Tensor cores do little for a grouped convolution, so there one exact product is cheaper than two coarse ones.
    is_plain = params.get("feature_group_count", 1) == 1 and all(array.dtype == jnp.float32 for array in types)
    is_exact = not (is_plain and is_coarse_product(primitive, params))
    product = functools.partial(primitive.bind, **params | ({"precision": _HIGHEST} if is_exact else {}))
    batched = jax.custom_batching.custom_vmap(lambda left, right: product(left, right))
    batched.def_vmap(functools.partial(_by_rows, product, is_exact))
    return batched


def _by_rows(product: Product, is_exact: bool, count: int, moves: Sequence[bool], *operands: jax.Array) -> Any:
    """One product for each row. Plain vmap would make a convolution a grouped one, which is several times slower."""
    sides = (jnp.unstack(side) if is_stack else [side] * count for side, is_stack in zip(operands, moves, strict=True))
    (left, right), *others = zip(*sides, strict=True)
    anchor = product(left, right)

    def moved(new_left: jax.Array, new_right: jax.Array) -> jax.Array:
        if is_exact:
            return product(new_left, new_right)
        result = anchor + product(left, new_right - right) if moves[1] else anchor
        return result + product(new_left - left, new_right) if moves[0] else result

    return jnp.stack([anchor, *(moved(*row) for row in others)]), True
