"""The built-in optimizers. Each takes the run's config and the schedule of its learning rate."""

from typing import Any

import optax

from exgrad_jax.training.muon import muon

_USUAL_WEIGHT = 0.025  # a root mean square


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


BUILT_IN = {"sgd": sgd, "adamw": adamw, "scaled-adamw": scaled_adamw, "muon": muon}
