"""Tells a model's kernels from its biases and norm scales."""

import re
from typing import Any

import jax
import jax.numpy as jnp

# These match a name in the form that `_words` gives it.
_KERNEL = re.compile(r"(w|lora)( .*)?|(.* )?(w|weights?|kernels?|filters?|embeddings?)")
_BIAS_OR_SCALE = re.compile(r"b[qkvo]?|(b|bias) .*|(.* )?(b|bias|biases|scales?|offsets?|shift|gain|gamma|beta)")
_NORM_WEIGHT = re.compile(r"(.* )?(\w*norms?|ln|bn|gn)( f)? (w|g|weight)")


def is_kernel(path: jax.tree_util.KeyPath, weight: jax.Array) -> bool:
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
