"""Batches for the step. Batch number k depends on the seed alone, so a resumed run sees what an unbroken one does."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.backend.devices import Devices
from exgrad_jax.data.augment import augment
from exgrad_jax.data.dataset import Split
from exgrad_jax.data.extra import Extra
from exgrad_jax.data.stream import stream_batches, stream_extra
from exgrad_jax.runs.config import Config

Batch = tuple[jax.Array, jax.Array]
Batches = Iterator[Batch]


def device_augmentations(config: Config, split: Split) -> tuple[str, ...]:
    """The augmentations that the step applies. A streamed file is cropped earlier, at its full size."""
    return tuple(kind for kind in config.augmentations if split.pixels is not None or kind != "resized-crop")


def extra_places(config: Config, batch_size: int) -> np.ndarray:
    """Which rows of a batch are extra images: one at least, and spread evenly, so that the hosts read as many each."""
    count = max(1, round((config.extra_ratio or 0) * batch_size))
    return np.diff(np.arange(batch_size + 1) * count // batch_size) > 0


@contextlib.contextmanager
def feed(
    config: Config, split: Split, extra: Extra | None, batch_size: int, first_step: int, devices: Devices
) -> Iterator[Batches]:
    """Endless batches of bytes and labels on the devices. An epoch leaves out the remainder of its shuffled order."""
    with _own(config, split, batch_size, first_step, devices) as batches:
        if extra is None:
            yield batches
            return
        places, rows = extra_places(config, batch_size), devices.own_rows(batch_size)
        missed = tuple(set(config.augmentations) - set(device_augmentations(config, split)))

        @functools.partial(jax.jit, out_shardings=devices.split)
        def mix(step: int, own: Batch, more: Batch) -> Batch:
            pixels = augment(_key(config.seed, 3, step), more[0], missed)
            return jnp.where(places[:, None, None, None], pixels, own[0]), jnp.where(places, more[1], own[1])

        drawing = stream_extra(
            extra, places, seed=config.seed, first_step=first_step, rows=rows, workers=config.workers
        )
        with drawing as drawn:
            yield map(mix, itertools.count(first_step), batches, map(devices.put_rows, drawn))


def _key(seed: int, purpose: int, number: int) -> jax.Array:
    """Attack keys are folded in from the step number, so numbers near 2**32 cannot collide with them."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2**32 - purpose), number)


@contextlib.contextmanager
def _own(config: Config, split: Split, batch_size: int, first_step: int, devices: Devices) -> Iterator[Batches]:
    if split.pixels is not None:
        yield map(
            devices.put_rows, _from_memory(split, batch_size, config.seed, first_step, devices.own_rows(batch_size))
        )
        return
    with stream_batches(
        split,
        batch_size=batch_size,
        seed=config.seed,
        first_step=first_step,
        resized_crop="resized-crop" in config.augmentations,
        rows=devices.own_rows(batch_size),
        workers=config.workers,
    ) as batches:
        yield map(devices.put_rows, batches)


def _from_memory(split: Split, batch_size: int, seed: int, first_step: int, rows: slice) -> Iterator[Any]:
    """The images stay on the host. A copy on each device would save no time, and could fill its memory."""
    steps = len(split) // batch_size

    @jax.jit
    def shuffle(epoch: int) -> jax.Array:
        return jax.random.permutation(_key(seed, 2, epoch), len(split))

    for epoch in itertools.count(first_step // steps):
        order = np.asarray(shuffle(epoch))[: steps * batch_size].reshape(steps, batch_size)
        for chosen in order[max(first_step - epoch * steps, 0) :, rows]:
            yield split.images(chosen), split.labels[chosen]
