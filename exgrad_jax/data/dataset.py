"""A data set: three labelled splits, each held in memory or decoded on demand."""

import dataclasses
import functools
import hashlib
import os
from typing import Protocol

import numpy as np

# The version of the rules by which a source becomes a data set. A run stores it, to find the same splits again.
# Rules 1 are those of version 0.3.1: folders sort as text, samples are class-balanced, and a streamed file is
# identified by its name and size.
RULES = 2
_MOMENT_SAMPLE = 512
_MOST_WORKERS = 16


def default_workers() -> int:
    """One thread for each core that this process may use. A scheduler may allow fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def digest(content: bytes) -> int:
    """A 64-bit hash."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def pixel_digests(images: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each uint8 image."""
    return np.fromiter((digest(image.tobytes()) for image in images), np.uint64, len(images))


class Streamed(Protocol):
    """Images that are decoded when asked for. Indexing selects some of them and decodes nothing."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, indices: np.ndarray) -> "Streamed": ...

    def decode(self, draws: np.ndarray | None = None, threads: int = 0) -> np.ndarray:
        """All of them as uint8: centre crops, or the random resized crops that the rows of `draws` determine."""

    def identity(self) -> bytes:
        """What stands for these images in a fingerprint."""

    def digests(self) -> np.ndarray:
        """A 64-bit hash of each file's bytes."""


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
        return self._fingerprint

    def digests(self) -> np.ndarray:
        """A uint64 hash of each image alone: of its pixels if it is in memory, and of its file's bytes if streamed."""
        return self._digests

    @functools.cached_property
    def _fingerprint(self) -> str:
        hashed = hashlib.sha256(repr(self.store.shape).encode() + self.labels.astype("<i4").tobytes())
        store = self.store
        hashed.update(np.ascontiguousarray(store).data if isinstance(store, np.ndarray) else store.identity())
        return hashed.hexdigest()[:16]

    @functools.cached_property
    def _digests(self) -> np.ndarray:
        return pixel_digests(self.store) if isinstance(self.store, np.ndarray) else self.store.digests()


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """`val` chooses checkpoints and `test` is reported; `split_rule` says where the three parts came from."""

    name: str
    classes: tuple[str, ...]
    train: Split
    val: Split
    test: Split
    split_rule: str = "The training, validation and test images are used as given."
    warnings: tuple[str, ...] = ()
    rules: int = RULES

    @property
    def splits(self) -> tuple[Split, Split, Split]:
        return self.train, self.val, self.test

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
