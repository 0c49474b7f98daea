"""A PyTorch module's graph as plain data, and the interpreter that runs it in JAX. Neither needs PyTorch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from exgrad_jax.models.pytorch import draws, elementwise, layers, spatial, tensors
from exgrad_jax.models.pytorch.layout import ChannelsLast, Operation, as_stored, plain

OPERATIONS = elementwise.OPERATIONS | tensors.OPERATIONS | spatial.OPERATIONS | layers.OPERATIONS
RANDOM = draws.RANDOM | layers.RANDOM


@dataclasses.dataclass(frozen=True)
class Value:
    """Stands for an input of the graph, or for the result of a node."""

    name: str


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    operation: Operation
    arguments: list[Any]  # with a `Value` for each one that is not a constant
    dtype: str | None  # of the result, if that is a tensor
    is_random: bool
    origin: str  # PyTorch's operation and its layer, for messages


@dataclasses.dataclass(frozen=True)
class Graph:
    """One mode of a module. Tensors of the module's state go by their names in its state dict."""

    nodes: list[Node]
    images: str
    state: dict[str, str]  # from inputs to the state's names
    constants: dict[str, Any]
    logits: str
    updates: dict[str, str]  # from the state's names to the nodes that give their new values
    branched_on: set[str]  # the state whose present values chose this path
    batch_sizes: tuple[int, float]  # the least and the most for which the module takes this path

    @property
    def random_node(self) -> Node | None:
        return next((node for node in self.nodes if node.is_random), None)

    def __call__(
        self, state: Mapping[str, Any], images: jax.Array, source: draws.Draws | None
    ) -> tuple[jax.Array, dict[str, Any]]:
        """The logits of NHWC images, and the tensors of the state that have changed."""
        if not self.batch_sizes[0] <= len(images) <= self.batch_sizes[1]:
            raise ValueError(
                f"The module computes something else for a batch of {len(images)} images than for others. Its forward "
                "method must not branch on the size of the batch."
            )
        values = {name: state[own] for name, own in self.state.items()} | self.constants
        values = jax.tree.map(jnp.asarray, values) | {self.images: ChannelsLast(images)}
        for number, node in enumerate(self.nodes):
            arguments = jax.tree.map(lambda one: values[one.name] if isinstance(one, Value) else one, node.arguments)
            sources = [source.for_node(number)] if source and node.is_random else []
            try:
                result = node.operation(*sources, *arguments)
            except (TypeError, IndexError, ValueError, NotImplementedError) as error:
                cause = str(error).partition("\n")[0]
                raise ValueError(f"{node.origin} cannot be translated to JAX as it is used here: {cause}") from error
            values[node.name] = _in_dtype(result, node.dtype, images.dtype) if node.dtype else result
        return plain(values[self.logits]), {name: plain(values[node]) for name, node in self.updates.items()}


def _in_dtype(result: Any, dtype: str, working: Any) -> Any:
    """PyTorch's rules for dtypes differ from JAX's, so each result is given the one that the graph records."""
    array, _, tensor = as_stored(result)
    return tensor(array.astype(working if dtype == "float32" else jax.dtypes.canonicalize_dtype(dtype)))
