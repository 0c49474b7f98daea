"""From what the user names as `--data` to a `Dataset`. Heavy libraries load only with the source that needs them."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from exgrad_jax.data import arrays, cifar, classes, download
from exgrad_jax.data.dataset import Dataset, Split
from exgrad_jax.data.limits import check_bytes, check_side
from exgrad_jax.data.splits import PART_NAMES, Source, divide

_STREAMED_SIDE = 224


def load_dataset(
    source: str | Path | Mapping[str, Any],
    *,
    train_size: int | None = None,
    val_size: int | None = None,
    test_size: int | None = None,
    image_size: int | None = None,
    class_list: str | Path | None = None,
    class_count: int | None = None,
) -> Dataset:
    """Reads `"digits"`, `"cifar10"`, `"cifar100"`, `"tfds:NAME"`, a path, or a mapping with the keys of an `.npz`.

    The sizes are numbers of images, and `test_size=N` gives the first N of the whole test part. `image_size` is
    the side of the square that every image is brought to. docs/data.md has the rules.
    """
    counts = {"train-size": train_size, "val-size": val_size, "test-size": test_size, "class-count": class_count}
    for flag, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"--{flag}={count} must be at least 1. Leave it out for the default.")
    if image_size is not None:
        check_side("--image-size", image_size)
    side, source = image_size or _STREAMED_SIDE, _locate(source)
    if isinstance(source, Path) and source.is_dir() and not cifar.is_unpacked(source):
        from exgrad_jax.data.folders import read_folders

        # Classes are chosen before listing, so that ImageNet-100 never visits the other 900.
        found = read_folders(source, side, class_list, class_count)
    else:
        found = _read(source, side)
        found = classes.keep(found, classes.choose(found.classes, class_list, class_count))
    dataset = divide(found, train_size, val_size, test_size)
    if found.train.pixels is None:
        from exgrad_jax.data import encoded

        # All the images decide, so that a smaller sample has the same shape.
        shape = encoded.small_shape(found.parts.values()) if image_size is None else None
        return _map(dataset, lambda split: encoded.hold(split, shape) if shape else encoded.checked(split))
    if image_size is None or dataset.image_shape[:2] == (image_size, image_size):
        return dataset
    count = len(dataset.train) + len(dataset.val) + len(dataset.test)
    check_bytes(f"{dataset.name} at --image-size={image_size}", count * image_size**2 * dataset.image_shape[2])
    return _map(dataset, lambda split: _resized(split, image_size))


def _locate(source: str | Path | Mapping[str, Any]) -> str | Path | Mapping[str, Any]:
    """The file or folder that holds the data. Arrays, the digits and TFDS names have none and pass through."""
    if isinstance(source, Mapping) or source == "digits" or (isinstance(source, str) and source.startswith("tfds:")):
        return source
    if isinstance(source, str) and source in download.ARCHIVES:
        return download.fetch(source)
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise FileNotFoundError(f"--data={source} does not exist. Give digits, cifar10, cifar100, tfds:NAME or a path.")
    if path.is_file() or cifar.is_unpacked(path) or any((path / name).is_dir() for name in PART_NAMES):
        return path
    return cifar.find_cifar(path) or _find_npz(path) or path


def _read(source: str | Path | Mapping[str, Any], side: int) -> Source:
    if isinstance(source, Mapping):
        return arrays.read_arrays(source)
    if isinstance(source, Path):
        return arrays.read_npz(source) if source.suffix.lower() == ".npz" else cifar.read_cifar(source)
    if source == "digits":
        return arrays.read_digits()
    from exgrad_jax.data.tfds import read_tfds

    return read_tfds(source.removeprefix("tfds:"), side)


def _find_npz(folder: Path) -> Path | None:
    found = sorted(folder.glob("[!.]*.npz"))
    if len(found) > 1:
        raise ValueError(f"{folder} holds {len(found)} .npz files. Name one, as in --data={found[0]}.")
    return found[0] if found else None


def _map(dataset: Dataset, change: Callable[[Split], Split]) -> Dataset:
    return dataclasses.replace(dataset, train=change(dataset.train), val=change(dataset.val), test=change(dataset.test))


def _resized(split: Split, side: int) -> Split:
    from exgrad_jax.data.decoding import resized

    assert split.pixels is not None
    image = np.dtype((np.uint8, (side, side, split.pixels.shape[3])))
    return Split(np.fromiter((resized(pixels, side) for pixels in split.pixels), image, len(split)), split.labels)
