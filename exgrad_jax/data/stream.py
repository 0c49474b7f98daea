"""Training batches, decoded ahead of the step. Batch k is a pure function of the seed and k."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

import numpy as np

from exgrad_jax.data.crops import DRAWS
from exgrad_jax.data.dataset import Split, default_workers
from exgrad_jax.data.extra import Extra

Batch = tuple[np.ndarray, np.ndarray]


@contextlib.contextmanager
def stream_batches(
    split: Split,
    *,
    batch_size: int,
    seed: int,
    first_step: int,
    resized_crop: bool,
    rows: slice = slice(None),
    workers: int | None = None,
) -> Iterator[Iterator[Batch]]:
    """An endless iterator of uint8 images and int32 labels: these `rows` of each batch from `first_step` on.

    An epoch is `len(split) // batch_size` batches of a new shuffle. `resized_crop` acts on streamed files only;
    `augment` does the same for images in memory. The workers are threads, since Pillow decodes without the GIL.
    Unlike worker processes, they survive signals, end with the program, and do not import the user's script again.
    """
    if not 1 <= batch_size <= len(split):
        raise ValueError(f"--batch-size={batch_size} must be from 1 to the {len(split):,} training images.")
    workers = default_workers() if workers is None else workers
    if workers < 0:
        raise ValueError(f"--workers={workers} is negative. Give 0 to decode in the main thread, or more.")

    @functools.lru_cache(maxsize=2)
    def shuffled(epoch: int) -> np.ndarray:
        return _random(seed, 0, epoch).permutation(len(split))

    def load(step: int) -> Batch:
        epoch, place = divmod(step, len(split) // batch_size)
        batch = split.take(shuffled(epoch)[place * batch_size : (place + 1) * batch_size][rows])
        if isinstance(batch.store, np.ndarray):
            return batch.store, batch.labels
        draws = _random(seed, 1, step).random_sample((batch_size, DRAWS))[rows] if resized_crop else None
        return batch.store.decode(draws), batch.labels

    with _ahead(load, first_step, workers) as batches:
        yield batches


def stream_extra(
    extra: Extra, places: np.ndarray, *, seed: int, first_step: int, rows: slice, workers: int | None = None
) -> contextlib.AbstractContextManager[Iterator[Batch]]:
    """These `rows` of batches that hold images drawn from `extra` where `places` is true, and zeros elsewhere."""
    own = places[rows]

    def load(step: int) -> Batch:
        drawn = _random(seed, 2, step).randint(len(extra), size=len(places))[rows][own]
        pixels, labels = np.zeros((len(own), *extra.image_shape), np.uint8), np.zeros(len(own), np.int32)
        if len(drawn):
            pixels[own], labels[own] = extra.images(drawn), extra.labels[drawn]
        return pixels, labels

    return _ahead(load, first_step, default_workers() if workers is None else workers)


def _ahead(load: Callable[[int], Batch], first_step: int, workers: int) -> contextlib.closing:
    import grain

    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=workers + 2 if workers else 0)
    return contextlib.closing(iter(grain.MapDataset.range(first_step, sys.maxsize).map(load).to_iter_dataset(options)))


def _random(seed: int, purpose: int, number: int) -> np.random.RandomState:
    return np.random.RandomState([*divmod(seed % 2**64, 2**32), purpose, number])
