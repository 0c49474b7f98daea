"""Finite differences of a program whose products round coarsely, as in TF32.

Two separate runs would each be rounded by more than their difference. So the program runs once, as the *anchor*, and
each of its products y = x * w is kept. A nearby run then computes only what changes:

    x' * w' = y + (x' - x) * w' + x * (w' - w)

The rounding of y is the same in every run, and that of the other two terms is in proportion to the move.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from exgrad_jax.backend.interpreter import rewritten
from exgrad_jax.backend.loops import hoisted
from exgrad_jax.backend.programs import coarse_product, is_coarse_product

Product = Callable[[jax.Array, jax.Array], jax.Array]


def anchored[T](function: Callable[..., T], *arguments: jax.Array) -> tuple[T, Callable[..., T]]:
    """`function(*arguments)`, and the function for arguments near those. `can_anchor` must hold for its program."""
    # What the arguments do not affect, such as frozen layers, is then the very same array in every run.
    function = hoisted(function, *arguments)
    kept: list[tuple[jax.Array, ...]] = []

    def keep(product: Product, left: jax.Array, right: jax.Array) -> jax.Array:
        kept.append((left, right, result := product(left, right)))
        return result

    def nearby(*moved: jax.Array) -> T:
        anchors = iter(kept)

        def change(product: Product, new_left: jax.Array, new_right: jax.Array) -> jax.Array:
            left, right, result = next(anchors)
            if new_right is not right:
                result += product(left, new_right - right)
            if new_left is not left:
                result += product(new_left - left, new_right)
            return result

        return _with_products(change, function)(*moved)

    return _with_products(keep, function)(*arguments), nearby


def can_anchor(jaxpr: core.Jaxpr) -> bool:
    """Whether all its coarse products can be kept. Those inside a loop, a branch, remat or a custom rule cannot."""
    return all(
        can_anchor(inner) if equation.primitive is core.primitives.jit_p else not coarse_product(inner)
        for equation in jaxpr.eqns
        for inner in core.jaxprs_in_params(equation.params)
    )


def _with_products[T](replacement: Callable[..., jax.Array], function: Callable[..., T]) -> Callable[..., T]:
    def rule(primitive: core.Primitive, types: list[Any], params: dict[str, Any]) -> Any:
        if not is_coarse_product(primitive, params):
            return None
        is_grouped = params.get("feature_group_count", 1) > 1
        if is_grouped or any(array.dtype != jnp.float32 for array in types):
            # Tensor cores do little for these, so one exact product is the cheaper way.
            return functools.partial(primitive.bind, **params | {"precision": (jax.lax.Precision.HIGHEST,) * 2})
        return functools.partial(replacement, functools.partial(primitive.bind, **params))

    return rewritten(function, rule)
