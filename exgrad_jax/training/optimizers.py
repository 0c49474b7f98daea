"""The built-in optimizers. Each takes the run's config and the schedule of its learning rate."""

import math
from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers

_USUAL_WEIGHT = 0.025  # a root mean square
_THINNEST_MATRIX = 16  # a shorter side leaves Muon few directions to even out


def sgd(config: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
    """As `torch.optim.SGD`, where the decay goes through the momentum."""
    return optax.chain(optax.add_decayed_weights(config.weight_decay), optax.sgd(schedule, config.momentum))


def adamw(config: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.adamw(schedule, weight_decay=config.weight_decay)


def scaled_adamw(config: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
    """AdamW whose step grows with a tensor's weights, once they are larger than is usual.

    Adam's step does not depend on their size, so it hardly moves large ones. Those of timm's resnet18.a1_in1k are ten
    times the usual.
    """
    return optax.chain(
        optax.scale_by_adam(),
        optax.scale_by_param_block_rms(_USUAL_WEIGHT),
        optax.scale(1 / _USUAL_WEIGHT),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(schedule),
    )


def muon(config: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for the other weights."""
    return optax.contrib.muon(
        schedule,
        beta=config.momentum,
        weight_decay=config.weight_decay,
        adam_weight_decay=config.weight_decay / 10,
        consistent_rms=0.2,  # about the size of Adam's step, so that one rate suits both
        muon_weight_dimension_numbers=lambda params: jax.tree.map(_as_matrix, params),
    )


def _as_matrix(weight: jax.Array) -> MuonDimensionNumbers | None:
    """One axis against all the others, or `None` for a vector or a thin matrix, such as a head for ten classes.

    A kernel's output channels come last in Flax and first in PyTorch. At its other end is the window, which is shorter.
    """
    if weight.ndim < 2:
        return None
    axis = 0 if weight.shape[0] > weight.shape[-1] else weight.ndim - 1
    others = tuple(other for other in range(weight.ndim) if other != axis)
    is_thin = min(weight.shape[axis], math.prod(weight.shape[other] for other in others)) < _THINNEST_MATRIX
    return None if is_thin else MuonDimensionNumbers(others, axis)


BUILT_IN = {"sgd": sgd, "adamw": adamw, "scaled-adamw": scaled_adamw, "muon": muon}
