"""Extra training images in an `.npz` file, which may be larger than memory: only those drawn are read."""

import dataclasses
import hashlib
import math
import mmap
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from exgrad_jax.data import arrays, cache, formats
from exgrad_jax.data.classes import are_numbers, match
from exgrad_jax.data.dataset import RULES, pixel_digests

_KEYS = (("image", "label"), ("images", "labels"), ("x", "y"), ("x_train", "y_train"))
_SAMPLE = 256  # The number of images that decide the layout and scale.
_CHUNK_BYTES = 2**22
_ADVICE = "Give an .npz file with the keys image and label."


@dataclasses.dataclass(frozen=True, eq=False)
class Extra:
    name: str
    stored: np.ndarray  # The images as they are in the file, memory-mapped.
    labels: np.ndarray
    image_shape: tuple[int, ...]
    scale: float
    fingerprint: str
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, indices: np.ndarray | slice) -> np.ndarray:
        # The scale is the whole file's, because it cannot be inferred from a few dark images.
        return arrays.as_pixels(self.name, self.stored[indices], self.scale)

    def digests(self) -> np.ndarray:
        """A uint64 hash of each image, as `Split.digests` gives. The first call reads and checks the whole file."""
        name = f"extra/{self.fingerprint}-digests"
        if (digests := cache.load(name)) is None:
            digests, step = np.empty(len(self), np.uint64), max(1, _CHUNK_BYTES // self.stored[0].nbytes)
            _advise(self.stored, "MADV_SEQUENTIAL")
            for start in range(0, len(self), step):
                digests[start : start + step] = pixel_digests(self.images(slice(start, start + step)))
                _advise(self.stored, "MADV_DONTNEED")
            _advise(self.stored, "MADV_RANDOM")
            cache.save(name, digests)
        return digests


def open_extra(
    source: str, image_shape: tuple[int, ...], classes: Sequence[str], rules: int = RULES, bit_depth: int | None = None
) -> Extra:
    """Opens the extra images for a run with this `image_shape`, and numbers their labels by its `classes`."""
    path = formats.local_path("--extra-data", source)
    if not path.is_file():
        raise FileNotFoundError(f"--extra-data={source} is not a file. {_ADVICE}")
    if (kind := formats.describe(path)) != formats.NPZ:
        raise ValueError(f"--extra-data={source} is {kind}, which is not read. {_ADVICE}")
    with arrays.opened(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if not (keys := next((pair for pair in _KEYS if set(pair) <= members.keys()), None)):
            raise ValueError(f"{path} has the keys {sorted(members)}. Extra data needs image and label, or x and y.")
        # The archive stores each array's checksum, so the fingerprint does not need to read the images.
        fingerprint = _hash(repr([(members[key].CRC, members[key].file_size) for key in keys]).encode())
        stored = _mapped(archive, members[keys[0]], fingerprint)
        labels = arrays.read_member(archive, members[keys[1]].filename)
        has_names = rules > 1 and "classes" in members
        names = arrays.read_member(archive, members["classes"].filename) if has_names else None
    if stored.ndim < 3 or not stored.size:
        raise ValueError(f"{path}: {keys[0]} has shape {stored.shape}. Give one image or more, as [N, H, W, C].")
    name, labels = f"{path}: {keys[0]}", arrays.as_labels(f"{path}: {keys[1]}", labels, len(stored))
    sample = stored[:: 1 + len(stored) // _SAMPLE]
    shape = arrays.as_pixels(name, sample, bit_depth=bit_depth).shape[1:]
    if shape != tuple(image_shape):
        raise ValueError(f"{path} has images of shape {shape}, but those of --data have shape {image_shape}.")
    scale = arrays.pixel_scale(name, sample, bit_depth)
    renumbered, warnings = _run_labels(path, labels, names, classes, rules)
    if scale < 1 or not np.array_equal(renumbered, labels):
        fingerprint = _hash(f"{fingerprint} {scale}".encode() + renumbered.astype("<i4").tobytes())
    return Extra(name, stored, renumbered, shape, scale, fingerprint, tuple(warnings))


def _run_labels(
    path: Path, labels: np.ndarray, names: np.ndarray | None, classes: Sequence[str], rules: int
) -> tuple[np.ndarray, list[str]]:
    """The labels in the run's numbering, and warnings. If the run's classes are numbers, a label is itself a name."""
    count = 1 + int(labels.max())
    if names is not None or (rules > 1 and are_numbers(classes)):
        found = arrays.class_names(path, range(count) if names is None else names, count)
        new_labels, warnings = match(str(path), found, labels, classes)
        return new_labels[labels], warnings
    if count > len(classes):
        raise ValueError(f"{path} holds the label {count - 1}, but --data's go from 0 to {len(classes) - 1}.")
    return labels, []


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _advise(stored: np.ndarray, advice: str) -> None:
    """Tells the system how the mapped file will be read. Windows has no such call."""
    if isinstance(stored.base, mmap.mmap) and hasattr(mmap, advice):
        stored.base.madvise(getattr(mmap, advice))


def _mapped(archive: zipfile.ZipFile, member: zipfile.ZipInfo, fingerprint: str) -> np.ndarray:
    with archive.open(member) as opened:
        shape, is_fortran, dtype = arrays.read_header(archive, opened)
        offset = opened.tell()
    if offset + math.prod(shape) * dtype.itemsize > member.file_size:
        raise zipfile.BadZipFile(f"{member.filename} is shorter than its shape")
    is_stored = member.compress_type == zipfile.ZIP_STORED
    with Path(str(archive.filename) if is_stored else _unpacked(archive, member, fingerprint)).open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if is_stored:  # A member's header has 30 bytes, which end with the lengths of two fields that follow it.
        offset += member.header_offset + 30 + int(np.frombuffer(memory, "<u2", 2, member.header_offset + 26).sum())
    stored = np.ndarray(shape, dtype, memory, offset, order="F" if is_fortran else "C")
    _advise(stored, "MADV_RANDOM")
    return stored


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo, fingerprint: str) -> Path:
    """A compressed array does not allow random access, so it is unpacked once into the cache."""
    path = cache.cache_folder() / "extra" / f"{fingerprint}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(archive.extract(member, folder)).replace(path)
    return path
