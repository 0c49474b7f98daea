"""PyTorch's normalisation, matrix products, attention and dropout, with their arguments in ATen's order.

Where ATen returns further values for its own backward pass, these return `None` or leave them out.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.models import batch_norm
from exgrad_jax.models.pytorch.draws import Draws
from exgrad_jax.models.pytorch.layout import ChannelsLast, Operation, as_stored, last, on_plain


def _affine(weight: Any, bias: Any, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.ones_like(like) if weight is None else weight, jnp.zeros_like(like) if bias is None else bias


def _with_running_statistics(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float) -> Any:
    weight, bias = _affine(weight, bias, mean)
    factor = weight * lax.rsqrt(variance + eps)
    return (ChannelsLast(last(x) * factor + (bias - factor * mean)),)


def _updating_statistics(
    x: Any, weight: Any, bias: Any, old_mean: Any, old_variance: Any, _: bool, momentum: float, eps: float
) -> Any:
    array = last(x)
    mean, variance = batch_norm.moments(array, old_mean)
    result = batch_norm.normalise(array, mean, lax.rsqrt(variance + eps), *_affine(weight, bias, mean))
    count = array.size // len(mean)
    unbiased = variance * (count / max(count - 1, 1))
    new = (old + momentum * (now - old) for old, now in ((old_mean, mean), (old_variance, unbiased)))
    return ChannelsLast(result), None, None, *new


def _standardised(x: jax.Array, axes: Sequence[int], eps: float) -> jax.Array:
    centred = x - jnp.mean(x, axes, keepdims=True)
    return centred * lax.rsqrt(jnp.mean(jnp.square(centred), axes, keepdims=True) + eps)


def _scaled(x: jax.Array, weight: Any, bias: Any) -> jax.Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _without_statistics(x: Any, weight: Any, bias: Any, _: bool, momentum: float, eps: float) -> Any:
    return (ChannelsLast(_scaled(_standardised(last(x), range(x.ndim - 1), eps), weight, bias)),)


def _group_norm(
    x: Any, weight: Any, bias: Any, batch: int, channels: int, pixels: int, groups: int, eps: float
) -> tuple[ChannelsLast]:
    array = last(x)
    grouped = _standardised(array.reshape(batch, pixels, groups, channels // groups), (1, 3), eps)
    return (ChannelsLast(_scaled(grouped.reshape(array.shape), weight, bias)),)


def _layer_norm(x: jax.Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[jax.Array]:
    return (_scaled(_standardised(x, range(-len(shape), 0), eps), weight, bias),)


def _linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    return _scaled(jnp.tensordot(x, weight, (-1, -1)), None, bias)


def _dropout(draws: Draws, x: Any, rate: float, training: bool | None = True) -> tuple[Any]:
    array, _, tensor = as_stored(x)
    if training is False:
        return (x,)
    kept = draws.uniform(array.shape) < 1 - rate
    return (tensor(jnp.where(kept, array, 0) / ((1 - rate) or 1)),)


def _attention(
    draws: Draws | None,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> jax.Array:
    if grouped:
        keys, values = (jnp.repeat(one, queries.shape[-3] // one.shape[-3], -3) for one in (keys, values))
    scores = (queries * (queries.shape[-1] ** -0.5 if scale is None else scale)) @ keys.mT
    mask = jnp.tri(queries.shape[-2], keys.shape[-2], dtype=bool) if causal else mask
    if mask is None:
        shares = jax.nn.softmax(scores)
    elif mask.dtype == bool:
        shares = jax.nn.softmax(scores, where=mask)
    else:
        shares = jax.nn.softmax(scores + mask, where=mask > -jnp.inf)
    return (shares if draws is None else _dropout(draws, shares, dropout)[0]) @ values


OPERATIONS: dict[str, Operation] = {
    "_native_batch_norm_legit_no_training": _with_running_statistics,
    "_native_batch_norm_legit_functional": _updating_statistics,
    "_native_batch_norm_legit.no_stats": _without_statistics,
    "native_group_norm": _group_norm,
    "native_layer_norm": on_plain(_layer_norm),
    "linear": on_plain(_linear),
    "embedding": on_plain(lambda weight, index, *_: weight[index]),
    **dict.fromkeys(("matmul", "mm", "bmm"), on_plain(jnp.matmul)),
    "addmm": on_plain(lambda bias, x, y, beta, alpha: beta * bias + alpha * (x @ y)),
    "_softmax": on_plain(lambda x, dim, _: jax.nn.softmax(x, dim)),
    "_log_softmax": on_plain(lambda x, dim, _: jax.nn.log_softmax(x, dim)),
    "scaled_dot_product_attention": on_plain(lambda *arguments: _attention(None, *arguments)),
}
# These take a source of draws before their arguments.
RANDOM: dict[str, Operation] = {"native_dropout": _dropout, "attention_with_dropout": on_plain(_attention)}
