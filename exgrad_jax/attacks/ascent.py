"""APGD that does not stop at a success, and gives each image's point of highest loss.

A success is not the end where another model is to judge the point, or the same model with other noise.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from exgrad_jax.attacks import apgd
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.classifier import CompiledModel, batches
from exgrad_jax.attacks.losses import Loss, cross_entropy
from exgrad_jax.attacks.scheduler import Finished, make_batch
from exgrad_jax.attacks.threat import Threat

type Draws = Sequence[tuple[np.ndarray, ...]]  # the further arguments of each pass that a gradient is the mean of


def transfer(source: Attacker, target: Attacker, indices: np.ndarray) -> Iterator[Finished]:
    """`target`'s verdicts on the images that APGD-CE finds against `source`. Both have the same images and labels."""

    def attack(group: np.ndarray) -> Finished:
        images, key = target.read(group), source.key_of("transfer")
        found = highest_loss(source, source.model, group, images, cross_entropy, key)
        broken = target.confirm(group, found, images)
        return Finished(group, broken, np.where(broken[:, None, None, None], found, images))

    return in_lanes(source, attack, indices)


def highest_loss(
    attacker: Attacker,
    model: CompiledModel,
    indices: np.ndarray,
    images: np.ndarray,
    loss: Loss,
    key: jax.Array,
    next_draws: Callable[[], Draws] = lambda: [()],
) -> np.ndarray:
    """For one batch at most, under the threat and budget of `attacker`. `next_draws` is called at each step."""
    rows = np.resize(np.arange(len(indices)), model.batch_size)
    labels, steps = attacker.labels[indices[rows]], attacker.budget.apgd_steps
    batch = make_batch(images[rows], labels, labels, key, np.zeros_like(labels), indices[rows].astype(np.int32))
    state = _start(attacker.threat, batch.key, batch.image)
    for step in range(steps + 1):
        outputs = (model.evaluate(state.point, labels, labels, loss, *draw) for draw in next_draws())
        total = functools.reduce(_add, ((output.loss, output.gradient) for output in outputs))
        # APGD only compares losses and takes the gradient's direction, so sums serve as well as means.
        state = jax.block_until_ready(
            _update(attacker.threat, steps, batch.image, state, *total, np.full_like(labels, step))
        )
    return np.asarray(state.best.point)[: len(indices)]


def in_lanes[T](attacker: Attacker, work: Callable[[np.ndarray], T], indices: np.ndarray) -> Iterator[T]:
    """`work` on each batch of `indices`, as many at once as `attacker` has lanes."""
    groups, device = batches(indices, attacker.model.batch_size), jax.default_device.value

    def on_device(group: np.ndarray) -> T:
        with jax.default_device(device):
            return work(group)

    with ThreadPoolExecutor(attacker.lanes) as threads:
        for first in range(0, len(groups), attacker.lanes):
            yield from threads.map(on_device, groups[first : first + attacker.lanes])


@functools.partial(jax.jit, static_argnums=0)
def _start(threat: Threat, keys: jax.Array, images: jax.Array) -> apgd.State:
    return apgd.initial_state(threat, threat.sample_surface(keys, images))


_update = jax.jit(apgd.update, static_argnums=(0, 1))
_add = jax.jit(lambda a, b: (a[0] + b[0], a[1] + b[1]))
