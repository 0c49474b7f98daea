"""Folders of images: `train/` with `val/`, `test/` or both, or class folders alone."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from exgrad_jax.data.classes import canonical, choose
from exgrad_jax.data.dataset import Split
from exgrad_jax.data.encoded import Encoded
from exgrad_jax.data.limits import MAX_FILE_BYTES, check_classes
from exgrad_jax.data.splits import PART_NAMES, Source

_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")
_READABLE = (*_JPEG, ".png", ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff", ".avif")
_UNREADABLE = (".heic", ".heif", ".jxl", ".jp2", ".dcm")
_CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")


@dataclasses.dataclass(frozen=True, eq=False)
class _Files:
    """Paths below `root`, in an array: a million Python strings would take several times the memory."""

    root: Path
    paths: np.ndarray
    sizes: np.ndarray

    def read(self, index: int) -> bytes:
        return Path(self.name(index)).read_bytes()

    def name(self, index: int) -> str:
        return f"{self.root}/{os.fsdecode(self.paths[index])}"

    def identity(self, index: int) -> str:
        return f"{canonical(os.fsdecode(self.paths[index]))} {self.sizes[index]}"

    def looks_whole(self, index: int) -> bool:
        if not (name := self.name(index)).lower().endswith((*_JPEG, ".png")):
            return True
        with Path(name).open("rb", buffering=0) as file:
            file.seek(max(0, self.sizes[index] - 8))
            return file.read(8).endswith(_ENDINGS)


def read_folders(root: Path, side: int, class_list: str | Path | None, class_count: int | None) -> Source:
    """Lists the files of the chosen classes, and opens none."""
    parts = _parts(root)
    folders = {part: _class_folders(path) for part, path in parts.items()}
    for part, found in folders.items():
        if class_list is None and (extra := sorted(found.keys() - folders["train"].keys())):
            raise ValueError(
                f"{parts[part]} has the class {extra[0]!r}, which {parts['train']} lacks. "
                "Add it there, or leave it out with --class-list."
            )
    if not folders["train"]:
        raise ValueError(f"{root} holds no data: no CIFAR copy, no .npz file, and no images as CLASS/FILE.")
    classes = choose(tuple(sorted(folders["train"])), class_list, class_count)
    check_classes(root, len(classes))
    if parts["train"] == root:
        _check_not_splits(root, folders["train"])
    seen: dict[Path, Path] = {}
    splits = {part: _split(parts[part], found, classes, side, seen) for part, found in folders.items()}
    if len(empty := np.setdiff1d(np.arange(len(classes)), splits["train"].labels)):
        raise ValueError(f"{folders['train'][classes[empty[0]]]} has no images. Fill it, or use --class-list.")
    return Source(root.resolve().name, classes, splits["train"], splits.get("val"), splits.get("test"))


def _entries(folder: Path) -> tuple[list[Path], list[os.DirEntry[str]]]:
    """The subfolders and the image files, in an order that no file system changes."""
    folders, images = [], []
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: canonical(entry.name))
    for entry in entries:
        if entry.name.startswith(_CLUTTER):
            continue
        if entry.is_dir():
            folders.append(Path(entry))
        elif entry.is_symlink() and not entry.is_file():
            raise FileNotFoundError(f"{entry.path} links to something that is missing. Mend or remove the link.")
        elif entry.name.lower().endswith(_READABLE):
            images.append(entry)
        elif entry.name.lower().endswith(_UNREADABLE):
            raise ValueError(f"{entry.path} is in a format that cannot be read. Convert it to JPEG or PNG.")
    return folders, images


def _parts(root: Path) -> dict[str, Path]:
    parts: dict[str, Path] = {}
    for folder in _entries(root)[0]:
        if (part := PART_NAMES.get(folder.name.lower())) and parts.setdefault(part, folder) != folder:
            raise ValueError(f"{root} has both {parts[part].name}/ and {folder.name}/. Keep one of them.")
    # A train/ with no folders in it is a class of railway trains, as in CIFAR-100.
    return parts if "train" in parts and _entries(parts["train"])[0] else {"train": root}


def _class_folders(parent: Path) -> dict[str, Path]:
    folders, images = _entries(parent)
    if images:
        raise ValueError(f"{images[0].path} is in no class folder. Arrange the images as {parent}/CLASS/FILE.")
    named = {canonical(folder.name): folder for folder in folders}
    if len(named) < len(folders):
        raise ValueError(f"{parent} has two folders whose names differ only in how accents are stored. Merge them.")
    return named


def _check_not_splits(root: Path, folders: dict[str, Path]) -> None:
    """Splits under other names would otherwise be learnt as classes."""
    inner = collections.Counter(child.name for folder in folders.values() for child in _entries(folder)[0])
    shared = [name for name, count in inner.items() if count > 1]
    if len(shared) > 1 or set(map(str.lower, folders)) <= PART_NAMES.keys():
        raise ValueError(
            f"{root}: the folders {', '.join(list(folders)[:3])} do not look like one class each. "
            "Arrange the images as train/CLASS/FILE and test/CLASS/FILE, or as CLASS/FILE."
        )


def _walk(folder: Path, seen: dict[Path, Path]) -> Iterator[os.DirEntry[str]]:
    if (first := seen.setdefault(folder.resolve(), folder)) != folder:
        raise ValueError(f"{folder} and {first} are one folder, whose images would count twice. Remove the link.")
    folders, images = _entries(folder)
    yield from images
    for child in folders:
        yield from _walk(child, seen)


def _split(root: Path, folders: dict[str, Path], classes: tuple[str, ...], side: int, seen: dict[Path, Path]) -> Split:
    paths, sizes, start = [], [], len(os.fsencode(root / "x")) - 1
    for name in classes:
        images = list(_walk(folders[name], seen)) if name in folders else []
        for image in images:
            if not 0 < (size := image.stat().st_size) <= MAX_FILE_BYTES:
                raise ValueError(f"{image.path} has {size:,} bytes, outside 1 to {MAX_FILE_BYTES:,}. Remove it.")
        paths.append(np.array([os.fsencode(image.path)[start:] for image in images], np.bytes_))
        sizes.append(np.array([image.stat().st_size for image in images], np.int32))
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), [len(found) for found in paths])
    files = _Files(root.absolute(), np.concatenate(paths), np.concatenate(sizes))
    return Split(Encoded(files, np.arange(len(labels)), side), labels)
