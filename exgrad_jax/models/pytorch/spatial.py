"""PyTorch's convolutions, pooling and resizing, with their arguments in ATen's order. All compute channels-last."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from exgrad_jax.models.pytorch.layout import ChannelsLast, Operation, last, plain
from exgrad_jax.models.pytorch.tensors import extreme

Sizes = Sequence[int]


def _for_axes(count: int, *settings: Sizes) -> list[list[int]]:
    """PyTorch lets one number stand for every axis."""
    return [np.broadcast_to(setting, count).tolist() for setting in settings]


def _convolution(
    x: Any,
    weight: Any,
    bias: jax.Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> ChannelsLast:
    weight, count = plain(weight), x.ndim - 2
    stride, padding, dilation, output_padding = _for_axes(count, stride, padding, dilation, output_padding)
    borders, spacing = [(side, side) for side in padding], None
    if transposed:  # a plain convolution of the spread-out input, with the kernel turned around
        by_group = jnp.flip(weight, range(2, weight.ndim)).reshape(groups, -1, *weight.shape[1:])
        weight = lax.collapse(by_group.swapaxes(1, 2), 0, 2)
        full = [gap * (size - 1) - side for gap, size, side in zip(dilation, weight.shape[2:], padding, strict=True)]
        borders = [(side, side + more) for side, more in zip(full, output_padding, strict=True)]
        stride, spacing = [1] * count, stride
    axes = "DHW"[-count:]
    names = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    kernel = jnp.moveaxis(weight, (0, 1), (-1, -2))
    result = lax.conv_general_dilated(last(x), kernel, stride, borders, spacing, dilation, names, groups)
    return ChannelsLast(result if bias is None else result + bias)


def _window(sides: Sizes, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> tuple[Any, ...]:
    """A pooling layer's window, strides, padding and dilation, as `reduce_window` takes them."""
    size, stride, padding, dilation = _for_axes(len(sides), size, stride or size, padding, dilation)
    borders = []
    for side, taps, step, border, gap in zip(sides, size, stride, padding, dilation, strict=True):
        room = side + 2 * border - gap * (taps - 1) - 1
        # With `ceil`, one more window may hang over the edge, unless it would start in the padding.
        overhang = -room % step if ceil and math.ceil(room / step) * step < side + border else 0
        borders.append((border, border + overhang))
    return (1, *size, 1), (1, *stride, 1), ((0, 0), *borders, (0, 0)), None, (1, *dilation, 1)


def _max_pool(x: jax.Array, *settings: Any) -> jax.Array:
    size, strides, padding, _, dilation = _window(x.shape[1:-1], *settings)
    if set(dilation) == {1}:
        return lax.reduce_window(x, -np.inf, lax.max, size, strides, padding)
    # JAX has no gradient for a dilated window.
    padded = jnp.pad(x, padding, constant_values=-np.inf)
    taps, ends = np.array(list(np.ndindex(size))) * dilation, padded.shape - (np.array(size) - 1) * dilation
    seen = [lax.slice(padded, tap.tolist(), (tap + ends).tolist(), strides) for tap in taps]
    return extreme(jnp.argmax, jnp.stack(seen, -1), -1, False)[0]


def _average_pool(
    x: jax.Array, size: Sizes, stride: Sizes, padding: Sizes, ceil: bool, counts_padding: bool, divisor: Any = None
) -> jax.Array:
    window, strides, borders, *_ = _window(x.shape[1:-1], size, stride, padding, [1], ceil)
    total = lax.reduce_window(x, 0.0, lax.add, window, strides, borders)
    counts = np.ones(())
    for axis in range(1, x.ndim - 1):
        starts = np.arange(total.shape[axis]) * strides[axis] - borders[axis][0]
        margin = borders[axis][0] if counts_padding else 0  # the overhang never counts
        inside = np.minimum(starts + window[axis], x.shape[axis] + margin) - np.maximum(starts, -margin)
        counts = np.multiply.outer(counts, inside)
    return total / (divisor or jnp.asarray(counts[..., None], x.dtype))


def _adaptive_pool(reduce: Operation, x: jax.Array, sizes: Sizes) -> jax.Array:
    for axis, size in reversed(list(enumerate(sizes, 1))):
        side = x.shape[axis]
        if side % size == 0:
            x = reduce(x.reshape(*x.shape[:axis], size, side // size, *x.shape[axis + 1 :]), axis + 1)
        else:
            spans = ((i * side // size, -(-(i + 1) * side // size)) for i in range(size))
            x = jnp.stack([reduce(lax.slice_in_dim(x, *span, axis=axis), axis) for span in spans], axis)
    return x


def _pooling(function: Operation, count: int) -> Operation:
    """For `count` spatial axes. PyTorch also pools tensors that have no axis for channels."""

    def pool(x: Any, *settings: Any) -> Any:
        if x.ndim == count + 1:
            return function(plain(x)[..., None], *settings)[..., 0]
        return ChannelsLast(function(last(x), *settings))

    return pool


# `with_products_in` knows this name, and keeps it in float32: a model may resize before it normalises.
@jax.jit
def _resize(x: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Every kind of interpolation is one matrix for each axis. `capture` reads them off PyTorch's own."""
    return jnp.einsum("nhwc,hi,wj->nijc", x, rows.astype(x.dtype), columns.astype(x.dtype), precision="highest")


def _operations(count: int) -> dict[str, Operation]:
    largest = functools.partial(_adaptive_pool, lambda x, axis: extreme(jnp.argmax, x, axis, False)[0])
    return {
        f"max_pool{count}d": _pooling(_max_pool, count),
        f"avg_pool{count}d": _pooling(_average_pool, count),
        f"adaptive_avg_pool{count}d": _pooling(functools.partial(_adaptive_pool, jnp.mean), count),
        f"adaptive_max_pool{count}d": lambda *arguments: (_pooling(largest, count)(*arguments),),
    }


OPERATIONS: dict[str, Operation] = {
    "convolution": _convolution,
    "resize": lambda x, rows, columns: ChannelsLast(_resize(last(x), rows, columns)),
    **{name: operation for count in (1, 2, 3) for name, operation in _operations(count).items()},
}
