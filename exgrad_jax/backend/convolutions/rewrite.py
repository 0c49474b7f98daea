"""Gives a user's own function the convolutions of `layer` and the pooling of `pooling`, where those save work."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from exgrad_jax.backend import processor
from exgrad_jax.backend.convolutions import cpu, patches, pooling
from exgrad_jax.backend.convolutions.layer import convolve
from exgrad_jax.backend.convolutions.window import Window
from exgrad_jax.backend.interpreter import rewritten
from exgrad_jax.backend.products import faster_product
from exgrad_jax.backend.programs import CHANNELS_LAST

_MOST_TAPS = 49  # positions in a kernel or window; the program grows with their number


def with_fast_convolutions[T](function: Callable[..., T], exact: bool = False) -> Callable[..., T]:
    """The same function, to about 1e-6 of each convolution's output, with reverse-mode derivatives only.

    Dilated convolutions stay as they are. So do grouped ones that are not depthwise, and those inside loops. At the
    highest precision, only forms that round no worse are used: where XLA's is very slow, or with `exact` everywhere.
    On a GPU only max pooling is replaced, and on a TPU nothing.
    """
    if processor.is_gpu():
        return rewritten(function, _faster_on_gpu)
    if not processor.is_cpu():
        return function
    faster = rewritten(function, functools.partial(_faster, exact))
    return jax.default_matmul_precision("highest")(faster) if exact else faster


def _faster_on_gpu(primitive: core.Primitive, types: list[Any], params: dict[str, Any]) -> Any:
    # XLA's gradient of max pooling is a scatter, which it sorts first when the results must be repeatable.
    return _faster(False, primitive, types, params) if primitive.name == "reduce_window_max" else None


def _faster(exact: bool, primitive: core.Primitive, types: list[Any], params: dict[str, Any]) -> Any:
    if primitive.name == "conv_general_dilated" and _cuts_into_tiles(types[1].shape, params):
        replacement: Any = functools.partial(patches.of_tiles, precision=params["precision"])
    elif primitive.name == "conv_general_dilated" and _is_plain_convolution(types[1].shape, params):
        is_highest = jax.lax.Precision.HIGHEST in (params["precision"] or ())
        if is_highest and not (exact or cpu.xla_crawls(types[0].shape, types[1])):
            return None
        window = Window(params["window_strides"], params["padding"], params["precision"])
        replacement = functools.partial(convolve, window=window)
        replacement = jax.default_matmul_precision("highest")(replacement) if is_highest else replacement
    elif primitive.name in pooling.KINDS and _is_plain_pooling(params):
        geometry = {"window": params["window_dimensions"], "strides": params["window_strides"]}
        replacement = functools.partial(pooling.pool, primitive.name, **geometry, padding=params["padding"])
    elif not (replacement := faster_product(primitive, types, params)):
        return None
    result, _ = primitive.abstract_eval(*types, **params)
    arrays = [*types, result]
    return replacement if len({array.dtype for array in arrays}) == 1 and all(map(_is_plain_array, arrays)) else None


def _cuts_into_tiles(kernel_shape: tuple[int, ...], params: dict[str, Any]) -> bool:
    """Whether it is a large kernel whose windows touch without overlapping, as at the start of a transformer."""
    return (
        kernel_shape[0] * kernel_shape[1] > _MOST_TAPS
        and (params["window_strides"], params["padding"]) == (kernel_shape[:2], ((0, 0), (0, 0)))
        and params["feature_group_count"] == 1
        and _is_undilated(params)
    )


def _is_plain_convolution(kernel_shape: tuple[int, ...], params: dict[str, Any]) -> bool:
    return (
        _is_undilated(params)
        and (params["feature_group_count"] == 1 or kernel_shape[2:] == (1, params["feature_group_count"]))
        and kernel_shape[0] * kernel_shape[1] <= _MOST_TAPS
    )


def _is_undilated(params: dict[str, Any]) -> bool:
    is_usual = params["dimension_numbers"] == CHANNELS_LAST and params["batch_group_count"] == 1
    return is_usual and {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}


def _is_plain_pooling(params: dict[str, Any]) -> bool:
    undilated = {*params["base_dilation"], *params["window_dilation"]} == {1}
    return undilated and sum(params["window_dimensions"]) <= _MOST_TAPS


def _is_plain_array(array: Any) -> bool:
    """Whether it is float32 or bfloat16, and neither empty nor explicitly sharded."""
    return array.dtype in (jnp.float32, jnp.bfloat16) and array.size and not any(array.sharding.spec)
