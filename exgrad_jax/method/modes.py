"""The names by which models are told whether they are training."""

from collections.abc import Callable
from typing import Any

from exgrad_jax.imports import parameters_of


def mode_flags(training: bool) -> dict[str, bool]:
    """Each usual name of an argument or attribute that sets the mode, with its value in this mode."""
    on_in_training = ("train", "training", "is_train", "is_training")
    on_in_evaluation = ("deterministic", "use_running_average", "inference")
    return dict.fromkeys(on_in_training, training) | dict.fromkeys(on_in_evaluation, not training)


def mode_arguments(call: Callable[..., Any], training: bool) -> dict[str, bool]:
    """Those of the `mode_flags` that a model's `__call__` names."""
    parameters = parameters_of(call)
    return {name: value for name, value in mode_flags(training).items() if name in parameters}
