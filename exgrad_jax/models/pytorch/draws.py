"""PyTorch's random operations. Each takes a source of `Draws`, and then its arguments in ATen's order."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.models.pytorch.layout import Operation, on_plain

Shape = Sequence[int]


class Draws(Protocol):
    def for_node(self, number: int) -> "Draws":
        """The source for one node of a graph, which draws from it once."""

    def uniform(self, shape: Shape) -> Any: ...

    def normal(self, shape: Shape) -> Any: ...

    def integers(self, shape: Shape, low: int, high: int) -> Any: ...


@dataclasses.dataclass(frozen=True)
class FromKey:
    key: jax.Array

    def for_node(self, number: int) -> "FromKey":
        return FromKey(jax.random.fold_in(self.key, number))

    def uniform(self, shape: Shape) -> jax.Array:
        return jax.random.uniform(self.key, shape)

    def normal(self, shape: Shape) -> jax.Array:
        return jax.random.normal(self.key, shape)

    def integers(self, shape: Shape, low: int, high: int) -> jax.Array:
        return jax.random.randint(self.key, shape, low, high)


def _normal(draws: Draws, mean: Any, deviation: Any, shape: Shape | None = None) -> jax.Array:
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(deviation)) if shape is None else shape
    return mean + deviation * draws.normal(shape)


_OPERATIONS: dict[str, Operation] = {
    "rand": lambda draws, shape: draws.uniform(shape),
    "rand_like": lambda draws, x: draws.uniform(x.shape),
    "uniform": lambda draws, x, low, high: low + (high - low) * draws.uniform(x.shape),
    "randn": lambda draws, shape: draws.normal(shape),
    "randn_like": lambda draws, x: draws.normal(x.shape),
    "normal": _normal,
    "normal_without_gradient": lambda *arguments: lax.stop_gradient(_normal(*arguments)),
    "normal_functional": lambda draws, x, mean, deviation: _normal(draws, mean, deviation, x.shape),
    "exponential": lambda draws, x, rate: -jnp.log1p(-jnp.maximum(draws.uniform(x.shape), 2**-24)) / rate,  # never 0
    "bernoulli.default": lambda draws, p: draws.uniform(p.shape) < p,
    **dict.fromkeys(("bernoulli.p", "bernoulli.Tensor"), lambda draws, x, p: draws.uniform(x.shape) < p),
    "randint.default": lambda draws, high, shape: draws.integers(shape, 0, high),
    "randint.low": lambda draws, low, high, shape: draws.integers(shape, low, high),
    "randint_like.default": lambda draws, x, high: draws.integers(x.shape, 0, high),
    "randint_like.low_dtype": lambda draws, x, low, high: draws.integers(x.shape, low, high),
    "randperm": lambda draws, count: jnp.argsort(draws.uniform((count,))),
}
RANDOM = {name: on_plain(operation) for name, operation in _OPERATIONS.items()}
