"""From what the user names as `--data` to a `Dataset`. Heavy libraries load only with the source that needs them."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exgrad_jax.data import arrays, cifar, depth, download, formats
from exgrad_jax.data.classes import choose, keep, some
from exgrad_jax.data.crops import DEFAULT_FRAMING, Framing
from exgrad_jax.data.dataset import RULES, Dataset, Split
from exgrad_jax.data.limits import check_bytes, check_side
from exgrad_jax.data.splits import PART_NAMES, Source, divide

Data = str | Path | Mapping[str, Any]


def load_dataset(
    source: str | Path | Mapping[str, Any],
    *,
    train_size: int | None = None,
    val_size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
    class_list: str | Path | None = None,
    class_count: int | None = None,
    bit_depth: int | None = None,
    resize: int | tuple[int, int] | None = None,
    interpolation: str | None = None,
) -> Dataset:
    """Reads `"digits"`, `"cifar10"`, `"cifar100"`, `"tfds:NAME"`, a path, or a mapping with the keys of an `.npz`.

    The sizes are numbers of images, and `test_size=N` gives the first N of the whole test part. `image_size` is
    the side of the square that every image is brought to. `bit_depth` is the number of bits that 16-bit images
    use, such as 12. Image files are scaled to `resize`, by `interpolation`, before that square is cut from their
    centre. docs/data.md has the details.
    """
    dataset = read_dataset(
        source,
        train_size=train_size,
        val_size=val_size,
        test_size=test_size,
        image_size=image_size,
        class_list=class_list,
        class_count=class_count,
        bit_depth=bit_depth,
        framing=Framing.of(resize, interpolation),
    )
    for warning in dataset.warnings:
        warnings.warn(warning, stacklevel=2)
    return dataset


def read_dataset(
    source: Data,
    *,
    train_size: int | None = None,
    val_size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
    class_list: str | Path | None = None,
    class_count: int | None = None,
    bit_depth: int | None = None,
    classes: Sequence[str] | None = None,
    rules: int = RULES,
    framing: Framing = DEFAULT_FRAMING,
) -> Dataset:
    """`load_dataset`, with the warnings left in the result. A stored run passes its own `classes` and `rules`.

    `classes` gives the order in which the source's classes are numbered.
    """
    counts = {"train-size": train_size, "val-size": val_size, "test-size": test_size, "class-count": class_count}
    for flag, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"--{flag}={count} must be at least 1. Leave it out for the default.")
    check_options(image_size, bit_depth, framing)
    source = locate(source)
    if folder := image_folder(source):
        from exgrad_jax.data.folders import read_folders

        found = read_folders(folder, class_list, class_count, rules)
    else:
        found = read_source(source, bit_depth)
        found = keep(found, choose(found.classes, class_list, class_count))
    if classes is not None:
        if sorted(classes) != sorted(found.classes):
            raise ValueError(f"{found.name} has the classes {some(found.classes)}, but the run has {some(classes)}.")
        found = keep(found, tuple(classes))

    def divided(found: Source) -> Dataset:
        return divide(found, train_size, val_size, test_size, rules)

    if found.parts["train"].pixels is None:
        dataset = _from_files(found, divided, image_size, bit_depth, rules, framing)
    else:
        check_has_no_framing(found.name, framing)
        _check_needs_depth(found.name, bit_depth, found.has_16_bits)
        dataset = divided(found)
        if image_size is not None:
            count = sum(map(len, dataset.splits))
            check_bytes(f"{dataset.name} at --image-size={image_size}", count * image_size**2 * dataset.image_shape[2])
            dataset = _map(dataset, lambda split: resized(split, image_size))
    return _map(dataset, read_only)


def check_has_no_framing(name: str, framing: Framing) -> None:
    if framing != DEFAULT_FRAMING:
        raise ValueError(f"--resize and --interpolation are for image files, but {name} holds arrays. Leave them out.")


def check_options(image_size: int | None, bit_depth: int | None, framing: Framing) -> None:
    for side in framing.resize:
        check_side("--resize", side)
    if framing != DEFAULT_FRAMING and not image_size:
        raise ValueError("--resize and --interpolation need --image-size, the side of the crop, such as 224.")
    if len(framing.resize) > 2 or any(side < (image_size or 0) for side in framing.resize):
        raise ValueError(
            f"--resize {' '.join(map(str, framing.resize))} must be one side or two, "
            f"no smaller than --image-size={image_size}."
        )
    if image_size is not None:
        check_side("--image-size", image_size)
    if bit_depth is not None and not 1 <= bit_depth <= 16:
        raise ValueError(f"--bit-depth={bit_depth} must be from 1 to 16.")


def _check_needs_depth(name: str, bit_depth: int | None, has_16_bits: bool) -> None:
    if bit_depth is not None and not has_16_bits:
        raise ValueError(f"--bit-depth={bit_depth} scales 16-bit images, but {name} has none. Leave it out.")


def locate(source: Data) -> Data:
    """The file or folder that holds the data. Arrays, the digits and TFDS names are returned as they are."""
    if isinstance(source, Mapping) or source == "digits" or (isinstance(source, str) and source.startswith("tfds:")):
        return source
    if isinstance(source, str) and source in download.ARCHIVES:
        return download.fetch(source)
    path = formats.local_path("--data", source)
    if not source or not path.exists():
        raise FileNotFoundError(f"--data={source} does not exist. Give digits, cifar10, cifar100, tfds:NAME or a path.")
    if path.is_file() or cifar.is_unpacked(path) or any((path / name).is_dir() for name in PART_NAMES):
        return path
    return cifar.find_cifar(path) or _find_npz(path) or path


def _find_npz(folder: Path) -> Path | None:
    found = sorted(folder.glob("[!.]*.npz"))
    if len(found) > 1:
        raise ValueError(f"{folder} holds {len(found)} .npz files. Name one, as in --data={found[0]}.")
    return found[0] if found else None


def image_folder(source: Data) -> Path | None:
    return source if isinstance(source, Path) and source.is_dir() and not cifar.is_unpacked(source) else None


def read_source(source: Data, bit_depth: int | None, test_only: bool = False) -> Source:
    """Any source but a folder of images."""
    if isinstance(source, Mapping):
        return arrays.read_arrays(source, "arrays", bit_depth, test_only)
    if isinstance(source, Path):
        if source.is_dir() or (kind := formats.describe(source)) == formats.TAR:
            return cifar.read_cifar(source)
        if kind == formats.NPZ:
            return arrays.read_npz(source, bit_depth, test_only)
        raise ValueError(f"{source} is {kind}, which is not read. Unpack or convert it.\n{formats.SOURCES}")
    if source == "digits":
        return arrays.read_digits()
    from exgrad_jax.data.tfds import read_tfds

    return read_tfds(source.removeprefix("tfds:"), test_only)


def _from_files(
    found: Source,
    divided: Callable[[Source], Dataset],
    image_size: int | None,
    bit_depth: int | None,
    rules: int,
    framing: Framing,
) -> Dataset:
    """The data set with its image files checked, and either decoded into memory or ready to stream."""
    from exgrad_jax.data import encoded

    held = None
    parts = {name: part for name, part in found.parts.items() if len(part)}
    if image_size is None and encoded.may_be_held(parts.values()):
        # All the images decide the shape, so that it is the same for a smaller sample.
        parts = {name: encoded.inspected(part) for name, part in parts.items()}
        found, held = dataclasses.replace(found, parts=found.parts | parts), encoded.held_shape(parts.values())
    shape = held or ((image_size, image_size, 3) if image_size else encoded.STREAMED_SHAPE)
    options = {"image_shape": shape, "bit_depth": bit_depth or 16, "rules": rules, "framing": framing}
    dataset = _map(divided(found), lambda split: encoded.configured(split, **options))
    if rules > 1:
        dataset = _map(dataset, encoded.inspected)
        peaks = encoded.peaks(dataset.splits)
        _check_needs_depth(dataset.name, bit_depth, len(peaks) > 0)
        notes = depth.check_files(dataset.name, peaks, bit_depth)
        dataset = dataclasses.replace(dataset, warnings=(*dataset.warnings, *notes))
    return _map(dataset, encoded.hold) if held else dataset


def _map(dataset: Dataset, change: Callable[[Split], Split]) -> Dataset:
    return dataclasses.replace(dataset, train=change(dataset.train), val=change(dataset.val), test=change(dataset.test))


def resized(split: Split, side: int) -> Split:
    from exgrad_jax.data.decoding import resized

    assert split.pixels is not None
    if split.pixels.shape[1:3] == (side, side):
        return split
    image = np.dtype((np.uint8, (side, side, split.pixels.shape[3])))
    return Split(np.fromiter((resized(pixels, side) for pixels in split.pixels), image, len(split)), split.labels)


def read_only(split: Split) -> Split:
    """A split is hashed only once, so its arrays must not change afterwards. They are copies, never the user's."""
    for array in (split.labels, split.pixels):
        if array is not None:
            array.flags.writeable = False
    return split
