"""N-FGSM (de Jorge et al., 2022), a training attack of one step: x <- x + noise + step_size * direction(grad loss).

With one step inside the ball, a model can learn to fool that step alone, and lose its robustness within an epoch. The
noise here has twice the ball's radius and nothing is projected back, which prevents that. So the result lies outside
the ball, and must never be used to measure accuracy.
"""

import jax

from exgrad_jax.attacks import norms
from exgrad_jax.attacks.pgd import PGD, LossOfInputs
from exgrad_jax.attacks.threat import Threat

_NOISE = 2  # times epsilon


def first_point(images: jax.Array, key: jax.Array, threat: Threat) -> jax.Array:
    noise = norms.load(threat.norm).sample_ball(key, images, _NOISE * threat.epsilon)
    return threat.clip(images + noise, images)


def maximise(loss: LossOfInputs, start: jax.Array, threat: Threat, step_size: float | None = None) -> jax.Array:
    """The step from `first_point`, by default of length epsilon. It costs one forward and one backward pass."""
    size = threat.epsilon if step_size is None else step_size
    # The ball is as large as the step and centred on its start, so only the range of the pixels binds.
    return PGD(size, steps=1, norm=threat.norm, bounds=threat.bounds).iterate(loss, start, start)
