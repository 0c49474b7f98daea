"""The evaluation attacks, by name. Importing this does not import JAX."""

import importlib
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """An attack's `title` in tables, its `version`, and the `path` of its class as "file:Class" in this folder.

    Stored verdicts carry the version. Raise it whenever a release changes what the attack does.
    """

    title: str
    version: int
    path: str

    def load(self) -> Any:
        """The attack's class: an `EvaluationAttack`, built from a threat."""
        file, name = self.path.split(":")
        return getattr(importlib.import_module(f"{__package__}.{file}"), name)


ATTACKS: dict[str, Entry] = {
    "apgd-ce": Entry("APGD-CE", 1, "apgd:APGD"),
    "apgd-t": Entry("APGD-T", 1, "apgd:TargetedAPGD"),
    "fab-t": Entry("FAB-T", 1, "fab:FAB"),
    "square": Entry("Square", 1, "square:Square"),
}
AUTOATTACK: tuple[str, ...] = ("apgd-ce", "apgd-t", "fab-t", "square")
PGD_VERSION = 1


def find(name: str) -> Entry:
    """The entry called `name`, or a ValueError that lists the names."""
    if name not in ATTACKS:
        raise ValueError(f"attack={name!r} is not a known attack. Choose from {', '.join(ATTACKS)}.")
    return ATTACKS[name]
