"""One functional form for every model: the built-in ones, and users' own in Linen, NNX or PyTorch."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import flax
import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from exgrad_jax.backend import with_products_in
from exgrad_jax.imports import TIMM, import_object, is_built_in, is_pytorch, parameters_of
from exgrad_jax.method.modes import mode_arguments, mode_flags
from exgrad_jax.method.nnx import is_transient, run_model, set_mode
from exgrad_jax.method.trees import Tree, is_float, widen
from exgrad_jax.models.architectures import ConvNet, Moments, make_plan
from exgrad_jax.models.randomness import IF_MEANT, fixed_key

_TRANSIENT_COLLECTIONS = ("intermediates", "cache", "perturbations")  # Linen's; each pass starts without them
_FLAX = nn.Module, nnx.Module
_FORMS = (
    "A model is an NNX module, a Linen module, (Linen module, variables), a PyTorch module, or a "
    "factory(classes, image_shape, key) that returns one of those."
)


class WrongClasses(ValueError):
    """A model's logits do not have the shape that the data needs."""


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
        return _built_in(ConvNet(make_plan(model, image_shape), classes, moments, activation), key, example)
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
            network = _from_linen(model, _initialiser(model, key, example), example, random)
        case (nn.Module() as module, {"params": _} as variables):
            network = _from_linen(module, lambda: variables, example, random)
        case (nn.Module(), _):
            raise ValueError("The Linen module's variables have no 'params'. Pass all of them: {'params': ..., ...}.")
        case _:
            raise ValueError(f"The model is a {type(model).__name__}. {_FORMS}")
    if checked:
        logits, _ = _shapes(lambda: network.apply(network.init(), example))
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


def _built_in(module: ConvNet, key: jax.Array, example: jax.Array) -> Network:
    def apply(weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None) -> Any:
        return _run_linen(module, weights, images, key is not None, key, dtype=dtype)

    variables = _initialiser(module, key, example)
    return Network(lambda: _split(variables()), apply)


def _from_linen(module: nn.Module, variables: Callable[[], Any], example: jax.Array, random: bool) -> Network:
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
    before = after = _shapes(weights).statistics
    if set(before) - {"batch_stats"}:
        _, after = _shapes(lambda: forward(weights(), jnp.repeat(example, 2, 0), fixed_key()))
    sown = [name for name in before if jax.tree.map(jnp.shape, before[name]) != jax.tree.map(jnp.shape, after[name])]
    return _users_network(lambda: _split(variables(), sown), forward, lambda *arguments: run(False, *arguments)[0])


def _streams(module: nn.Module, weights: Callable[[], Weights], example: jax.Array, training: bool) -> list[str]:
    """The random streams that a module asks for in this mode. Linen names them only in its errors.

    One key could stand in for them all, but nn.vmap and nn.scan would then repeat a draw that they are told to split.
    """
    streams = ["dropout"] if training else []  # a module may turn its dropout on only if it is given this one

    def attempt() -> Any:
        return _run_linen(module, weights(), example, training, dict.fromkeys(streams, fixed_key()))

    while True:
        try:
            _shapes(attempt, training)
        except ValueError as error:
            missing = re.search(r'needs PRNG for "(.*?)"', str(error))
            if not missing or missing[1] in streams:
                raise
            streams.append(missing[1])
        else:
            return streams


def _from_nnx(model: nnx.Module) -> Network:
    graph, *parts = nnx.split(model, nnx.Param, nnx.RngKey, nnx.Any(nnx.RngCount, is_transient), ...)
    params, keys, constants, statistics = nnx.as_pure(parts)

    def run(weights: Weights, images: jax.Array, key: jax.Array | None, training: bool) -> Any:
        # The random streams start from the step's key, so they need no place in a checkpoint.
        streams, structure = jax.tree.flatten(keys)
        if key is not None:
            streams = [jax.random.split(jax.random.fold_in(key, i), old.shape) for i, old in enumerate(streams)]
        merged = nnx.merge(graph, *weights, jax.tree.unflatten(structure, streams), constants, copy=True)
        set_mode(merged, training)
        return run_model(merged, images, parts[-1], training)

    return _users_network(
        lambda: Weights(params, statistics),
        lambda weights, images, key: run(weights, images, key, training=key is not None),
        lambda weights, images, key: run(weights, images, key, training=False)[0],
    )


def _from_pytorch(
    module: Any, image_shape: tuple[int, ...], moments: Moments | None, checked: bool, random: bool
) -> Network:
    from exgrad_jax.models.pytorch.module import Translation

    translation = Translation(module, image_shape, moments, checked, random=random)
    network = _users_network(lambda: Weights(translation.params, translation.buffers), translation, translation.sample)
    return dataclasses.replace(network, state_dict=translation.state_dict, frozen=translation.frozen)


def _users_network(weights: Callable[[], Weights], forward: Callable[..., Any], sample: Callable[..., Any]) -> Network:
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


def _shapes(function: Callable[[], Any], training: bool = False) -> Any:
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


def _initialiser(module: nn.Module, key: jax.Array, example: jax.Array) -> Callable[[], Any]:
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
