"""The method, optimizer and attack of a run: built in, named as `module:name`, or passed as objects."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import optax

from exgrad_jax.imports import import_object, is_built_in
from exgrad_jax.method import methods
from exgrad_jax.method.definition import Method
from exgrad_jax.method.transform import Attack
from exgrad_jax.runs import defaults
from exgrad_jax.runs.config import SETTINGS, Config
from exgrad_jax.training import optimizers

MakeOptimizer = Callable[[optax.Schedule], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Components:
    config: Config  # with its defaults filled in
    method: Method  # with the config's settings in its loss and its coefficients
    optimizer: MakeOptimizer
    attack: Attack | None  # the user's own


def assemble(config: Config, method: Any = None, optimizer: Any = None, attack: Any = None) -> Components:
    """What is not passed comes from the config."""
    method = methods.load(config.method) if method is None else method
    if not isinstance(method, Method):
        raise ValueError(f"method is a {type(method).__name__}, but must be a Method, as in Method('ours', loss=...).")
    if unknown := set(method.options) - SETTINGS.keys():
        raise ValueError(f"The option {min(unknown)!r} is no setting of Config. Bind it with functools.partial.")
    config = config.resolved(method)
    loss = functools.partial(method.loss, **{name: getattr(config, name) for name in method.options})
    method = dataclasses.replace(method, loss=loss, coefficients=defaults.coefficients(vars(config), method))

    if optimizer is None and is_built_in(config.optimizer):
        optimizer = functools.partial(optimizers.BUILT_IN[config.optimizer], config)
    elif optimizer is None:
        optimizer = import_object("--optimizer", config.optimizer)
    if attack is None and not is_built_in(config.attack):
        attack = import_object("--attack", config.attack)
    return Components(config, method, optimizer, attack)
