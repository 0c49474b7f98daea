"""The one functional form that every model is brought to, whatever it was written in."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import flax
import jax
import jax.numpy as jnp

from exgrad_jax.backend import with_products_in
from exgrad_jax.backend.devices import run_once
from exgrad_jax.method.trees import Tree, is_float, widen
from exgrad_jax.models.randomness import IF_MEANT


class Weights(NamedTuple):
    params: Tree
    statistics: Tree  # everything else that a forward pass updates or reads, such as BatchNorm's averages


class Apply(Protocol):
    def __call__(
        self, weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None
    ) -> tuple[jax.Array, Tree]:
        """The float32 logits and the new statistics.

        With a `key` the model is in training mode. With a `dtype` its convolutions and matrix products run in that.
        A model that is random in evaluation mode always makes the same draw there.
        """


@dataclasses.dataclass(frozen=True)
class Network:
    init: Callable[[], Weights]
    apply: Apply
    state_dict: Callable[[Tree, Tree], dict[str, Any]] | None = None  # for a PyTorch module, from its weights
    sampler: Callable[[Weights, jax.Array, jax.Array], jax.Array] | None = None  # for a model that may be random
    frozen: tuple[str, ...] = ()  # a PyTorch module's weights that need no gradient, which are among its statistics
    # The parameters after a training pass, for an NNX model, which may overwrite them.
    written_params: Callable[[Weights, jax.Array, jax.Array], Tree] = lambda weights, images, key: weights.params

    def fresh_weights(self) -> Weights:
        """What `init` gives, as NumPy arrays."""
        return jax.device_get(run_once(self.init))

    def sample(self, weights: Weights, images: jax.Array, key: jax.Array) -> jax.Array:
        """The float32 logits in evaluation mode, with whatever the model draws in that mode coming from `key`."""
        return self.sampler(weights, images, key) if self.sampler else self.apply(weights, images)[0]

    @functools.cached_property
    def logits(self) -> Any:
        """`(weights, images) -> logits` in evaluation mode, jitted, or each operation would be compiled on its own."""
        apply = self.apply
        return jax.jit(lambda weights, images: apply(weights, images)[0])

    @functools.cached_property
    def logits_and_gradient(self) -> Any:
        """The same, and the gradient of the first class's logits for the images."""
        apply = self.apply

        def both(weights: Weights, images: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits, pull_back = jax.vjp(lambda images: apply(weights, images)[0], images)
            return logits, pull_back(jnp.zeros_like(logits).at[:, 0].set(1))[0]

        return jax.jit(both)


def users_network(weights: Callable[[], Weights], forward: Callable[..., Any], sample: Callable[..., Any]) -> Network:
    """Holds a user's model to float32 weights and logits, and runs its products in the dtype that is asked for."""

    def call(function: Callable[..., Any], weights: Weights, images: jax.Array, key: Any, training: bool) -> Any:
        try:
            return function(jax.tree.map(jnp.asarray, weights), images, key)  # NNX would update NumPy arrays in place
        except flax.errors.FlaxError as error:
            raise _explain(error, training) from error

    def apply(weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None) -> Any:
        logits, statistics = call(with_products_in(dtype, forward), weights, images, key, training=key is not None)
        return jax.tree.map(widen, logits), statistics

    def sampler(weights: Weights, images: jax.Array, key: jax.Array) -> jax.Array:
        return widen(call(sample, weights, images, key, training=False))

    return Network(lambda: jax.tree.map(_to_float32, weights()), apply, sampler=sampler)


def _to_float32(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(jnp.float32) if is_float(array) else array


def output_shapes(function: Callable[[], Any], training: bool = False) -> Any:
    """`jax.eval_shape`, for a function that runs a user's model for the first time."""
    try:
        return jax.eval_shape(function)
    except (TypeError, flax.errors.FlaxError) as error:
        raise _explain(error, training) from error


def _explain(error: Exception, training: bool) -> ValueError:
    advice = "It is called with NHWC images alone, and with its mode if it takes an argument such as `train`."
    if not training and isinstance(error, flax.errors.InvalidRngError):
        advice = "It must not be random there: give __call__ a `train` argument, and use deterministic=not train."
        advice += f" {IF_MEANT}"
    if not training and isinstance(error, flax.errors.ModifyScopeVariableError):
        advice = "It must change nothing there: give __call__ a `train` argument, and use_running_average=not train."
    cause = str(error).partition(" (https://")[0].rstrip(".").replace("None needs", "it needs")
    return ValueError(f"The model fails in {'training' if training else 'evaluation'} mode: {cause}. {advice}")
