"""PyTorch's operations that make, reshape, index and reduce tensors, with their arguments in ATen's order."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from exgrad_jax.models.pytorch.layout import ChannelsLast, Operation, as_stored, last, on_plain, plain


def _permute(x: Any, dims: Sequence[int]) -> Any:
    array, axis, _ = as_stored(x)
    axes = [axis(dim) for dim in dims]
    if len(axes) > 2 and axes[1] == len(axes) - 1:
        return ChannelsLast(jnp.transpose(array, [axes[0], *axes[2:], axes[1]]))
    return jnp.transpose(array, axes)


def _at(axis: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, index


def _slice(x: Any, dim: int, start: int | None, end: int | None, step: int) -> Any:
    array, axis, tensor = as_stored(x)
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return tensor(lax.slice_in_dim(array, start, max(start, end), step, axis(dim)))


def _split(x: Any, sizes: Sequence[int], dim: int) -> list[Any]:
    array, axis, tensor = as_stored(x)
    return list(map(tensor, lax.split(array, sizes, axis(dim))))


def _cat(tensors: Sequence[Any], dim: int) -> Any:
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors  # PyTorch lets these join any shape
    if stored := next((tensor for tensor in tensors if isinstance(tensor, ChannelsLast)), None):
        return ChannelsLast(jnp.concatenate(list(map(last, tensors)), stored.axis(dim)))
    return jnp.concatenate(tensors, dim)


def _pad(x: Any, amounts: Sequence[int], value: float) -> Any:
    array, axis, tensor = as_stored(x)
    padding = [(0, 0, 0)] * array.ndim
    for place in range(len(amounts) // 2):
        padding[axis(-1 - place)] = amounts[2 * place], amounts[2 * place + 1], 0
    return tensor(lax.pad(array, jnp.array(value, array.dtype), padding))


def _expand(x: jax.Array, sizes: Sequence[int]) -> jax.Array:
    return jnp.broadcast_to(x, [x.shape[i - len(sizes)] if size == -1 else size for i, size in enumerate(sizes)])


def _squeeze(x: jax.Array, dims: Any) -> jax.Array:
    return jnp.squeeze(x, [dim for dim in np.ravel(dims).tolist() if x.ndim and x.shape[dim] == 1])


def _indices(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: jax.Array, indices: Sequence[Any], values: jax.Array, accumulate: bool) -> jax.Array:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == bool and values.size == 1:  # as in x[x < 0] = 0
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), values.reshape(()) + accumulate * x, x)
    places = x.at[_indices(indices)]
    return places.add(values) if accumulate else places.set(values)


def _along(index: jax.Array, dim: int) -> tuple[jax.Array, ...]:
    """The places that `gather` and `scatter` name: `index` along one axis, and its own position along the others."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _like(index: jax.Array, source: Any) -> Any:
    return source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source


def _reduce(function: Operation, x: Any, dims: Any = None, keepdim: bool = False) -> Any:
    array, axis, tensor = as_stored(x)
    dims = np.ravel([] if dims is None else dims).tolist() or list(range(x.ndim))
    result = tensor(function(array, axis=tuple(map(axis, dims)), keepdims=True))
    return result if keepdim else jnp.squeeze(plain(result), dims)


def _variance(x: Any, dims: Any, correction: Any, keepdim: bool) -> Any:
    return _reduce(functools.partial(jnp.var, ddof=1 if correction is None else correction), x, dims, keepdim)


def _norm(x: Any, order: float, dims: Any, keepdim: bool) -> Any:
    def norm(array: jax.Array, **where: Any) -> jax.Array:
        if order == 0 or np.isinf(order):
            return jnp.linalg.vector_norm(array, ord=order, **where)
        total = jnp.sum((array * jnp.sign(array)) ** order, **where)
        return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))  # a finite gradient at zero

    return _reduce(norm, x, dims, keepdim)


def extreme(find: Operation, x: jax.Array, dim: int, keepdim: bool) -> tuple[jax.Array, ...]:
    """The value that `find` points to, and its index. Among equal values, the first gets all the gradient."""
    index = find(x, dim, keepdims=True)
    is_found = lax.broadcasted_iota(index.dtype, x.shape, dim % x.ndim) == index
    return jnp.sum(jnp.where(is_found, x, 0), dim, keepdims=keepdim), index if keepdim else index.squeeze(dim)


def _sort(x: jax.Array, dim: int, descending: bool, count: int | None = None) -> tuple[jax.Array, jax.Array]:
    order = jnp.argsort(x, dim, descending=descending)[_at(dim % x.ndim, slice(count))]
    return jnp.take_along_axis(x, order, dim), order


def _windows(x: jax.Array, dim: int, size: int, step: int) -> jax.Array:
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    return jnp.moveaxis(jnp.take(x, starts[:, None] + np.arange(size), dim), dim % x.ndim + 1, -1)


_PLAIN: dict[str, Operation] = {
    "arange": jnp.arange,
    "empty": jnp.zeros,
    "empty_strided": lambda shape, _: jnp.zeros(shape),
    "empty_permuted": lambda shape, _: jnp.zeros(shape),
    "full": jnp.full,
    "scalar_tensor": jnp.asarray,
    "view": jnp.reshape,
    "expand": _expand,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "repeat": jnp.tile,
    "flip": jnp.flip,
    "roll": lambda x, shifts, dims: jnp.roll(x, shifts, dims or None),
    "diagonal": jnp.diagonal,
    "unfold": _windows,
    "select": lambda x, dim, index: x[_at(dim % x.ndim, index)],
    "select_scatter": lambda x, source, dim, index: x.at[_at(dim % x.ndim, index)].set(source),
    "slice_scatter": lambda x, source, dim, *span: x.at[_at(dim % x.ndim, slice(*span))].set(source),
    "index": lambda x, indices: x[_indices(indices)],
    "index_select": lambda x, dim, index: jnp.take(x, jnp.atleast_1d(index), dim),
    "index_put": _index_put,
    "gather": lambda x, dim, index, _: x[_along(index, dim)],
    "scatter": lambda x, dim, index, source: x.at[_along(index, dim)].set(_like(index, source)),
    "scatter_add": lambda x, dim, index, source: x.at[_along(index, dim)].add(_like(index, source)),
    "argmax": lambda x, dim, keepdim: jnp.argmax(x, dim, keepdims=keepdim),
    "argmin": lambda x, dim, keepdim: jnp.argmin(x, dim, keepdims=keepdim),
    "max.dim": functools.partial(extreme, jnp.argmax),
    "min.dim": functools.partial(extreme, jnp.argmin),
    "cumsum": jnp.cumsum,
    "sort.default": _sort,
    "sort.stable": lambda x, _, dim, descending: _sort(x, dim, descending),
    "topk": lambda x, count, dim, largest, _: _sort(x, dim, largest, count),
}
_REDUCTIONS: dict[str, Operation] = {name: getattr(jnp, name) for name in ("sum", "mean", "prod", "any")}
_REDUCTIONS |= {"amax": jnp.max, "amin": jnp.min, "max.default": jnp.max, "min.default": jnp.min}
OPERATIONS: dict[str, Operation] = {
    **{name: on_plain(function) for name, function in _PLAIN.items()},
    **{name: functools.partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    **dict.fromkeys(("full_like", "fill"), lambda x, value: jnp.full(x.shape, value)),
    "sym_size": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: int(np.prod(x.shape)),
    "permute": _permute,
    "slice": _slice,
    "split_with_sizes": _split,
    "cat": _cat,
    "constant_pad_nd": _pad,
    "var.correction": _variance,
    "linalg_vector_norm": _norm,
}
