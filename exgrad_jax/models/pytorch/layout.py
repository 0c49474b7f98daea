"""Keeps images channels-last between layers, although the graph speaks of them as channels-first.

JAX's convolutions are fastest on NHWC. Without this, each layer would transpose its input and its output.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Operation = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class ChannelsLast:
    """A tensor whose axis 1 is stored last."""

    array: jax.Array

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[self.axis(dim)] for dim in range(self.ndim))

    def axis(self, dim: int) -> int:
        """Where PyTorch's axis `dim` is stored."""
        dim %= self.ndim
        return 0 if dim == 0 else self.ndim - 1 if dim == 1 else dim - 1


def plain(value: Any) -> Any:
    """A tensor with its axes in PyTorch's order. Any other value stays as it is."""
    return jnp.moveaxis(value.array, -1, 1) if isinstance(value, ChannelsLast) else value


def last(tensor: Any, ndim: int = 0) -> jax.Array:
    """A tensor as a channels-last array. With `ndim`, it first gains leading axes, as in broadcasting."""
    if isinstance(tensor, ChannelsLast) and tensor.ndim >= ndim:
        return tensor.array
    return jnp.moveaxis(jnp.array(plain(tensor), copy=False, ndmin=ndim), 1, -1)


def as_stored(tensor: Any) -> tuple[jax.Array, Callable[[int], int], Operation]:
    """The array, where each of PyTorch's axes is in it, and what makes a tensor of an array in the same order."""
    if isinstance(tensor, ChannelsLast):
        return tensor.array, tensor.axis, ChannelsLast
    return tensor, lambda dim: dim % max(tensor.ndim, 1), lambda array: array


def on_plain(operation: Operation) -> Operation:
    """For an operation that needs PyTorch's order of axes."""
    return lambda *arguments: operation(*jax.tree.map(plain, arguments))


def on_any(operation: Operation) -> Operation:
    """For an elementwise operation, which works in any order that its operands share."""

    def run(*arguments: Any) -> Any:
        ndim = max(getattr(argument, "ndim", 0) for argument in arguments)
        if not any(isinstance(argument, ChannelsLast) and argument.ndim == ndim for argument in arguments):
            return operation(*map(plain, arguments))
        return ChannelsLast(operation(*(last(one, ndim) if getattr(one, "ndim", 0) else one for one in arguments)))

    return run
