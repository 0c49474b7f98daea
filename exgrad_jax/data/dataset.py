"""A data set: three labelled splits, each held in memory or decoded on demand."""

import dataclasses
import hashlib
import os
from typing import Protocol

import numpy as np

_MOMENT_SAMPLE = 512
_MOST_WORKERS = 16


def default_workers() -> int:
    """A thread for each core that this process may use, which under a scheduler is not each of the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


class Streamed(Protocol):
    """Images that are decoded when asked for. Indexing selects some of them and decodes nothing."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, indices: np.ndarray) -> "Streamed": ...

    def decode(self, draws: np.ndarray | None = None, threads: int = 0) -> np.ndarray:
        """All of them as uint8: centre crops, or the random resized crops that the rows of `draws` determine."""

    def identity(self) -> bytes:
        """What tells these images from others, found without decoding them."""


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Images, uint8 `[N, H, W, C]`, with their int32 class numbers."""

    store: np.ndarray | Streamed
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def pixels(self) -> np.ndarray | None:
        """The whole array, or None if the images are streamed."""
        return self.store if isinstance(self.store, np.ndarray) else None

    def images(self, indices: np.ndarray) -> np.ndarray:
        """The view for evaluation, with no randomness: streamed files are resized and cropped at the centre."""
        chosen = self.store[indices]
        return chosen if isinstance(chosen, np.ndarray) else chosen.decode(threads=default_workers())

    def take(self, indices: np.ndarray) -> "Split":
        return Split(self.store[indices], self.labels[indices])

    def fingerprint(self) -> str:
        """A short hash of the images and labels, in their order."""
        digest = hashlib.sha256(repr(self.store.shape).encode() + self.labels.astype("<i4").tobytes())
        store = self.store
        digest.update(np.ascontiguousarray(store).data if isinstance(store, np.ndarray) else store.identity())
        return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """`val` chooses checkpoints and `test` is reported; `split_rule` says where the three parts came from."""

    name: str
    classes: tuple[str, ...]
    train: Split
    val: Split
    test: Split
    split_rule: str = "The training, validation and test images are used as given."

    @property
    def image_shape(self) -> tuple[int, int, int]:
        _, height, width, channels = self.train.store.shape
        return height, width, channels

    def fingerprint(self) -> dict[str, str]:
        return {"train": self.train.fingerprint(), "val": self.val.fingerprint(), "test": self.test.fingerprint()}

    def channel_moments(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Mean and deviation of each channel of the training images in [0, 1]; a constant channel's deviation is 1."""
        height, width, channels = self.image_shape
        count = len(self.train) if self.train.pixels is not None else min(len(self.train), _MOMENT_SAMPLE)
        chunk = max(1, 2**20 // (height * width))
        # Integer sums are exact, so that every machine normalises alike.
        sums, squares = np.zeros((2, channels), object)
        for start in range(0, count, chunk):
            images = self.train.images(np.arange(start, min(start + chunk, count)))
            planes = np.ascontiguousarray(images.reshape(-1, channels).T, np.uint16)
            sums += planes.sum(1, np.int64).astype(object)
            squares += (planes * planes).sum(1, np.int64).astype(object)
        n = count * height * width
        deviations = ((n * square - total**2) ** 0.5 / (255 * n) for total, square in zip(sums, squares, strict=True))
        return tuple(total / (255 * n) for total in sums), tuple(deviation or 1.0 for deviation in deviations)
