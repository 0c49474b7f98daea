"""The evaluation attacks, by name. Importing this does not import JAX."""

import importlib
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """An attack's `title` in tables, its `version`, and the `path` of its class as "file:Class" in this folder.

    Stored verdicts carry the version. Raise it whenever a release changes what the attack does. They also carry
    `budget`, the fields of `Budget` that the attack reads.
    """

    title: str
    version: int
    path: str
    budget: tuple[str, ...] = ("targets",)

    def load(self) -> Any:
        """The attack's class: an `EvaluationAttack`, built from a threat."""
        file, name = self.path.split(":")
        return getattr(importlib.import_module(f"{__package__}.{file}"), name)


ATTACKS: dict[str, Entry] = {
    "apgd-ce": Entry("APGD-CE", 1, "apgd:APGD", ("apgd_steps", "apgd_restarts")),
    "apgd-t": Entry("APGD-T", 1, "apgd:TargetedAPGD", ("apgd_steps", "apgd_restarts", "targets")),
    "fab-t": Entry("FAB-T", 1, "fab:FAB", ("fab_steps", "targets")),
    "square": Entry("Square", 1, "square:Square", ("square_queries",)),
}
AUTOATTACK: tuple[str, ...] = ("apgd-ce", "apgd-t", "fab-t", "square")
SCREEN = Entry("Screen", 1, "screen:Screen")  # It is a stage of the quick evaluation, with no figure of its own.
PGD_VERSION = RAND_VERSION = 1


def budget_of(name: str) -> tuple[str, ...]:
    """The budgets that a figure depends on. `name` is an attack, "pgd", "transfer", "autoattack", "quick" or "rand"."""
    if name in ("autoattack", "quick"):
        return tuple(dict.fromkeys(field for stage in AUTOATTACK for field in ATTACKS[stage].budget))
    others = {"clean": (), "pgd": ("pgd_steps",), "transfer": ("apgd_steps",), "rand": ("apgd_steps", "eot_samples")}
    return others[name] if name in others else find(name).budget


def find(name: str) -> Entry:
    """The entry called `name`, or a ValueError that lists the names."""
    if name not in (*ATTACKS, "screen"):
        raise ValueError(f"attack={name!r} is not a known attack. Choose from {', '.join(ATTACKS)}.")
    return ATTACKS.get(name, SCREEN)
