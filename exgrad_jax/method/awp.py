"""Adversarial weight perturbation (Wu, Xia and Wang, 2020): nu = gamma * |theta| * g / |g|, tensor by tensor."""

import re
from typing import Any

import chex
import jax
import jax.numpy as jnp

from exgrad_jax.attacks.threat import unit
from exgrad_jax.method.trees import Tree, norm, widen

# These match a name in the form that `_words` gives it.
_KERNEL = re.compile(r"(w|lora)( .*)?|(.* )?(w|weights?|kernels?|filters?|embeddings?)")
_BIAS_OR_SCALE = re.compile(r"b[qkvo]?|(b|bias) .*|(.* )?(b|bias|biases|scales?|offsets?|shift|gain|gamma|beta)")
_NORM_WEIGHT = re.compile(r"(.* )?(\w*norms?|ln|bn|gn)( f)? (w|g|weight)")


def awp_perturbation(params: Tree, grads: Tree, gamma: float, mask: Any = None) -> Tree:
    """The step up the loss that moves each tensor by `gamma` times its own norm. A zero gradient gives no step.

    `mask` says which tensors move: a tree of booleans (or a prefix of one), or a function from `params` to that.
    By default kernels move, and biases and norm scales stay. They are told apart by their names and shapes.
    """
    chex.assert_trees_all_equal_shapes(params, grads)
    if mask is None:
        mask = jax.tree.map_with_path(_is_kernel, params)
    elif callable(mask):
        mask = mask(params)

    def perturb(moves: bool, weight: jax.Array, grad: jax.Array) -> jax.Array:
        step = gamma * norm(weight) * unit(widen(grad)[None])[0]
        return jnp.where(moves, step, 0).astype(jnp.result_type(weight))

    return jax.tree.map(perturb, jax.tree.broadcast(mask, params), params, grads)


def _is_kernel(path: jax.tree_util.KeyPath, weight: jax.Array) -> bool:
    """The shape alone cannot tell: attention layers and stacked layers have biases of two or more dimensions."""
    # Positions in a list are no names, and neither is the "value" of Flax's boxes.
    names = [_words(key) for key in path if _words(key) not in ("", "value")] or [""]
    shape = jnp.shape(weight)
    if len(shape) < 2 or _NORM_WEIGHT.fullmatch(" ".join(names[-2:])):
        return False
    if _KERNEL.fullmatch(names[-1]):
        return True
    # A vector that is padded with ones to broadcast, such as (1, 1, 1, C). A (C, 1) matrix is a layer with one output.
    is_vector = sum(size > 1 for size in shape) < 2 and (len(shape) > 2 or shape[0] == 1)
    return not (is_vector or _BIAS_OR_SCALE.fullmatch(names[-1]))


def _words(key: Any) -> str:
    """A key of a tree in lower-case words, without numbers: "LayerNorm_0" gives "layer norm"."""
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", jax.tree_util.keystr((key,), simple=True))).lower()
