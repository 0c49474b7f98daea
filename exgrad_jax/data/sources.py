"""From what the user names as `--data` to a `Dataset`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exgrad_jax.data import arrays, cifar, classes, download
from exgrad_jax.data.dataset import Dataset
from exgrad_jax.data.splits import Source, divide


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
    found = _read(source)
    found = classes.keep(found, classes.choose(found.classes, class_list, class_count))
    return divide(found, train_size, val_size, test_size)


def _read(source: str | Path | Mapping[str, Any]) -> Source:
    if isinstance(source, Mapping):
        return arrays.read_arrays(source)
    if source == "digits":
        return arrays.read_digits()
    if isinstance(source, str) and source in download.ARCHIVES:
        return cifar.read_cifar(download.fetch(source))
    path = Path(source).expanduser()
    if path.is_file():
        return arrays.read_npz(path) if path.suffix.lower() == ".npz" else cifar.read_cifar(path)
    if path.is_dir() and (archive := cifar.find_cifar(path)):
        return cifar.read_cifar(archive)
    if len(files := list(path.glob("[!.]*.npz"))) == 1:
        return arrays.read_npz(files[0])
    raise FileNotFoundError(f"--data={source} does not exist. Give digits, cifar10, cifar100, tfds:NAME or a path.")
