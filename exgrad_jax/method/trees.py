"""Linear algebra on parameter trees, never coarser than float32."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

Tree = Any


def widen(array: jax.Array) -> jax.Array:
    return jnp.asarray(array, jnp.promote_types(jnp.result_type(array), jnp.float32))


def inner(a: Tree, b: Tree) -> jax.Array:
    # A sum of products, since an accelerator would round a dot product.
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return jnp.sum(jnp.stack([jnp.sum(widen(x) * widen(y)) for x, y in pairs]))


def norm(tree: Tree) -> jax.Array:
    return jnp.sqrt(inner(tree, tree))


def combine(weights: Sequence[Any] | jax.Array, trees: Sequence[Tree | None]) -> Tree:
    """The weighted sum of those trees that are not `None`, in the dtypes of the first."""
    used = {i: weights[i] for i, tree in enumerate(trees) if tree is not None}

    def add(*leaves: jax.Array) -> jax.Array:
        total = sum(weight * widen(leaf) for weight, leaf in zip(used.values(), leaves, strict=True))
        return jnp.asarray(total, jnp.result_type(leaves[0]))

    return jax.tree.map(add, *(trees[i] for i in used))


def is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
