"""Extra training images in an `.npz` file, which may be larger than memory: only those drawn are read."""

import contextlib
import dataclasses
import hashlib
import math
import mmap
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from exgrad_jax.data import arrays
from exgrad_jax.data.download import cache_folder

_KEYS = (("image", "label"), ("images", "labels"), ("x", "y"), ("x_train", "y_train"))
_SAMPLE = 256  # images that are checked at once; the others as they are drawn


@dataclasses.dataclass(frozen=True, eq=False)
class Extra:
    name: str
    stored: np.ndarray  # as in the file, and mapped from it
    labels: np.ndarray
    image_shape: tuple[int, ...]
    scale: int
    fingerprint: str

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, indices: np.ndarray) -> np.ndarray:
        # The sample settled the scale: a few dark images alone would leave it open.
        return arrays.as_pixels(self.name, self.stored[indices], self.scale)


def open_extra(source: str, image_shape: tuple[int, ...], classes: int) -> Extra:
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"--extra-data={source} is not a file. Give an .npz with the keys image and label.")
    with arrays.opened(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if not (keys := next((pair for pair in _KEYS if set(pair) <= members.keys()), None)):
            raise ValueError(f"{path} has the keys {sorted(members)}. Extra data needs image and label, or x and y.")
        # The archive holds a checksum of each array, so hundreds of gigabytes need not be read for one.
        sums = [(members[key].CRC, members[key].file_size) for key in keys]
        fingerprint = hashlib.sha256(repr(sums).encode()).hexdigest()[:16]
        stored = _mapped(archive, members[keys[0]], fingerprint)
        labels = arrays.read_member(archive, members[keys[1]].filename)
    if stored.ndim < 3 or not stored.size:
        raise ValueError(f"{path}: {keys[0]} has shape {stored.shape}. Give one image or more, as [N, H, W, C].")
    name, labels = f"{path}: {keys[0]}", arrays.as_labels(f"{path}: {keys[1]}", labels, len(stored))
    sample = stored[:: 1 + len(stored) // _SAMPLE]
    shape = arrays.as_pixels(name, sample).shape[1:]
    if shape != image_shape:
        raise ValueError(f"{path} has images of shape {shape}, but those of --data have shape {image_shape}.")
    if labels.max() >= classes:
        raise ValueError(f"{path} holds the label {labels.max()}, but --data's go from 0 to {classes - 1}.")
    return Extra(name, stored, labels, shape, arrays.pixel_scale(name, sample), fingerprint)


def _mapped(archive: zipfile.ZipFile, member: zipfile.ZipInfo, fingerprint: str) -> np.ndarray:
    with archive.open(member) as opened:
        shape, is_fortran, dtype = arrays.read_header(archive, opened)
        offset = opened.tell()
    if offset + math.prod(shape) * dtype.itemsize > member.file_size:
        raise zipfile.BadZipFile(f"{member.filename} is shorter than its shape")
    is_stored = member.compress_type == zipfile.ZIP_STORED
    with Path(str(archive.filename) if is_stored else _unpacked(archive, member, fingerprint)).open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if is_stored:  # a member's header is 30 bytes, which end in the lengths of two more fields
        offset += member.header_offset + 30 + int(np.frombuffer(memory, "<u2", 2, member.header_offset + 26).sum())
    with contextlib.suppress(AttributeError):  # Windows takes no advice
        memory.madvise(mmap.MADV_RANDOM)
    return np.ndarray(shape, dtype, memory, offset, order="F" if is_fortran else "C")


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo, fingerprint: str) -> Path:
    """A compressed array cannot be read at random, so it is unpacked once into the cache."""
    path = cache_folder() / "extra" / f"{fingerprint}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(archive.extract(member, folder)).replace(path)
    return path
