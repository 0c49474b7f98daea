"""Linen modules as networks: their mode, their collections of variables and their random streams."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import flax
import jax
import jax.numpy as jnp
from flax import linen as nn

from exgrad_jax.imports import parameters_of
from exgrad_jax.method.modes import mode_arguments, mode_flags
from exgrad_jax.models.architectures import ConvNet
from exgrad_jax.models.network import Network, Weights, output_shapes, users_network
from exgrad_jax.models.randomness import fixed_key

_TRANSIENT_COLLECTIONS = ("intermediates", "cache", "perturbations")  # Linen's; each pass starts without them


class _NewStream(Exception):
    """A module asked for a random stream that it had not been given."""


def built_in(module: ConvNet, key: jax.Array, example: jax.Array) -> Network:
    def apply(weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None) -> Any:
        return _run_linen(module, weights, images, key is not None, key, dtype=dtype)

    variables = initialiser(module, key, example)
    return Network(lambda: _split(variables()), apply)


def from_linen(module: nn.Module, variables: Callable[[], Any], example: jax.Array, random: bool) -> Network:
    def weights() -> Weights:
        return _split(variables())

    @functools.cache
    def streams(training: bool) -> list[str]:
        return _streams(module, weights, example, training) if training or random else []

    def run(training: bool, weights: Weights, images: jax.Array, key: jax.Array | None) -> Any:
        key = fixed_key() if key is None else key
        rngs = {name: jax.random.fold_in(key, i) if i else key for i, name in enumerate(streams(training))}
        return _run_linen(module, weights, images, training, rngs)

    def forward(weights: Weights, images: jax.Array, key: jax.Array | None) -> Any:
        return run(key is not None, weights, images, key)

    # A collection that `sow` fills has other shapes after a pass on another number of images. Statistics do not.
    before = after = output_shapes(weights).statistics
    if set(before) - {"batch_stats"}:
        _, after = output_shapes(lambda: forward(weights(), jnp.repeat(example, 2, 0), fixed_key()))
    sown = [name for name in before if jax.tree.map(jnp.shape, before[name]) != jax.tree.map(jnp.shape, after[name])]
    return users_network(lambda: _split(variables(), sown), forward, lambda *arguments: run(False, *arguments)[0])


def _streams(module: nn.Module, weights: Callable[[], Weights], example: jax.Array, training: bool) -> list[str]:
    """The random streams that a module asks for in this mode.

    One key could stand in for them all, but nn.vmap and nn.scan would then repeat a draw that they are told to split.
    """
    streams = ["dropout"] if training else []  # a module may turn its dropout on only if it is given this one
    make_rng = flax.core.Scope.make_rng

    def watched(scope: flax.core.Scope, name: str = "params") -> Any:
        if name not in streams:
            raise _NewStream(name)
        return make_rng(scope, name)

    def attempt() -> Any:
        known = weights()
        # Linen has no list of a module's streams, and silently draws a missing one from "params" if it has that.
        with mock.patch.object(flax.core.Scope, "make_rng", watched):
            return _run_linen(module, known, example, training, dict.fromkeys(streams, fixed_key()))

    while True:
        try:
            output_shapes(attempt, training)
        except _NewStream as new:
            streams.append(new.args[0])
        else:
            return streams


def _in_mode(module: nn.Module, training: bool) -> tuple[nn.Module, dict[str, Any]]:
    """A Linen module with fields such as `train` set for this mode, and the arguments that its call needs for it."""
    call: Any = module.layers[0] if isinstance(module, nn.Sequential) else module  # it passes keywords to that layer
    arguments = mode_arguments(call, training)
    fields: dict[str, Any] = {
        name: value
        for name, value in mode_flags(training).items()
        if name not in arguments and isinstance(vars(module).get(name, ...), bool | None)
    }
    kinds = [parameter.kind for parameter in parameters_of(call).values()]
    if not arguments and not fields and inspect.Parameter.VAR_KEYWORD in kinds:
        arguments = {"train": training}
    return module.clone(**fields), arguments


def initialiser(module: nn.Module, key: jax.Array, example: jax.Array) -> Callable[[], Any]:
    module, arguments = _in_mode(module, training=False)
    # Under jit it is traced once, and the forward pass is dropped, since only its shapes matter.
    return functools.partial(jax.jit(lambda key: module.init(key, jnp.zeros_like(example), **arguments)), key)


def _split(variables: Any, sown: Sequence[str] = ()) -> Weights:
    variables, left_out = flax.core.unfreeze(variables), ("params", *_TRANSIENT_COLLECTIONS, *sown)
    return Weights(variables["params"], {name: value for name, value in variables.items() if name not in left_out})


def _run_linen(
    module: nn.Module, weights: Weights, images: jax.Array, training: bool, rngs: Any, **options: Any
) -> Any:
    module, arguments = _in_mode(module, training)
    variables = {"params": weights.params, **weights.statistics}
    mutable = [*_TRANSIENT_COLLECTIONS, *(weights.statistics if training else ())]
    logits, new = module.apply(variables, images, **arguments, **options, rngs=rngs, mutable=mutable)
    return logits, {name: flax.core.unfreeze(new.get(name, old)) for name, old in weights.statistics.items()}
