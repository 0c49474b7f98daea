"""Gives a random module and its translation the same numbers in place of their draws, so that they can be compared."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from exgrad_jax.models.pytorch.draws import Shape

_LEVELS = 1009  # a prime, so that stepping through the levels visits them all
_UNIFORM = ((np.arange(1, _LEVELS + 1) * 623 % _LEVELS + 0.5) / _LEVELS).astype(np.float32)
_NORMAL = np.array([statistics.NormalDist().inv_cdf(level) for level in _UNIFORM.tolist()], np.float32)


class Pinned:
    """The translation's side: `Draws` that are the same for every node."""

    def for_node(self, number: int) -> "Pinned":
        return self

    def uniform(self, shape: Shape) -> Any:
        return jnp.asarray(_spread(_UNIFORM, shape))

    def normal(self, shape: Shape) -> Any:
        return jnp.asarray(_spread(_NORMAL, shape))

    def integers(self, shape: Shape, low: int, high: int) -> Any:
        return jnp.asarray(_integers(shape, low, high))


@contextlib.contextmanager
def pinned_in_pytorch() -> Iterator[None]:
    """The module's side."""
    with _NormalWithGradient(), _PinnedOperations():
        yield


def _spread(levels: np.ndarray, shape: Shape) -> np.ndarray:
    # The sum of an element's indices chooses its number, so the order in which the axes are stored does not matter.
    return np.array(levels[sum(np.indices(tuple(shape), sparse=True)) % _LEVELS])


def _integers(shape: Shape, low: int, high: int) -> np.ndarray:
    return np.array(low + (_spread(_UNIFORM, shape) * (high - low)).astype(np.int32))


def _uniform(shape: Shape) -> torch.Tensor:
    return torch.from_numpy(_spread(_UNIFORM, shape))


def _normal(shape: Shape) -> torch.Tensor:
    return torch.from_numpy(_spread(_NORMAL, shape))


# From the result's shape, and the arguments under ATen's names.
_RESULTS: dict[str, Callable[[Shape, dict[str, Any]], Any]] = {
    "rand": lambda shape, _: _uniform(shape),
    "uniform": lambda shape, given: given["from"] + (given["to"] - given["from"]) * _uniform(shape),
    "randn": lambda shape, _: _normal(shape),
    "normal": lambda shape, given: given["mean"] + given["std"] * _normal(shape),
    "exponential": lambda shape, given: -torch.log1p(-_uniform(shape)) / given["lambd"],
    "bernoulli": lambda shape, given: _uniform(shape) < given.get("p", given["self"]),
    "randint": lambda shape, given: torch.from_numpy(_integers(shape, given.get("low", 0), given["high"])),
    "randperm": lambda shape, _: _uniform(shape).argsort(stable=True),
}


class _PinnedOperations(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if pinned := _RESULTS.get(operation.overloadpacket.__name__.removesuffix("_").removesuffix("_like")):
            defaults = {argument.name: argument.default_value for argument in operation._schema.arguments}
            result.copy_(pinned(result.shape, defaults | dict(zip(defaults, args, strict=False)) | (kwargs or {})))
        return result


class _NormalWithGradient(TorchFunctionMode):
    """PyTorch gives `torch.normal` a gradient of zero. In evaluation mode, the translation has the true one."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is not torch.normal or not result.requires_grad:
            return result
        given = {"std": 1.0} | dict(zip(("mean", "std"), args, strict=False)) | (kwargs or {})
        return _RESULTS["normal"](result.shape, given)
