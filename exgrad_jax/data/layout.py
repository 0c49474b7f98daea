"""Which folders are splits and which are classes."""

import collections
import itertools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from exgrad_jax.data import formats
from exgrad_jax.data.classes import canonical, some
from exgrad_jax.data.splits import PART_NAMES

Splits = dict[str, list[Path]]  # The folders that are named as each split.

_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")
_READABLE = (*_JPEG, ".png", ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff", ".avif")
_UNREADABLE = (".heic", ".heif", ".jxl", ".jp2", ".dcm")
_CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
# Words in the name of a split. The "other" splits are recognised so that they are not taken for classes.
_SPLIT_WORDS = PART_NAMES | dict.fromkeys(
    ("pred", "predict", "prediction", "unlabeled", "unlabelled", "eval", "evaluation", "dev", "holdout"), "other"
)
_IMAGE_FOLDERS = {"images", "imgs", "jpegimages"}
ANNOTATIONS = "val_annotations.txt"  # Tiny ImageNet's labels for val/images/.


def entries(folder: Path) -> tuple[list[Path], list[os.DirEntry[str]]]:
    """The subfolders and the image files, in the same order on every file system."""
    folders, images = [], []
    with os.scandir(folder) as listing:
        found = sorted(listing, key=lambda entry: canonical(entry.name))
    for entry in found:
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


def find_parts(root: Path, known: Collection[str] = ()) -> tuple[dict[str, Path], list[str]]:
    """The folders that hold the classes of "train", "val" and "test", or of "all" if there are no splits; and warnings.

    `known` names classes that are expected, which are never taken for splits or for wrappers around the classes.
    """
    top = _unwrapped(root, {*known, *PART_NAMES})
    folders = entries(top)[0]
    if {canonical(folder.name) for folder in folders} <= set(known):
        return {"all": top}, []
    if not (splits := _find_splits(folders)):
        if _cannot_be_classes(folders) or _hold_the_same_classes(folders):
            raise _not_classes(root, folders)
        return {"all": top}, []

    parts: dict[str, Path] = {}
    warnings = []
    for part in (part for part in ("train", "val", "test") if part in splits):
        first, *others = splits[part]
        if others:
            raise refusal(root, f"has both {first.name}/ and {others[0].name}/, so its {part} split is ambiguous")
        folders.remove(first)
        folder = _unwrapped(first, known)
        if part == "train":
            if _cannot_be_classes(classes := entries(folder)[0]):
                raise _not_classes(root, classes)
            known = {*known, *(canonical(child.name) for child in classes)}
        elif _is_unlabelled(folder, known):
            warnings.append(f"{first} is not used, because its images are not in class folders.")
            continue
        parts[part] = folder
    if unused := [f"{folder.name}/" for folder in folders if _is_image(_example(folder))]:
        used = [f"{folder.relative_to(top)}/" for folder in parts.values()]
        warnings.append(f"{top}: the images in {some(unused)} are not used, only those in {some(used)}.")
    return parts, warnings


def find_old_parts(root: Path) -> dict[str, Path]:
    """The same under rules 1, which know only the plain names of the splits."""
    parts = {PART_NAMES[name]: folder for folder in entries(root)[0] if (name := folder.name.lower()) in PART_NAMES}
    return parts if "train" in parts and entries(parts["train"])[0] else {"all": root}


def is_annotated(folder: Path) -> bool:
    """Whether this is Tiny ImageNet's val/ as it is unpacked."""
    return (folder / ANNOTATIONS).is_file() and (folder / "images").is_dir() and bool(entries(folder / "images")[1])


def refusal(root: Path, problem: str) -> ValueError:
    """An error that shows the layout found, by one file from each of the first folders."""
    children = [path for path in sorted(_unwrapped(root).iterdir()) if not path.name.startswith(_CLUTTER)]
    found = []
    for path in map(_example, sorted(children, key=Path.is_file)[:6]):
        kind = f" ({formats.describe(path)})" if path.is_file() and not _is_image(path) else ""
        found.append(f"{path.relative_to(root)}{kind}")
    return ValueError(f"{root} {problem}. Found: {', '.join(found) or 'nothing'}.\n{formats.SOURCES}")


def _unwrapped(folder: Path, stop: Collection[str] = ()) -> Path:
    """Descends through folders that hold only one folder of folders, as unpacked downloads do."""
    folders, images = entries(folder)
    if images or len(folders) != 1 or folders[0].resolve() in (folder.resolve(), *folder.resolve().parents):
        return folder
    name = canonical(folders[0].name)
    if name in stop or name.lower() in stop or not entries(folders[0])[0]:
        return folder
    return _unwrapped(folders[0], stop)


def _find_splits(folders: list[Path]) -> Splits:
    """The folders that are splits, or none if they are classes. Plain names win over others, such as train_old/."""
    plain = _by_split(folder for folder in folders if folder.name.lower() in PART_NAMES)
    for splits in (plain, *_named_alike(folders)):
        # A train/ with no folders in it is a class of railway trains, as in CIFAR-100.
        if "train" in splits and entries(splits["train"][0])[0]:
            return splits
        # With no training split, there must be nothing else: a valid/ beside an invalid/ is a class.
        if "train" not in splits and len(splits) == len(folders):
            return splits
    return {}


def _named_alike(folders: list[Path]) -> list[Splits]:
    """Each group of folders whose names differ only in the split: seg_train and seg_test, but not test_tube."""
    groups = collections.defaultdict(list)
    for folder in folders:
        groups[tuple(word for word in _words(folder) if word not in _SPLIT_WORDS)].append(folder)
    return [splits for splits in map(_by_split, groups.values()) if len(splits) > 1]


def _by_split(folders: Iterable[Path]) -> Splits:
    splits: Splits = {}
    for folder in folders:
        if part := _split_named(folder):
            splits.setdefault(part, []).append(folder)
    return splits


def _split_named(folder: Path) -> str | None:
    """The split that a name such as seg_train, TestSet or val2017 suggests."""
    return next((_SPLIT_WORDS[word] for word in _words(folder) if word in _SPLIT_WORDS), None)


def _words(folder: Path) -> list[str]:
    """The words of a folder's name, in lower case and without an ending such as that of trainset."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)
    return [re.sub(r"(?<=.)(set|data|images)$", "", word.lower()) for word in words]


def _is_unlabelled(folder: Path, known: Collection[str]) -> bool:
    """Whether the images lie directly in a split, or all in one folder such as test/images/."""
    folders, images = entries(folder)
    if len(folders) != 1 or is_annotated(folder):
        return bool(images) and not folders
    name = canonical(folders[0].name)
    return name not in known and (name.lower() in {*_IMAGE_FOLDERS, "unknown"} or bool(_split_named(folders[0])))


def _cannot_be_classes(folders: list[Path]) -> bool:
    """Whether the names cannot be those of classes, as with train/ and test/ alone, or images/ beside masks/."""
    are_splits = all(map(_split_named, folders)) and bool(_named_alike(folders))
    return are_splits or any(folder.name.lower() in _IMAGE_FOLDERS for folder in folders)


def _hold_the_same_classes(folders: list[Path]) -> bool:
    """Whether two or more names recur inside the folders, as in splits with unusual names."""
    inner = (folder / folder.name if (folder / folder.name).is_dir() else folder for folder in folders)
    counts = collections.Counter(child.name for folder in inner for child in entries(folder)[0])
    return sum(count > 1 for count in counts.values()) > 1


def _not_classes(root: Path, folders: list[Path]) -> ValueError:
    names = some([folder.name for folder in folders])
    return refusal(root, f"has the folders {names}, which do not look like one class each")


def _example(path: Path) -> Path:
    """One of the first images below `path`, or else one of its first files, or else `path` itself."""
    files: list[Path] = []
    for folder, children, names in itertools.islice(os.walk(path), 20):
        children[:] = sorted(child for child in children if not child.startswith(_CLUTTER))
        files += [Path(folder, name) for name in sorted(names)[:20] if not name.startswith(_CLUTTER)]
    return min(files, key=lambda file: not _is_image(file), default=path)


def _is_image(path: Path) -> bool:
    return path.name.lower().endswith(_READABLE)
