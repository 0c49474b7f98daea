"""A user's loss function on one batch, in the single form that the rest of the method calls."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from exgrad_jax.backend import with_fast_convolutions
from exgrad_jax.method.replicas import Replicas
from exgrad_jax.method.trees import Tree

LossFn = Callable[..., Any]


class Pass(NamedTuple):
    """What one forward pass gives."""

    loss: jax.Array
    logits: jax.Array
    statistics: Tree


@dataclasses.dataclass(frozen=True)
class Objective:
    """`loss_fn` bound to its labels and to the running statistics, which are `None` if it takes none."""

    loss_fn: LossFn
    statistics: Tree
    labels: jax.Array
    replicas: Replicas
    name: str = "loss_fn"

    def __call__(self, params: Tree, inputs: jax.Array) -> Pass:
        """Runs it on this replica's images, and checks what it returns."""
        stateful = self.statistics is not None
        out = self.loss_fn(params, *([self.statistics] if stateful else []), inputs, self.labels)
        loss, aux = _pair(out)
        logits, statistics = _pair(aux)
        if not hasattr(logits, "ndim") or (stateful and statistics is None):
            form = "(loss, (logits, new_model_state))" if stateful else "(loss, logits) or (loss, (logits, anything))"
            raise TypeError(
                f"{self.name} must return {form}, since the coefficients come from the logits' margins. "
                f"It returned {jax.tree.map(lambda leaf: getattr(leaf, 'shape', leaf), out)} (arrays shown as shapes)."
            )
        if jnp.shape(loss) != ():
            raise ValueError(f"{self.name} returned a loss of shape {jnp.shape(loss)}. Return the batch's mean.")
        if logits.ndim != 2 or len(logits) != len(inputs) or logits.shape[1] < 2:
            raise ValueError(
                f"{self.name} returned logits of shape {logits.shape}, but they must be [{len(inputs)}, classes], "
                "with at least two classes."
            )
        if self.labels.ndim == 2:
            chex.assert_equal_shape([self.labels, logits], custom_message="labels must have a column for each class")
        return Pass(loss, logits, self._like_old_statistics(statistics) if stateful else None)

    def gradient(self, params: Tree, inputs: jax.Array, as_written: bool = False) -> Tree:
        """The gradient of the whole batch's loss.

        With `as_written` the convolutions stay as they are, so that XLA can merge this gradient with the user's own.
        """
        forward = self if as_written else with_fast_convolutions(self)
        grads = jax.grad(lambda p: self.replicas.mean(forward(p, inputs).loss))(params)
        return self.replicas.whole_gradient(grads, params)

    def linearize(self, params: Tree, inputs: jax.Array) -> tuple[Pass, Tree, Callable[[jax.Array], Tree]]:
        """One forward pass, its loss's gradient, and a function for another backward pass through it.

        That function takes weights w shaped like the logits, and gives the gradient of sum(w * logits).
        """

        def forward(p: Tree) -> tuple[tuple[jax.Array, jax.Array], Tree]:
            loss, logits, statistics = with_fast_convolutions(self)(p, inputs)
            return (self.replicas.mean(loss), logits), statistics

        (loss, logits), linear, statistics = jax.linearize(forward, params, has_aux=True)

        # Each output is transposed alone: a vjp of both would send zeros back through whatever only the loss uses.
        def backward(scalar: Callable[..., jax.Array]) -> Tree:
            transposed = jax.linear_transpose(lambda t: scalar(*linear(t)).astype(loss.dtype), params)
            return self.replicas.whole_gradient(transposed(jnp.ones_like(loss))[0], params)

        return (
            Pass(loss, logits, statistics),
            backward(lambda loss, _: loss),
            lambda weights: backward(lambda _, logits: self.replicas.mean(jnp.sum(weights * logits))),
        )

    def _like_old_statistics(self, statistics: Tree) -> Tree:
        """The new statistics in the containers and dtypes of the old, so that the optimizer's state keeps its type."""
        (old, structure), new = jax.tree.flatten(self.statistics), jax.tree.leaves(statistics)
        if [jnp.shape(leaf) for leaf in old] != [jnp.shape(leaf) for leaf in new]:
            raise ValueError(
                f"{self.name} returned a model state of shapes {jax.tree.map(jnp.shape, statistics)}, "
                f"but model_state has {jax.tree.map(jnp.shape, self.statistics)}."
            )
        cast = [n if jnp.result_type(n) == o.dtype else jnp.asarray(n, o.dtype) for o, n in zip(old, new, strict=True)]
        return jax.tree.unflatten(structure, cast)


def class_numbers(labels: jax.Array) -> jax.Array:
    """Labels as `[batch]` integers: a row of probabilities stands for its largest entry."""
    return labels.astype(jnp.int32) if labels.ndim == 1 else jnp.argmax(labels, -1).astype(jnp.int32)


def _pair(value: Any) -> Any:
    return value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
