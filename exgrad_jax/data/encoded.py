"""Images that are still encoded, in files or records, and the choice between holding and streaming them."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from exgrad_jax.data import decoding
from exgrad_jax.data.dataset import Split, default_workers

_HELD_SIDE = 256
_HELD_BYTES = 2 * 2**30
T = TypeVar("T")


class Records(Protocol):
    """Numbered image files."""

    def read(self, index: int) -> bytes: ...

    def name(self, index: int) -> str:
        """How an error names it."""

    def identity(self, index: int) -> str:
        """What marks it out, wherever the data set lies."""

    def looks_whole(self, index: int) -> bool:
        """False if a glance suggests that it is cut short."""


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded:
    """Some of `records`, streamed as RGB squares of `side` pixels."""

    records: Records
    indices: np.ndarray
    side: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), self.side, self.side, 3

    def __getitem__(self, indices: np.ndarray) -> "Encoded":
        return dataclasses.replace(self, indices=self.indices[indices])

    def decode(self, draws: np.ndarray | None = None, threads: int = 0) -> np.ndarray:
        images = np.empty(self.shape, np.uint8)

        def fill(row: int) -> None:
            images[row] = self.apply(decoding.cropped, row, self.side, None if draws is None else draws[row])

        _for_each(fill, len(images), threads)
        return images

    def identity(self) -> bytes:
        digest = hashlib.sha256()
        for index in self.indices:
            digest.update(f"{self.records.identity(index)}\n".encode(errors="surrogateescape"))
        return digest.digest()

    def apply(self, reader: Callable[..., T], row: int, *arguments: Any) -> T:
        """`reader` on one file's content, naming the file if that fails."""
        content = self.records.read(index := self.indices[row])
        try:
            return reader(content, *arguments)
        except Exception as error:  # Pillow's readers raise many kinds on a damaged file.
            raise ValueError(
                f"{self.records.name(index)} cannot be read as an image: {error}. Replace or remove it."
            ) from error


def small_shape(splits: Collection[Split]) -> tuple[int, int, int] | None:
    """The shape in which to hold these images in memory, if they are small and all of one size."""
    count = sum(map(len, splits))
    size, channels = None, 1
    for split in splits:
        for row in range(len(split)):
            height, width, own_channels = cast(Encoded, split.store).apply(decoding.shape_of, row)
            size, channels = size or (height, width), max(channels, own_channels)
            if (height, width) != size or max(size) > _HELD_SIDE or count * math.prod(size) * channels > _HELD_BYTES:
                return None
    return (*size, channels) if size else None


def hold(split: Split, shape: tuple[int, int, int]) -> Split:
    """The split decoded into memory."""
    images = (cast(Encoded, split.store).apply(decoding.whole, row, shape[2]) for row in range(len(split)))
    return Split(np.fromiter(images, np.dtype((np.uint8, shape)), len(split)), split.labels)


def checked(split: Split) -> Split:
    """The split itself. A file that is cut short should stop the run now, not in the final evaluation."""
    store = cast(Encoded, split.store)

    def check(row: int) -> None:
        if not store.records.looks_whole(store.indices[row]):
            store.apply(decoding.cropped, row, store.side, None)

    _for_each(check, len(split), default_workers())
    return split


def _for_each(action: Callable[[int], None], count: int, threads: int) -> None:
    def work(first: int) -> None:
        for row in range(first, count, threads or 1):
            action(row)

    with ThreadPoolExecutor(threads or 1) as pool:
        list((pool.map if threads else map)(work, range(threads or 1)))
