"""Adversarial weight perturbation (Wu, Xia and Wang, 2020): nu = gamma * |theta| * g / |g|, tensor by tensor."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from exgrad_jax.attacks.threat import unit
from exgrad_jax.method.kernels import is_kernel
from exgrad_jax.method.trees import Tree, norm, widen


def awp_perturbation(params: Tree, grads: Tree, gamma: float, mask: Any = None) -> Tree:
    """The step up the loss that moves each tensor by `gamma` times its own norm. A zero gradient gives no step.

    `mask` says which tensors move: a tree of booleans (or a prefix of one), or a function from `params` to that.
    By default kernels move, and biases and norm scales stay. They are told apart by their names and shapes.
    """
    chex.assert_trees_all_equal_shapes(params, grads)
    if mask is None:
        mask = jax.tree.map_with_path(is_kernel, params)
    elif callable(mask):
        mask = mask(params)

    def perturb(moves: bool, weight: jax.Array, grad: jax.Array) -> jax.Array:
        step = gamma * norm(weight) * unit(widen(grad)[None])[0]
        return jnp.where(moves, step, 0).astype(jnp.result_type(weight))

    return jax.tree.map(perturb, jax.tree.broadcast(mask, params), params, grads)
