"""Batches for the step. Batch number k depends on the seed alone, so a resumed run sees what an unbroken one does."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from exgrad_jax.data.dataset import Split
from exgrad_jax.training.config import Config
from exgrad_jax.training.devices import Devices

Batches = Iterator[tuple[jax.Array, jax.Array]]


def device_augmentations(config: Config, split: Split) -> tuple[str, ...]:
    """Those left to the step. A streamed file is cropped as it is decoded, while it still has its full size."""
    return tuple(kind for kind in config.augmentations if split.pixels is not None or kind != "resized-crop")


@contextlib.contextmanager
def feed(config: Config, split: Split, batch_size: int, first_step: int, devices: Devices) -> Iterator[Batches]:
    """Endless batches of bytes and labels on the devices. An epoch leaves out the remainder of its shuffled order."""
    if split.pixels is not None:
        yield _from_device(split, batch_size, config.seed, first_step, devices)
        return
    from exgrad_jax.data.stream import stream_batches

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


def _from_device(split: Split, batch_size: int, seed: int, first_step: int, devices: Devices) -> Batches:
    # As rows: an accelerator would pad an axis of three channels to many times its size.
    rows, labels = devices.put_copies((split.store.reshape(len(split), -1), split.labels))  # type: ignore[union-attr]
    steps = len(split) // batch_size

    @functools.partial(jax.jit, out_shardings=devices.copied)
    def shuffle(epoch: int) -> jax.Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2**32 - 2), epoch)
        return jax.random.permutation(key, len(split))[: steps * batch_size].reshape(steps, batch_size)

    @functools.partial(jax.jit, out_shardings=devices.split)
    def take(rows: jax.Array, labels: jax.Array, order: jax.Array, step: int) -> tuple[jax.Array, jax.Array]:
        chosen = order[step]
        return jnp.reshape(rows[chosen], (batch_size, *split.store.shape[1:])), labels[chosen]

    for epoch in itertools.count(first_step // steps):
        order = shuffle(epoch)
        for step in range(max(first_step - epoch * steps, 0), steps):
            yield take(rows, labels, order, step)
