"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), from the binary or Python archive, packed or unpacked."""

import dataclasses
import gzip
import io
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from exgrad_jax.data import formats
from exgrad_jax.data.dataset import Split
from exgrad_jax.data.splits import Source

_PIXELS = 3 * 32 * 32
_MAX_BYTES = 2**30  # The official archives unpack to under a fifth of this.


@dataclasses.dataclass(frozen=True)
class _Layout:
    name: str
    train: tuple[str, ...]
    test: str
    meta: str

    @property
    def files(self) -> set[str]:
        return {*self.train, self.test, self.meta}


_LAYOUTS = (
    _Layout("cifar10", tuple(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin", "batches.meta.txt"),
    _Layout("cifar10", tuple(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta"),
    _Layout("cifar100", ("train.bin",), "test.bin", "fine_label_names.txt"),
    _Layout("cifar100", ("train",), "test", "meta"),
)
_FILES = set().union(*(layout.files for layout in _LAYOUTS))


def find_cifar(folder: Path) -> Path | None:
    """The copy of CIFAR that lies in `folder`, as in torchvision's `root`."""
    found = [path for path in sorted(folder.glob("cifar-10*")) if is_unpacked(path)]
    found += sorted(folder.glob("cifar-10*.tar.gz"))
    if len({path.name.startswith("cifar-100") for path in found}) > 1:
        raise ValueError(f"{folder} holds both CIFAR-10 and CIFAR-100. Name one, as in --data={found[0]}.")
    return found[0] if found else None


def read_cifar(path: Path) -> Source:
    files = _read_folder(path) if path.is_dir() else _read_archive(path)
    if not files:
        raise ValueError(f"{path} is a tar archive, but not of CIFAR. Unpack it first.\n{formats.SOURCES}")
    layout = max(_LAYOUTS, key=lambda layout: len(layout.files & files.keys()))
    if missing := sorted(layout.files - files.keys()):
        raise ValueError(f"{path} lacks {missing[0]}, so it is not a whole copy of CIFAR. Unpack other archives first.")
    classes: tuple[str, ...] = ()
    batches = []
    for name in (layout.meta, *layout.train, layout.test):
        try:
            if name == layout.meta:
                classes = _class_names(layout, files[name])
            else:
                batches.append(_batch(layout, files.pop(name), len(classes)))
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ValueError(f"{path / name} is damaged or cut short ({error}). Fetch the archive again.") from error
    *train, test = batches
    if len({len(labels) for _, labels in train}) > 1:
        short = min(zip(layout.train, train, strict=True), key=lambda named: len(named[1][1]))[0]
        raise ValueError(f"{path / short} has fewer images than the other batches. Fetch the archive again.")
    joined = Split(np.concatenate([images for images, _ in train]), np.concatenate([labels for _, labels in train]))
    return Source(layout.name, classes, {"train": joined, "test": Split(*test)}, ordered=True)


def is_unpacked(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES - {"test", "meta"})


def _check_size(path: Path, size: int) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"{path} holds over {_MAX_BYTES:,} bytes, so it is not CIFAR. Unpack other archives first.")


def _read_folder(folder: Path) -> dict[str, bytes]:
    paths = [folder / name for name in _FILES if (folder / name).is_file()]
    _check_size(folder, sum(path.stat().st_size for path in paths))
    return {path.name: path.read_bytes() for path in paths}


def _read_archive(path: Path) -> dict[str, bytes]:
    files, size = {}, 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                _check_size(path, size := size + member.size)
                name = PurePosixPath(member.name).name
                if name in _FILES and member.isfile() and (file := archive.extractfile(member)):
                    files[name] = file.read()
            archive.fileobj.read(2**20)  # gzip checks its CRC only on reaching the end.
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}). Fetch the archive again.") from error
    return files


def _class_names(layout: _Layout, content: bytes) -> tuple[str, ...]:
    if layout.meta.endswith(".txt"):
        names = content.decode("utf-8-sig").split()
    else:
        names = _unpickle(content)["label_names" if layout.name == "cifar10" else "fine_label_names"]
    if len(names) != int(layout.name.removeprefix("cifar")):
        raise ValueError(f"{len(names)} class names")
    return tuple(names)


def _batch(layout: _Layout, content: bytes, classes: int) -> tuple[np.ndarray, np.ndarray]:
    fine = layout.name == "cifar100"
    if layout.test.endswith(".bin"):
        records = np.frombuffer(content, np.uint8).reshape(-1, fine + 1 + _PIXELS)
        pixels, labels = records[:, -_PIXELS:], records[:, int(fine)]
    else:
        batch = _unpickle(content)
        pixels, labels = batch["data"], np.array(batch["fine_labels" if fine else "labels"])
    if pixels.dtype != np.uint8 or labels.min() < 0 or labels.max() >= classes:
        raise ValueError("pixels or labels out of range")
    planes = pixels.reshape(len(labels), 3, 32, 32)
    return np.stack([planes[:, channel] for channel in range(3)], axis=-1), labels.astype(np.int32)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds plain containers and arrays of bytes. NumPy never sees the pickle's own dtype, which could be `object`."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in the old protocol.
            return lambda text, _: text
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which CIFAR never does")


class _Recorded:
    """Stands in for an array or a dtype, and only keeps what the pickle says about it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray:
        _, shape, dtype, fortran, content = self.state
        if dtype.arguments[0] != "u1":
            raise ValueError("an array that is not of bytes")
        content = content.encode("latin1") if isinstance(content, str) else content
        return np.frombuffer(content, np.uint8).reshape(shape, order="F" if fortran else "C")


def _unpickle(content: bytes) -> dict[str, Any]:
    loaded = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    return {key: value.array() if isinstance(value, _Recorded) else value for key, value in loaded.items()}
