"""One functional form for every model: the built-in ones, and users' own in Linen or NNX."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from exgrad_jax.method.trees import Tree, is_float
from exgrad_jax.models.architectures import Classifier, Moments, make_plan


class Weights(NamedTuple):
    params: Tree
    statistics: Tree  # everything that a forward pass updates or only reads, such as BatchNorm's averages


class Apply(Protocol):
    def __call__(
        self, weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None
    ) -> tuple[jax.Array, Tree]:
        """The logits and new statistics. With a `key` the model is in training mode; `dtype` lowers its precision."""


class Network(NamedTuple):
    init: Callable[[], Weights]
    apply: Apply
    largest_activation: int = 0  # floats for one image, if the model is built in


def is_built_in(name: str) -> bool:
    return ":" not in name


def make_network(
    model: Any, classes: int, image_shape: tuple[int, ...], moments: Moments, seed: int, activation: str = "relu"
) -> Network:
    """`model` is a built-in name, "module:factory", a factory, or what a factory returns.

    A factory takes `(classes, image_shape, key)`. It returns an NNX module, a Linen module, or a Linen module and its
    variables.
    """
    key, example = jax.random.key(seed), jnp.zeros((2, *image_shape), jnp.float32)
    if isinstance(model, str) and is_built_in(model):
        return _built_in(Classifier(make_plan(model, image_shape), classes, moments, activation), key, example)
    if isinstance(model, str):
        model = _import_factory(model)
    if callable(model) and not isinstance(model, nn.Module | nnx.Module):
        model = model(classes, image_shape, key)
    match model:
        case nnx.Module():
            network = _from_nnx(model)
        case nn.Module():
            network = _from_linen(model, _linen_variables(model, key, example))
        case (nn.Module() as module, variables):
            network = _from_linen(module, lambda: variables)
        case _:
            raise ValueError(
                f"The model is a {type(model).__name__}, but must be an NNX module, a Linen module, or "
                "(Linen module, variables)."
            )
    try:
        logits, _ = jax.eval_shape(lambda: network.apply(network.init(), example))
    except TypeError as error:
        raise ValueError(
            f"The model cannot be called on images of shape {example.shape}: {error}. An NNX model takes (images), "
            "and a Linen model (images, train)."
        ) from error
    if getattr(logits, "shape", None) != (2, classes):
        raise ValueError(f"For 2 images the model gives {logits}, but the data needs logits of shape (2, {classes}).")
    return network


def _import_factory(name: str) -> Any:
    module, _, attribute = name.partition(":")
    # A console script, unlike `python -m`, does not look in the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"model={name} cannot be imported: {error}. The form is package.module:function.") from error


def _linen_variables(module: nn.Module, key: jax.Array, example: jax.Array) -> Callable[[], Any]:
    # Under jit it is traced once, and the forward pass is dropped, since only its shapes matter.
    return functools.partial(jax.jit(lambda key: module.init(key, jnp.zeros_like(example), train=False)), key)


def _split(variables: Any) -> Weights:
    return Weights(variables["params"], {name: value for name, value in variables.items() if name != "params"})


def _run_linen(module: nn.Module, weights: Weights, images: jax.Array, key: jax.Array | None, **options: Any) -> Any:
    variables = {"params": weights.params, **weights.statistics}
    if key is None:
        return module.apply(variables, images, train=False, **options), weights.statistics
    return module.apply(variables, images, train=True, **options, rngs=key, mutable=list(weights.statistics))


def _built_in(module: Classifier, key: jax.Array, example: jax.Array) -> Network:
    def apply(weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None) -> Any:
        return _run_linen(module, weights, images, key, dtype=dtype)

    variables = _linen_variables(module, key, example)
    return Network(lambda: _split(variables()), apply, module.plan.largest_activation(example.shape[1:]))


def _from_linen(module: nn.Module, variables: Callable[[], Any]) -> Network:
    def apply(weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None) -> Any:
        return _run_linen(module, weights._replace(params=_cast(weights.params, dtype)), _cast(images, dtype), key)

    return Network(lambda: _split(variables()), apply)


def _from_nnx(model: nnx.Module) -> Network:
    kinds = (nnx.Param, nnx.RngKey, nnx.RngCount, ...)
    graph, *parts = nnx.split(model, *kinds)
    params, keys, counts, statistics = nnx.as_pure(parts)

    def apply(weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None) -> Any:
        # The random streams start from the step's key, so they need no place in a checkpoint.
        streams, structure = jax.tree.flatten(keys)
        if key is not None:
            streams = [jax.random.split(jax.random.fold_in(key, i), old.shape) for i, old in enumerate(streams)]
        state = (_cast(weights.params, dtype), jax.tree.unflatten(structure, streams), counts, weights.statistics)
        merged = nnx.merge(graph, *state, copy=True)
        merged.eval() if key is None else merged.train()
        logits = merged(_cast(images, dtype))  # type: ignore[operator]
        return logits, nnx.as_pure(nnx.split(merged, *kinds)[-1])

    return Network(lambda: Weights(params, statistics), apply)


def _cast(tree: Tree, dtype: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if dtype and is_float(leaf) else leaf, tree)
