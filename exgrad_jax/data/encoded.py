"""Images that are still encoded, in files or records: inspecting them once, then holding or streaming them."""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, cast

import numpy as np

from exgrad_jax.data import cache, decoding
from exgrad_jax.data.crops import DEFAULT_FRAMING, Framing
from exgrad_jax.data.dataset import RULES, Split, default_workers, digest
from exgrad_jax.data.decoding import Shape

STREAMED_SHAPE = (224, 224, 3)
_HELD_SIDE = 256
_HELD_BYTES = 2 * 2**30
_INSPECTED_AT_ONCE = 1024  # An error or Ctrl-C waits for no more files than this.
# What is known of each file: its stamp (see `Records`), a hash of its bytes, and what `decoding.inspect` returns.
_FACTS = np.dtype([("stamp", "<u8"), ("digest", "<u8"), ("shape", "<i4", 3), ("peak", "<i4")])


class Records(Protocol):
    """Numbered image files."""

    @property
    def location(self) -> str:
        """Where they are. Each location has its own file in the cache."""

    @property
    def stamps(self) -> np.ndarray:
        """For each file, a uint64 that changes whenever its content does, or 0 if there is none."""

    def read(self, index: int) -> bytes: ...

    def name(self, index: int) -> str:
        """The file's name in an error message."""

    def old_identity(self, index: int) -> str:
        """What stands for the file in a fingerprint under rules 1."""


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded:
    """Some of `records`, decoded to `image_shape` on demand."""

    records: Records
    indices: np.ndarray
    image_shape: Shape = STREAMED_SHAPE
    bit_depth: int = 16
    rules: int = RULES
    known_facts: np.ndarray | None = None
    framing: Framing = DEFAULT_FRAMING

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), *self.image_shape

    def __getitem__(self, indices: np.ndarray) -> "Encoded":
        facts = None if self.known_facts is None else self.known_facts[indices]
        return dataclasses.replace(self, indices=self.indices[indices], known_facts=facts)

    def decode(self, draws: np.ndarray | None = None, threads: int = 0) -> np.ndarray:
        images = np.empty(self.shape, np.uint8)

        def fill(row: int) -> None:
            own_draws = None if draws is None else draws[row]
            images[row] = self.apply(decoding.cropped, row, self.image_shape, own_draws, self.bit_depth, self.framing)

        _for_each(fill, np.arange(len(images)), threads)
        return images

    def digests(self) -> np.ndarray:
        return self.facts["digest"].copy()

    def identity(self) -> bytes:
        if self.rules > 1:
            framing = b"" if self.framing == DEFAULT_FRAMING else repr(tuple(self.framing)).encode()
            return self.digests().tobytes() + bytes([self.bit_depth]) + framing
        hashed = hashlib.sha256()
        for index in self.indices:
            hashed.update(f"{self.records.old_identity(index)}\n".encode(errors="surrogateescape"))
        return hashed.digest()

    def apply[T](self, reader: Callable[..., T], row: int, *arguments: Any) -> T:
        """`reader` on one file's content, naming the file if that fails."""
        content = self.records.read(index := self.indices[row])
        try:
            return reader(content, *arguments)
        except Exception as error:  # Pillow's readers raise many kinds of error on a damaged file.
            raise ValueError(
                f"{self.records.name(index)} cannot be read as an image: {error}. Replace or remove it."
            ) from error

    @functools.cached_property
    def facts(self) -> np.ndarray:
        """A row of `_FACTS` for each file. Only the files that the cache does not know are read."""
        if self.known_facts is not None:
            return self.known_facts
        name = f"files/{digest(os.fsencode(self.records.location)):016x}"
        cached = cache.load(name)
        if cached is None or cached.dtype != _FACTS:
            cached = np.zeros(0, _FACTS)
        stamps = self.records.stamps[self.indices]
        is_cached = np.isin(stamps, cached["stamp"])
        facts = np.zeros(len(stamps), _FACTS)
        facts[is_cached] = cached[np.searchsorted(cached["stamp"], stamps[is_cached])]

        def inspect(row: int) -> None:
            facts[row] = self.apply(lambda content: (stamps[row], digest(content), *decoding.inspect(content)), row)

        unknown = np.flatnonzero(~is_cached)
        for start in range(0, len(unknown), _INSPECTED_AT_ONCE):
            _for_each(inspect, unknown[start : start + _INSPECTED_AT_ONCE], default_workers())
        if len(new := facts[~is_cached & (stamps != 0)]):
            cached = np.concatenate([cached, new])
            cache.save(name, cached[np.argsort(cached["stamp"])])
        return facts


def files_of(split: Split) -> Encoded:
    return cast(Encoded, split.store)


def inspected(split: Split) -> Split:
    """The split with its facts attached, so that no sample of it is inspected again."""
    return configured(split, known_facts=files_of(split).facts)


def configured(split: Split, **changes: Any) -> Split:
    return Split(dataclasses.replace(files_of(split), **changes), split.labels)


def may_be_held(splits: Collection[Split]) -> bool:
    """Whether the images would fit in memory if all were like the first. It spares inspecting a large data set."""
    shape, _ = files_of(next(iter(splits))).apply(decoding.inspect, 0)
    return _fits(sum(map(len, splits)), shape)


def held_shape(splits: Collection[Split]) -> Shape | None:
    """The shape in which to hold these images in memory, if they are small and all of one size."""
    shapes = np.concatenate([files_of(split).facts["shape"] for split in splits])
    height, width, channels = shapes.max(0).tolist()
    is_one_size = (shapes[:, :2] == (height, width)).all()
    return (height, width, channels) if is_one_size and _fits(len(shapes), (height, width, channels)) else None


def hold(split: Split) -> Split:
    """The split decoded into memory. Its files must already have the size of its `image_shape`."""
    files = files_of(split)
    images = (files.apply(decoding.whole, row, files.image_shape[2], files.bit_depth) for row in range(len(split)))
    return Split(np.fromiter(images, np.dtype((np.uint8, files.image_shape)), len(split)), split.labels)


def peaks(splits: Collection[Split]) -> np.ndarray:
    """The largest value of each 16-bit file."""
    found = np.concatenate([files_of(split).facts["peak"] for split in splits])
    return found[found >= 0]


def _fits(count: int, shape: Shape) -> bool:
    return max(shape[:2]) <= _HELD_SIDE and count * math.prod(shape) <= _HELD_BYTES


def _for_each(action: Callable[[int], None], rows: np.ndarray, threads: int) -> None:
    def work(first: int) -> None:
        for row in rows[first :: threads or 1]:
            action(row)

    with ThreadPoolExecutor(threads or 1) as pool:
        list((pool.map if threads else map)(work, range(threads or 1)))
