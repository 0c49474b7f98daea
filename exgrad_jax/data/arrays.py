"""Images and labels as arrays: a mapping, an `.npz` file, or scikit-learn's digits."""

import contextlib
import importlib.util
import math
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from exgrad_jax.data import depth
from exgrad_jax.data.classes import canonical
from exgrad_jax.data.dataset import Split
from exgrad_jax.data.limits import check_bytes, check_classes, check_side
from exgrad_jax.data.splits import Source

_TEST_KEYS = {"x_test", "y_test"}
_KEYS = {"x_train", "y_train", *_TEST_KEYS}
_VAL_KEYS = {"x_val", "y_val"}
_MOST_CHANNELS = 4


def read_digits() -> Source:
    # Importing scikit-learn takes a second; its table is read in a hundredth of that.
    spec = importlib.util.find_spec("sklearn")
    if spec is None or spec.origin is None:
        raise OSError("--data=digits needs scikit-learn. Run: pip install scikit-learn")
    table = np.loadtxt(Path(spec.origin).parent / "datasets/data/digits.csv.gz", np.int32, delimiter=",")
    pixels = np.rint(table[:, :64] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1)
    return Source("digits", tuple("0123456789"), {"train": Split(pixels, table[:, 64])})


def read_npz(path: Path, bit_depth: int | None, test_only: bool) -> Source:
    with opened(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        keys = _used_keys(path, members, test_only)
        check_bytes(path, sum(_declared_bytes(archive, members[key]) for key in keys))
        arrays = {key: read_member(archive, members[key]) for key in keys}
    return read_arrays(arrays, path.name, bit_depth, test_only)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}). Copy or save it again.") from error


def read_arrays(arrays: Mapping[str, Any], name: str, bit_depth: int | None, test_only: bool) -> Source:
    keys = _used_keys(name, arrays, test_only)
    parts, has_16_bits = {}, False
    for part in (part for part in ("train", "val", "test") if f"x_{part}" in keys):
        images = np.asarray(arrays[f"x_{part}"])
        pixels = as_pixels(f"{name}: x_{part}", images, bit_depth=bit_depth)
        parts[part] = Split(pixels, as_labels(f"{name}: y_{part}", np.asarray(arrays[f"y_{part}"]), len(pixels)))
        has_16_bits |= bit_depth is not None and _has_16_bits(images)
    if len(shapes := {part.store.shape[1:] for part in parts.values()}) > 1:
        raise ValueError(f"{name}: the splits have images of shapes {sorted(shapes)}. Give them all one shape.")
    count = 1 + max(int(part.labels.max()) for part in parts.values())
    classes = class_names(name, arrays["classes"] if "classes" in keys else range(count), count)
    return Source(name, classes, parts, has_16_bits=has_16_bits)


def class_names(what: object, names: Any, count: int) -> tuple[str, ...]:
    """The names of the labels from 0 to at least `count - 1`."""
    classes = tuple(map(canonical, np.ravel(names).astype(str).tolist()))
    if len(classes) < count or len(set(classes)) < len(classes):
        raise ValueError(f"{what}: `classes` must give a different name to each label from 0 to {count - 1}.")
    return classes


def _used_keys(name: object, found: Collection[str], test_only: bool) -> set[str]:
    # A misspelt x_val must not be ignored, or another validation split would silently take its place.
    keys = {key for key in found if key.lower().startswith(("x_", "y_"))}
    if test_only:
        keys = _TEST_KEYS if keys & _TEST_KEYS or not keys & _VAL_KEYS else _VAL_KEYS
        if not keys <= set(found):
            raise ValueError(f"{name} has the keys {sorted(found)}. It needs x_test and y_test, and may add classes.")
    elif keys not in (_KEYS, _KEYS | _VAL_KEYS):
        raise ValueError(
            f"{name} has the keys {sorted(found)}. It needs x_train, y_train, x_test and y_test, "
            "and may add x_val with y_val, and classes."
        )
    return keys | ({"classes"} & set(found))


def read_header(archive: zipfile.ZipFile, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """A member's shape, whether it is in Fortran's order, and its dtype."""
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(file)
    except ValueError as error:
        raise zipfile.BadZipFile(f"{file.name} is not an array") from error
    if dtype.hasobject:
        raise ValueError(
            f"{archive.filename}: {file.name} holds pickled objects, which could run code. Save numbers or strings."
        )
    if len(shape) > 2:
        check_side(f"{archive.filename}: {file.name}", max(shape[1:]))
    return shape, is_fortran, dtype


def _declared_bytes(archive: zipfile.ZipFile, member: str) -> int:
    with archive.open(member) as file:
        shape, _, dtype = read_header(archive, file)
    return math.prod(shape) * dtype.itemsize


def read_member(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archive.open(member) as file:
        try:
            return npy.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise zipfile.BadZipFile(f"{member}: {error}") from error


def pixel_scale(what: str, images: np.ndarray, bit_depth: int | None) -> float:
    """The factor that brings these images to the range from 0 to 255."""
    high = float(images.max())
    if bit_depth is not None and _has_16_bits(images):
        depth.check_fits(what, high, bit_depth)
        return 255 / (2**bit_depth - 1)
    if images.dtype.kind in "ui" and high == 1:
        raise ValueError(f"{what} holds only the integers 0 and 1, so its scale is ambiguous. Give floats or 0 to 255.")
    return 255 if images.dtype.kind in "bf" and high <= 1.001 else 1


def _has_16_bits(images: np.ndarray) -> bool:
    return (images.dtype.kind in "ui" and images.itemsize == 2) or float(images.max()) > 255


def as_pixels(what: str, images: np.ndarray, scale: float | None = None, bit_depth: int | None = None) -> np.ndarray:
    """Images in any unambiguous layout and scale, as uint8 `[N, H, W, C]`."""
    shape = images.shape
    if images.ndim not in (3, 4) or not images.size or images.dtype.kind not in "buif":
        raise ValueError(f"{what} is {images.dtype} of shape {shape}. Give numbers as [N, H, W, C] or [N, H, W].")
    check_side(what, max(shape[1:]))
    if images.ndim == 3:
        images = images[..., None]
    elif (shape[1] <= _MOST_CHANNELS) == (shape[3] <= _MOST_CHANNELS):
        raise ValueError(
            f"{what} has shape {shape}, in which the channel axis is ambiguous. Give [N, H, W, C] or [N, C, H, W], "
            f"with at most {_MOST_CHANNELS} channels and longer sides."
        )
    elif shape[1] <= _MOST_CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    check_bytes(what, images.size)
    scale = scale or pixel_scale(what, images, bit_depth)
    if images.dtype == np.uint8:
        return np.ascontiguousarray(images)
    low, high = float(images.min()), float(images.max())
    pixels = np.empty(images.shape, np.uint8)
    for start in range(0, len(images), 256):
        chunk = images[start : start + 256].astype(np.float32) * scale
        if not (low * scale > -0.5 and high * scale < 255.5) or (scale == 1 and (chunk % 1).any()):
            raise ValueError(
                f"{what} ranges from {low:.5g} to {high:.5g}. Give floats in [0, 1] or whole numbers from 0 to 255, "
                "not normalised: the model normalises its own input."
                + (f" {depth.advice(high)}" if low >= 0 and 256 <= high < 2**16 else "")
            )
        pixels[start : start + 256] = np.rint(chunk)
    return pixels


def as_labels(what: str, labels: np.ndarray, count: int) -> np.ndarray:
    """Class numbers, a column of them or one-hot rows as int32 `[count]`."""
    if labels.ndim not in (1, 2) or len(labels) != count or labels.dtype.kind not in "buif":
        raise ValueError(
            f"{what} is {labels.dtype} of shape {labels.shape}. Give a class number for each of the {count:,} images."
        )
    if labels.size != count:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise ValueError(f"{what} has rows that are not one-hot. Give each image exactly one class.")
        labels = labels.argmax(1)
    labels = labels.ravel().astype(np.float64)
    if (wrong := ~np.isfinite(labels) | (labels < 0) | (labels != np.floor(labels))).any():
        raise ValueError(f"{what} holds the label {labels[wrong][0]:g}. Number the classes 0, 1, 2 and so on.")
    check_classes(what, max(2, int(labels.max()) + 1))
    return labels.astype(np.int32)
