"""A source's test images alone, fitted to the classes and the shape of a model that exists already."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from exgrad_jax.data import depth
from exgrad_jax.data.classes import match, relabelled
from exgrad_jax.data.crops import DEFAULT_FRAMING, Framing
from exgrad_jax.data.dataset import RULES, Dataset, Split
from exgrad_jax.data.limits import check_bytes
from exgrad_jax.data.sources import (
    Data,
    check_options,
    image_folder,
    locate,
    read_only,
    read_source,
    resized,
)
from exgrad_jax.data.splits import Source, divide, in_sample_order, sample_order


class FittedImages(NamedTuple):
    split: Split
    warnings: list[str]
    originals: Split  # the same images as the source has them: files are not decoded, and arrays are not resized


def read_test_set(
    source: Data | Dataset | Source,
    *,
    classes: Sequence[str],
    image_shape: Sequence[int],
    bit_depth: int | None = None,
    class_subset: bool = False,
    image_size: int | None = None,
    framing: Framing = DEFAULT_FRAMING,
    test_list: str | Path | None = None,
) -> FittedImages:
    """All of a source's test images, in sample order, for a model with these `classes` and `image_shape`.

    Classes are matched by name. `class_subset` means that the model was trained on only some of the classes, so
    the others are dropped. `image_size` means that its training images were resized, so arrays are resized too.
    `test_list` is a file that names the image files to keep.
    """
    check_options(image_size, bit_depth, framing)
    found, part = _find_test_part(source, classes, bit_depth)
    test = found.parts[part]
    if isinstance(source, Dataset):
        bit_depth = getattr(test.store, "bit_depth", None)  # Streamed files keep the depth they were loaded with.
    if test_list:
        from exgrad_jax.data.folders import listed

        if isinstance(source, Dataset | Source) or not image_folder(locate(source)):
            raise ValueError(f"--test-list names image files, but {found.name} is not a folder of them.")
        test, part = listed(test, test_list), "test"
    new_labels, notes = match(found.name, found.classes, test.labels, classes, class_subset)
    test = relabelled(test, new_labels)
    if part == "train":
        test = divide(Source(found.name, tuple(classes), {"train": test}), None, None, None, RULES).test
        notes.append(f"{found.name} has no test split, so the {len(test):,} images that training holds out are used.")
    elif not found.ordered:
        test = in_sample_order(test, RULES)

    height, width, channels = image_shape
    if test.pixels is None:
        from exgrad_jax.data.encoded import inspected

        test = inspected(test)
        fitted, more = _fit_files(found.name, test, (height, width, channels), image_size, bit_depth, framing)
    else:
        fitted, more = _fit_arrays(found.name, test, (height, width, channels), image_size), []
    return FittedImages(read_only(fitted), [*found.warnings, *notes, *more], test)


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a source's test images are like, for a model that has no run to say what it takes."""

    name: str
    classes: tuple[str, ...]
    shape: tuple[int, ...] | None  # if the images all have one, and are small
    has_files: bool
    source: Data | Dataset | Source  # for `read_test_set`, which then loads nothing a second time

    def shape_at(self, side: int | None) -> tuple[int, ...]:
        """Files that are resized are always read in colour."""
        if self.shape and not (side and self.has_files):
            return (side, side, self.shape[2]) if side else self.shape
        return side or 0, side or 0, 3

    def fits(self, classes: Sequence[str]) -> bool:
        """Whether any of its classes has a match among these. A list of test files may yet leave the others out."""
        try:
            match(self.name, self.classes, np.arange(len(self.classes)), classes, allow_others=True)
        except ValueError:
            return False
        return True


def survey_test_set(source: Data | Dataset, bit_depth: int | None = None) -> Survey:
    from exgrad_jax.data import encoded

    source = source if isinstance(source, Dataset) else locate(source)
    found, part = _find_test_part(source, (), bit_depth)
    # A folder is listed again, because the model's classes help to tell its class folders from its splits.
    kept = source if isinstance(source, Dataset) or image_folder(source) else found
    test = found.parts[part]
    if test.pixels is not None:
        return Survey(found.name, found.classes, test.pixels.shape[1:], False, kept)
    shape = encoded.held_shape([test]) if encoded.may_be_held([test]) else None
    return Survey(found.name, found.classes, shape, True, kept)


def _find_test_part(
    source: Data | Dataset | Source, classes: Sequence[str], bit_depth: int | None
) -> tuple[Source, str]:
    if isinstance(source, Source):
        found = source
    elif isinstance(source, Dataset):
        test = source.test.take(sample_order(source.test.labels))
        found = Source(source.name, source.classes, {"test": test}, ordered=True)
    elif folder := image_folder(source := locate(source)):
        from exgrad_jax.data.folders import read_test_folder

        found = read_test_folder(folder, classes)
    else:
        found = read_source(source, bit_depth, test_only=True)
    return found, next(part for part in ("test", "val", "train") if part in found.parts)


def _fit_files(
    name: str, test: Split, shape: tuple[int, int, int], image_size: int | None, bit_depth: int | None, framing: Framing
) -> tuple[Split, list[str]]:
    """Inspected test files brought to a model's image shape, and warnings."""
    from exgrad_jax.data import encoded

    if shape[2] not in (1, 3):
        raise ValueError(f"{name} has image files, which give 1 or 3 channels, but the model takes {shape}.")
    options = {"image_shape": shape, "bit_depth": bit_depth or 16, "rules": RULES, "framing": framing}
    test = encoded.configured(test, **options)
    notes = depth.check_files(name, encoded.peaks([test]), bit_depth)
    shapes = encoded.files_of(test).facts["shape"]
    if shapes[:, 2].max() > shape[2]:
        notes.append(f"{name} has colour images, which are turned grey for this model.")
    if image_size is not None or shape == encoded.STREAMED_SHAPE:
        return test, notes
    if (shapes[:, :2] != shape[:2]).any():
        return test, [*notes, f"{name} has images of other sizes, which are resized and cropped to {shape[:2]}."]
    return encoded.hold(test) if encoded.held_shape([test]) else test, notes


def _fit_arrays(name: str, test: Split, shape: tuple[int, int, int], image_size: int | None) -> Split:
    given = test.store.shape[1:]
    if (image_size is None and given[:2] != shape[:2]) or (given[2] != shape[2] and (given[2], shape[2]) != (1, 3)):
        raise ValueError(f"{name} has images of shape {given}, but the model takes {shape}. Save them in that shape.")
    check_bytes(f"{name} at shape {shape}", len(test) * int(np.prod(shape)))
    test = test if image_size is None else resized(test, image_size)
    # Grey images get three equal channels, as grey files do.
    return test if given[2] == shape[2] else Split(np.repeat(np.asarray(test.store), 3, axis=-1), test.labels)
