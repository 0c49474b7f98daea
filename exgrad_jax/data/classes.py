"""Keeping some of a source's classes, by a list of names or by a fixed draw."""

import dataclasses
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from exgrad_jax.data.dataset import Split
from exgrad_jax.data.splits import Source


def canonical(name: str) -> str:
    """One spelling of accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)


def choose(classes: tuple[str, ...], class_list: str | Path | None, class_count: int | None) -> tuple[str, ...]:
    """The classes to keep, in the source's own order."""
    if class_list is not None:
        text = Path(class_list).expanduser().read_text(encoding="utf-8-sig", errors="replace")
        names = {canonical(line.strip()) for line in text.splitlines()} - {""}
        if missing := sorted(names - set(classes)):
            raise ValueError(
                f"{class_list}: the data has no class {missing[0]!r} ({len(missing)} unknown in all). "
                f"List one name a line, in UTF-8, such as {classes[0]!r}."
            )
        classes = tuple(name for name in classes if name in names)
    if class_count is not None:
        if class_count > len(classes):
            raise ValueError(f"--class-count={class_count} is more than the {len(classes)} classes found. Lower it.")
        drawn = np.random.RandomState(0).permutation(len(classes))[:class_count]
        classes = tuple(classes[index] for index in sorted(drawn))
    return classes


def keep(source: Source, classes: tuple[str, ...]) -> Source:
    """The images of `classes` alone, numbered from 0."""
    if classes == source.classes:
        return source
    numbers = {name: number for number, name in enumerate(classes)}
    renumber = np.array([numbers.get(name, -1) for name in source.classes], np.int32)
    parts: dict[str, Any] = {}
    for name, part in source.parts.items():
        labels = renumber[part.labels]
        parts[name] = Split(part.store, labels).take(np.flatnonzero(labels >= 0))
    return dataclasses.replace(source, classes=classes, **parts)
