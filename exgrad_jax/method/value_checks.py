"""Checks on the values of arrays. They cannot raise under `jit`, so each gives an error code that is read later."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.attacks.threat import Bounds
from exgrad_jax.method.replicas import Replicas
from exgrad_jax.method.trees import Tree, combine, inner, norm, widen

ErrorCode = jax.Array  # float32 [5]: the key of a message (0 for no error), and the numbers that the message quotes

_MESSAGES = {
    1: "inputs range from {0:g} to {1:g}, far outside the attack's bounds [{2:g}, {3:g}]. Pass pixels on the scale of "
    "epsilon (divide bytes by 255), and normalise inside loss_fn.",
    2: "labels range from {0:g} to {1:g}, but the logits have {2:g} classes, numbered from 0.",
    3: "labels given as rows must be probabilities, but their least entry is {0:g} and a row's sum is {1:g} from 1.",
    4: "grads is not loss_fn's own gradient on the clean inputs: its norm is {0:g} where {1:g} is expected, and the "
    "two are {2:g} apart. Put exgrad_transform first in the chain, with clipping, weight decay and MultiSteps after "
    "it, and do not scale the loss or add to it outside loss_fn. Passing NO_GRADS is fine too.",
    5: "radius={0:g} is too small for these coefficients; it must be at least {1:g}.",
}


def no_error() -> ErrorCode:
    return jnp.zeros(5, jnp.float32)


def first(errors: Sequence[ErrorCode]) -> ErrorCode:
    return functools.reduce(lambda earlier, later: jnp.where(earlier[0] > 0, earlier, later), errors)


def message(error: ErrorCode) -> str | None:
    """What went wrong; `None` if nothing did, or if the code is still being traced."""
    if isinstance(error, jax.core.Tracer) or not isinstance(error, jax.Array | np.ndarray) or error.shape[-1:] != (5,):
        return None
    for kind, *numbers in np.asarray(error).reshape(-1, 5):  # a row for each replica or step, after pmap or scan
        if kind in _MESSAGES:
            return _MESSAGES[kind].format(*numbers)
    return None


def raise_if_known(error: ErrorCode) -> None:
    if text := message(error):
        raise ValueError(text)


def check_scale(inputs: jax.Array, bounds: Bounds | None, replicas: Replicas) -> ErrorCode:
    """Finds images that are normalised or in 0-255. It allows a quarter of the range for the overshoot of resizing."""
    low, high = bounds or (-np.inf, np.inf)
    least, most = _range(inputs, replicas)
    slack = (high - low) / 4
    return _unless((least >= low - slack) & (most <= high + slack), 1, least, most, low, high)


def check_labels(labels: jax.Array, classes: int, replicas: Replicas) -> ErrorCode:
    least, most = _range(labels, replicas)
    if labels.ndim == 1:
        return _unless((least >= 0) & (most < classes), 2, least, most, classes)
    excess = replicas.max(jnp.max(jnp.abs(jnp.sum(widen(labels), -1) - 1)))
    return _unless((least >= 0) & (excess <= 0.02), 3, least, excess)


def check_radius(radius: float, reach: jax.Array | float, centre: np.ndarray) -> ErrorCode:
    """Checks a radius that is traced, as under `optax.inject_hyperparams`, and so could not be checked earlier."""
    return _unless(jnp.isfinite(reach), 5, radius, float(np.linalg.norm(centre)))


def check_grads(grads: Tree, clean: Tree, params: Tree, *, coarse: bool, replicas: Replicas) -> ErrorCode:
    """Finds a gradient that an earlier link of the chain has changed. The change would be dropped silently."""
    grads = jax.tree.unflatten(jax.tree.structure(clean), jax.tree.leaves(replicas.mean(grads)))
    given, expected = norm(grads), norm(clean)
    if replicas.count > 1:
        # Under shard_map, jax.grad has already summed over the replicas.
        summed = given > expected * replicas.count**0.5
        grads = combine([jnp.where(summed, 1 / replicas.count, 1)], [grads])
    difference = combine([1, -1], [grads, clean])
    apart = norm(difference)
    # The tolerance leaves room for a gradient that was compiled apart from ours. Weight decay is smaller than
    # that, but unlike rounding it points along the weights.
    close = apart <= (0.1 if coarse else 0.01) * expected + 1e-6
    decayed = (apart > 1e-5 * expected + 1e-6) & (jnp.abs(inner(difference, params)) > 0.7 * apart * norm(params))
    return _unless((close & ~decayed) | ~jnp.isfinite(expected), 4, given, expected, apart)


def _range(values: jax.Array, replicas: Replicas) -> tuple[jax.Array, jax.Array]:
    values = widen(values)
    return -replicas.max(-jnp.min(values)), replicas.max(jnp.max(values))


def _unless(fine: jax.Array, kind: int, *numbers: jax.Array | float) -> ErrorCode:
    return jnp.where(fine, 0, jnp.array([kind, *numbers, *[0] * (4 - len(numbers))], jnp.float32))
