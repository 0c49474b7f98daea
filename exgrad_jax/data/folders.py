"""Folders of images: listing each split's files and their labels, without opening any."""

import collections
import csv
import dataclasses
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from exgrad_jax.data import layout
from exgrad_jax.data.classes import canonical, choose, in_order, read_names, some
from exgrad_jax.data.dataset import RULES, Split, digest
from exgrad_jax.data.encoded import Encoded, files_of
from exgrad_jax.data.limits import MAX_FILE_BYTES
from exgrad_jax.data.splits import Source

ImagesByClass = Mapping[str, Iterable[os.DirEntry[str]]]
_CLOCK_STEP_SECONDS = 2  # The coarsest file times in common use, FAT's.


@dataclasses.dataclass(frozen=True, eq=False)
class _Files:
    """Paths below `location`, in an array: a million Python strings would take several times the memory."""

    location: str
    paths: np.ndarray
    stamps: np.ndarray

    def read(self, index: int) -> bytes:
        return Path(self.name(index)).read_bytes()

    def name(self, index: int) -> str:
        return f"{self.location}/{os.fsdecode(self.paths[index])}"

    def old_identity(self, index: int) -> str:
        return f"{canonical(os.fsdecode(self.paths[index]))} {Path(self.name(index)).stat().st_size}"


def read_folders(root: Path, class_list: str | Path | None, class_count: int | None, rules: int) -> Source:
    """Lists the files of the chosen classes only, so that ImageNet-100 never visits the other 900."""
    parts, warnings = layout.find_parts(root) if rules > 1 else (layout.find_old_parts(root), [])
    parts = {"train" if part == "all" else part: folder for part, folder in parts.items()}
    seen: dict[Path, Path] = {}
    images = {part: _images_by_class(root, folder, seen) for part, folder in parts.items()}
    if len(images.get("train", ())) < 2:
        raise layout.refusal(root, "holds no training images in two or more class folders")
    for part, found in images.items():
        if class_list is None and (extra := sorted(found.keys() - images["train"].keys())):
            raise ValueError(
                f"{parts[part]} has the class {extra[0]!r}, which {parts['train']} lacks. Its classes are "
                f"{some(list(images['train']))}. Add the class there, or leave it out with --class-list."
            )
    classes = in_order(choose(in_order(images["train"], rules), class_list, class_count), rules)
    splits = {part: _split(parts[part], found, classes) for part, found in images.items()}
    if len(empty := np.setdiff1d(np.arange(len(classes)), splits["train"].labels)):
        raise layout.refusal(parts["train"] / classes[empty[0]], "has no images. Fill it, or use --class-list")
    return Source(root.resolve().name, classes, splits, warnings=tuple(warnings))


def read_test_folder(root: Path, known: Collection[str]) -> Source:
    """Lists one part only: the test split, or else the validation split, or else whatever there is."""
    parts, warnings = layout.find_parts(root, known)
    part = next((part for part in ("test", "val", "all", "train") if part in parts), None)
    if part is None or not (images := _images_by_class(root, parts[part], {})):
        raise layout.refusal(root, "holds no test images in class folders")
    training_classes = _images_by_class(root, parts["train"], {}) if "train" in parts else {}
    classes = in_order({*images, *training_classes}, RULES)
    if not len(split := _split(parts[part], images, classes)):
        raise layout.refusal(root, "has class folders with no test images in them")
    return Source(root.resolve().name, classes, {"test" if part == "all" else part: split}, warnings=tuple(warnings))


def listed(split: Split, test_list: str | Path) -> Split:
    """The files that a list names, each by the end of its path: as class/file, or by its name if no other has that."""
    records, lines = files_of(split).records, read_names("--test-list", test_list)
    ends = [Path(line.replace("\\", "/")).as_posix() for line in lines]
    rows: dict[str, list[int]] = {end: [] for end in ends}
    depths = {end.count("/") + 1 for end in rows}
    for row, index in enumerate(files_of(split).indices):
        path = canonical(records.name(index)).replace(os.sep, "/")
        for end in {"/".join(path.rsplit("/", depth)[-depth:]) for depth in depths}:
            if end in rows:
                rows[end].append(row)
    chosen: dict[int, None] = {}
    for line, end in zip(lines, ends, strict=True):
        found = rows[end]
        if len(found) != 1 or found[0] in chosen:
            cause = "matches no test image" if not found else "matches several" if found[1:] else "is listed twice"
            example = "/".join(Path(records.name(0)).parts[-2:])
            raise ValueError(f"{test_list}: {line[:80]!r} {cause}. List one file a line, in UTF-8, such as {example}.")
        chosen[found[0]] = None
    if not chosen:
        raise ValueError(f"{test_list} names no image.")
    return split.take(np.sort(list(chosen)))


def _images_by_class(root: Path, parent: Path, seen: dict[Path, Path]) -> ImagesByClass:
    """Each class's files. They are listed only when iterated over."""
    if layout.is_annotated(parent):
        return _annotated(parent)
    folders, images = layout.entries(parent)
    if images:
        raise layout.refusal(root, f"has an image in no class folder, {images[0].path}")
    named = {canonical(folder.name): _walk(folder, seen) for folder in folders}
    if len(named) < len(folders):
        raise ValueError(f"{parent} has two folders whose names differ only in how accents are stored. Merge them.")
    return named


def _annotated(parent: Path) -> ImagesByClass:
    """Tiny ImageNet's validation images. Each line of the annotations starts with a file's name and its class."""
    path = parent / layout.ANNOTATIONS
    rows = csv.reader(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), delimiter="\t")
    class_of = {row[0].strip(): row[1].strip() for row in rows if len(row) > 1}
    images = collections.defaultdict(list)
    for image in layout.entries(parent / "images")[1]:
        if image.name not in class_of:
            raise ValueError(
                f"{path} gives no class for {image.name}. Each image needs a line, in UTF-8, that starts with its "
                "name, a tab and its class."
            )
        images[class_of[image.name]].append(image)
    return dict(images)


def _walk(folder: Path, seen: dict[Path, Path]) -> Iterator[os.DirEntry[str]]:
    if (first := seen.setdefault(folder.resolve(), folder)) != folder:
        raise ValueError(f"{folder} and {first} are one folder, whose images would count twice. Remove the link.")
    folders, images = layout.entries(folder)
    yield from images
    for child in folders:
        yield from _walk(child, seen)


def _split(root: Path, images: ImagesByClass, classes: tuple[str, ...]) -> Split:
    paths, stamps, start = [], [], len(os.fsencode(root / "x")) - 1
    for name in classes:
        found = list(images.get(name, ()))
        paths.append(np.array([os.fsencode(image.path)[start:] for image in found], np.bytes_))
        stamps.append(np.array([_stamp(image.path) for image in found], np.uint64))
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), [len(found) for found in paths])
    files = _Files(str(root.absolute()), np.concatenate(paths), np.concatenate(stamps))
    return Split(Encoded(files, np.arange(len(labels))), labels)


def _stamp(path: str) -> int:
    """A hash of the file's status, which any write changes. It also refuses a file of an impossible size."""
    status = Path(path).stat()
    if not 0 < status.st_size <= MAX_FILE_BYTES:
        raise ValueError(f"{path} has {status.st_size:,} bytes, outside 1 to {MAX_FILE_BYTES:,}. Remove it.")
    if abs(time.time() - status.st_ctime) < _CLOCK_STEP_SECONDS:
        return 0  # A file this new could be written again without a change in its times.
    fields = (Path(path).parts[-2:], status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return digest(ascii(fields).encode())
