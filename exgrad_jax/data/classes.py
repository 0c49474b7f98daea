"""Class names: their order, keeping some of them, and matching those of two sources."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from exgrad_jax.data.dataset import Split
from exgrad_jax.data.formats import local_path
from exgrad_jax.data.splits import Source


def canonical(name: str) -> str:
    """The name with its accents composed, since macOS stores them decomposed."""
    return unicodedata.normalize("NFC", name)


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:12]) + (f", ... ({len(names):,} in all)" if len(names) > 12 else "")


def are_numbers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"[+-]?[0-9]+", name) for name in names)


def in_order(names: Iterable[str], rules: int) -> tuple[str, ...]:
    """The names sorted: by value if all are whole numbers, so that folders agree with arrays, and else as text."""
    ordered = sorted(names)
    return tuple(sorted(ordered, key=int) if rules > 1 and are_numbers(ordered) else ordered)


def read_names(flag: str, path: str | Path) -> list[str]:
    """The lines of a text file, without the empty ones."""
    text = local_path(flag, path).read_text(encoding="utf-8-sig", errors="replace")
    return [canonical(line.strip()) for line in text.splitlines() if line.strip()]


def read_class_order(classes: str | Path | Sequence[str]) -> tuple[str, ...]:
    """The names of a model's logits, given as they are or in a file."""
    names = read_names("--model-classes", classes) if isinstance(classes, str | Path) else list(map(str, classes))
    if len(names) < 2 or len(set(names)) < len(names):
        raise ValueError(
            f"--model-classes must name each of the model's classes once, one a line: {some(names) or 'it is empty'}."
        )
    return tuple(names)


def choose(classes: tuple[str, ...], class_list: str | Path | None, class_count: int | None) -> tuple[str, ...]:
    """The classes to keep, in the source's own order."""
    if class_list is not None:
        names = set(read_names("--class-list", class_list))
        if missing := sorted(names - set(classes)):
            raise ValueError(
                f"{class_list}: the data has no class {missing[0]!r} ({len(missing)} unknown in all). "
                f"List one name a line, in UTF-8, such as {classes[0]!r}."
            )
        classes = tuple(name for name in classes if name in names)
        if len(classes) < 2:
            raise ValueError(f"{class_list} must name at least two classes, one a line. It has {len(classes)}.")
    if class_count is not None:
        if class_count > len(classes):
            raise ValueError(f"--class-count={class_count} is more than the {len(classes)} classes found. Lower it.")
        drawn = np.random.RandomState(0).permutation(len(classes))[:class_count]
        classes = tuple(classes[index] for index in sorted(drawn))
    return classes


def keep(source: Source, classes: tuple[str, ...]) -> Source:
    """The images of `classes` alone, numbered in that order."""
    if classes == source.classes:
        return source
    numbers = {name: number for number, name in enumerate(classes)}
    new_labels = np.array([numbers.get(name, -1) for name in source.classes], np.int32)
    parts = {name: relabelled(part, new_labels) for name, part in source.parts.items()}
    return dataclasses.replace(source, classes=classes, parts=parts)


def relabelled(split: Split, new_labels: np.ndarray) -> Split:
    """The split with each label k replaced by `new_labels[k]`, and without the images for which that is -1."""
    labels = new_labels[split.labels]
    return Split(split.store, labels).take(np.flatnonzero(labels >= 0))


def match(
    what: str, found: Sequence[str], labels: np.ndarray, wanted: Sequence[str], allow_others: bool = False
) -> tuple[np.ndarray, list[str]]:
    """The number in a model's `wanted` classes of each class `found` in a source, or -1; and warnings.

    Every class that occurs in `labels` must have a match, or with `allow_others` at least one.
    """
    both = f"{what} has the classes {some(found)}, and the model has {some(wanted)}."
    if len(found) == len(wanted) and are_numbers(found) != are_numbers(wanted):
        places = np.array([int(name) for name in (found if are_numbers(found) else wanted)])
        if np.array_equal(np.sort(places), np.arange(len(places))):
            warning = f"{both} One side has only numbers, so they are matched by place. Check that the orders agree."
            return (places if are_numbers(found) else np.argsort(places)).astype(np.int32), [warning]

    def plain(name: str) -> str:  # The folder 007 is the class 7.
        return str(int(name)) if are_numbers([name]) else canonical(name)

    numbers = {spell(name): number for spell in (plain, canonical) for number, name in enumerate(wanted)}
    new_labels = np.array([numbers.get(name, numbers.get(plain(name), -1)) for name in found], np.int32)
    present = np.unique(labels)
    unknown = [found[label] for label in present if new_labels[label] < 0]
    if unknown and (not allow_others or len(unknown) == len(present)):
        raise ValueError(
            f"{both} Classes are matched by name, and the model has no class {unknown[0]!r}. "
            "Rename the class folders, or give the names under the key `classes` of the arrays. For a model "
            "without a run, check --model-classes."
        )
    return new_labels, []
