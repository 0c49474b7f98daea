"""Each test image's verdict under each attack, kept in a file, and the accuracies that follow from them."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exgrad_jax.attacks.catalog import ATTACKS, AUTOATTACK
from exgrad_jax.attacks.verdicts import UNTRIED, Verdicts
from exgrad_jax.runs import files
from exgrad_jax.runs.results import attack_versions, column

_SINGLE = ("clean", "pgd", *ATTACKS)


class VerdictStore(Verdicts):
    """For one model, test set, threat and seed, which `path` is named after. Evaluations of any size add to it."""

    def __init__(self, path: Path, labels: np.ndarray) -> None:
        super().__init__(len(labels))
        self.path, self.labels = path, labels
        self.warnings: list[str] = []

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {name: self.table[name] for name in _SINGLE}

    def read(self) -> None:
        """Takes up the file's verdicts, except those of an attack that has been changed since."""
        if not self.path.exists():
            return
        stored = files.read_arrays(self.path, "Delete it, and its images will be attacked again.")
        versions = json.loads(str(stored.get("versions", "{}")))
        for name in _SINGLE:
            if (key := column(name)) in stored and versions.get(key, 1) == attack_versions().get(key, 1):
                self.table[name] = stored[key]
        self.warnings = json.loads(str(stored["warnings"]))

    def write(self) -> None:
        notes = {
            "labels": self.labels,
            "warnings": json.dumps(self.warnings),
            "versions": json.dumps(attack_versions()),
        }
        files.write_arrays(self.path, {column(name): verdicts for name, verdicts in self.columns.items()} | notes)

    def add_warnings(self, warnings: Iterable[str]) -> None:
        """Keeps one of each kind, although a count in it may grow."""
        for warning in warnings:
            if _without_digits(warning) not in map(_without_digits, self.warnings):
                self.warnings.append(warning)

    def summary(self, indices: np.ndarray, classes: Sequence[str], asked: Iterable[str] = ()) -> dict[str, Any]:
        """Accuracies in % on these images. An attack that never ran has none, unless it was `asked` for."""
        tried = {name for name in _SINGLE if np.any(self.table[name][indices] != UNTRIED)}
        wanted = {*asked, *tried, *(["autoattack"] if AUTOATTACK[-1] in tried else [])}
        attacks: dict[str, Any] = {name: (name,) for name in _SINGLE} | {"autoattack": AUTOATTACK}
        robust = {
            column(name): self.survivors(own, indices) if name in wanted else None for name, own in attacks.items()
        }
        known = {name: right for name, right in robust.items() if right is not None}
        stages = {column(name): self.survivors(AUTOATTACK[: i + 1], indices) for i, name in enumerate(AUTOATTACK)}
        labels = self.labels[indices]
        sizes, hits = np.bincount(labels), {name: np.bincount(labels, right) for name, right in known.items()}
        return {
            "images": len(indices),
            **{name: _percent(known[name]) if name in known else None for name in robust},
            "error": {name: standard_error(right) for name, right in known.items()},
            "cumulative": {name: _percent(left) for name, left in stages.items() if left is not None},
            "by_class": [
                {"class": classes[label], "images": int(sizes[label])}
                | {name: float(100 * right[label] / sizes[label]) for name, right in hits.items()}
                for label in np.flatnonzero(sizes).tolist()
            ],
        }


def standard_error(right: np.ndarray) -> float:
    """Half the width of Wilson's interval for one deviation. Unlike sqrt(p (1 - p) / n), it is not 0 at 0 or 100%."""
    count, share = len(right), float(right.mean())
    return 100 * math.sqrt(count * share * (1 - share) + 0.25) / (count + 1)


def _percent(right: np.ndarray) -> float:
    return 100 * int(right.sum()) / len(right)


def _without_digits(text: str) -> str:
    return "".join(character for character in text if not character.isdigit())
