"""Makes a network of whatever names a model: a built-in one, or the user's own in Linen, NNX or PyTorch."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from exgrad_jax.imports import TIMM, import_object, is_built_in, is_pytorch, parameters_of
from exgrad_jax.method.nnx import is_transient, run_model, set_mode
from exgrad_jax.models import linen
from exgrad_jax.models.architectures import ConvNet, Moments, make_plan
from exgrad_jax.models.network import Network, Weights, output_shapes, users_network

_FLAX = nn.Module, nnx.Module
_FORMS = (
    "A model is an NNX module, a Linen module, (Linen module, variables), a PyTorch module, or a "
    "factory(classes, image_shape, key) that returns one of those."
)


class WrongClasses(ValueError):
    """A model's logits do not have the shape that the data needs."""


def make_network(
    model: Any,
    classes: int,
    image_shape: tuple[int, ...],
    moments: Moments,
    seed: int,
    activation: str = "relu",
    *,
    pretrained: bool = True,
    checked: bool = True,
    random: bool = False,
) -> Network:
    """`model` is a built-in name, "timm:NAME", "module:factory", a factory, or what a factory returns.

    A factory takes `(classes, image_shape, key)`. It returns an NNX module, a Linen module, a Linen module and its
    variables, or a PyTorch module.

    Args:
        pretrained: Whether timm's weights are wanted. A run's own need no download.
        checked: Whether to try the model out. A caller that has done so on another copy can spare the time.
        random: Whether a Linen or PyTorch model may be random in evaluation mode. See `Network.sample`.
    """
    key, example = jax.random.key(seed), jnp.zeros((2, *image_shape), jnp.float32)
    if isinstance(model, str) and is_built_in(model):
        return linen.built_in(ConvNet(make_plan(model, image_shape), classes, moments, activation), key, example)
    normalisation = None
    if isinstance(model, str) and model.startswith(TIMM):
        source = open_timm(model)
        normalisation, model = source.moments, _seeded(key, lambda: source.module(classes, image_shape, pretrained))
    elif isinstance(model, str):
        model = import_object("--model", model)
    if isinstance(model, type) or (callable(model) and not (isinstance(model, _FLAX) or is_pytorch(model))):
        model = _seeded(key, functools.partial(_call_factory, model, classes, image_shape, key))
    match model:
        case _ if is_pytorch(model):
            network = _from_pytorch(model, image_shape, normalisation, checked, random)
        case nnx.Module():
            network = _from_nnx(model)
        case nn.Module():
            network = linen.from_linen(model, linen.initialiser(model, key, example), example, random)
        case (nn.Module() as module, {"params": _} as variables):
            network = linen.from_linen(module, lambda: variables, example, random)
        case (nn.Module(), _):
            raise ValueError("The Linen module's variables have no 'params'. Pass all of them: {'params': ..., ...}.")
        case _:
            raise ValueError(f"The model is a {type(model).__name__}. {_FORMS}")
    if checked:
        logits, _ = output_shapes(lambda: network.apply(network.init(), example))
        if (shape := getattr(logits, "shape", logits)) != (2, classes):
            raise WrongClasses(
                f"For 2 images the model gives {shape}, but the data needs logits of shape (2, {classes})."
            )
    return network


@functools.cache
def open_timm(model: str) -> Any:
    from exgrad_jax.models.pytorch.pretrained import Pretrained

    return Pretrained(model.removeprefix(TIMM))


def model_name(model: Any) -> str:
    """The name of a model's class or factory, for anything that `make_network` takes."""
    if isinstance(model, str):
        return model.rpartition(":")[-1]
    if isinstance(model, tuple | list) and model:
        return model_name(model[0])
    if isinstance(model, functools.partial):
        return model_name(model.func)
    return getattr(model, "__name__", type(model).__name__)


def _seeded(key: jax.Array, build: Callable[[], Any]) -> Any:
    """PyTorch draws initial weights from a global generator, which the run's seed must decide too."""
    if "torch" not in sys.modules and not is_pytorch(model := build()):  # a factory may be the first to import it
        return model
    from exgrad_jax.models.pytorch.module import seeded

    return seeded(key, build)


def _call_factory(factory: Any, *arguments: Any) -> Any:
    name, parameters = model_name(factory), parameters_of(factory)
    required = [parameter for parameter in parameters.values() if parameter.default is parameter.empty]
    is_linen_class = isinstance(factory, type) and issubclass(factory, nn.Module)
    if is_linen_class and len(required) != len(arguments) and "image_shape" not in parameters:
        # Its fields would take the arguments without complaint, whatever they mean.
        raise ValueError(f"{name} is a Linen class, but an instance is needed, such as {name}(...). {_FORMS}")
    by_position = [one for one in parameters.values() if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    if not any(one in by_position or one.kind == one.VAR_POSITIONAL for one in required) and (
        len(by_position) < len(arguments) or (is_pytorch(factory) and "image_shape" not in parameters)
    ):
        arguments = ()  # it builds one fixed model, such as a published checkpoint
    try:
        return factory(*arguments)
    except OSError as error:
        raise OSError(f"The model's factory, {name}, failed: {error}") from error
    except (TypeError, AttributeError) as error:
        hint = ""
        if len(required) == 1 and not isinstance(factory, type):
            hint = (
                " A function from images to logits, such as load_model gives, has no weights to train. To start from "
                "another run's weights, use --init=RUN, or Config(init=RUN) in Python."
            )
        raise ValueError(
            f"The model cannot be called as a factory, with (classes, image_shape, key): {error}. {_FORMS}{hint}"
        ) from error


def _from_nnx(model: nnx.Module) -> Network:
    graph, *parts = nnx.split(model, nnx.Param, nnx.RngKey, nnx.Any(nnx.RngCount, is_transient), ...)
    params, keys, constants, statistics = nnx.as_pure(parts)

    def run(weights: Weights, images: jax.Array, key: Any, training: bool, read: nnx.State = parts[-1]) -> Any:
        # The random streams start from the step's key, so they need no place in a checkpoint.
        streams, structure = jax.tree.flatten(keys)
        if key is not None:
            streams = [jax.random.split(jax.random.fold_in(key, i), old.shape) for i, old in enumerate(streams)]
        merged = nnx.merge(graph, *weights, jax.tree.unflatten(structure, streams), constants, copy=True)
        set_mode(merged, training)
        return run_model(merged, images, read, training)

    network = users_network(
        lambda: Weights(params, statistics),
        lambda weights, images, key: run(weights, images, key, training=key is not None),
        lambda weights, images, key: run(weights, images, key, training=False)[0],
    )
    return dataclasses.replace(
        network, written_params=lambda weights, images, key: run(weights, images, key, True, read=parts[0])[1]
    )


def _from_pytorch(
    module: Any, image_shape: tuple[int, ...], moments: Moments | None, checked: bool, random: bool
) -> Network:
    from exgrad_jax.models.pytorch.module import Translation

    translation = Translation(module, image_shape, moments, checked, random=random)
    network = users_network(lambda: Weights(translation.params, translation.buffers), translation, translation.sample)
    return dataclasses.replace(network, state_dict=translation.state_dict, frozen=translation.frozen)
