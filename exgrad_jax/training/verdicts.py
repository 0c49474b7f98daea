"""Each test image's verdict under each attack, and the accuracies that follow from them."""

import json
import math
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from exgrad_jax.training.run import Run, write_arrays

UNTRIED, BROKEN, SURVIVED = -1, 0, 1
STAGES = ("apgd_ce", "apgd_t", "fab_t", "square")
ALONE = ("clean", "pgd", *STAGES)
HEADLINE = ("clean", "pgd", "apgd_ce", "apgd_t", "autoattack")
_SETTING = ("weights", "data", "norm", "epsilon", "seed")


class Verdicts:
    """For one checkpoint, threat, seed and test set. Evaluations of any size and attacks add to the same table."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        self.table = {name: np.full(len(labels), UNTRIED, np.int8) for name in ALONE}
        self.warnings: list[str] = []

    def read(self, path: Path) -> None:
        try:
            with np.load(path) as stored:
                self.table = {name: stored[name] for name in ALONE}
                self.warnings = json.loads(str(stored["warnings"]))
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged. Delete it, and its images will be attacked again.") from error

    def write(self, path: Path) -> None:
        write_arrays(path, self.table | {"labels": self.labels, "warnings": json.dumps(self.warnings)})

    def untried(self, attack: str, count: int, after: tuple[str, ...] = ()) -> np.ndarray:
        """Those of the first `count` images that `attack` has yet to try, less those that `after` broke."""
        return np.flatnonzero((self.table[attack][:count] == UNTRIED) & ~self._broken(after, count))

    def survivors(self, attacks: tuple[str, ...], count: int) -> np.ndarray | None:
        """Which images are right when clean and under all of `attacks`; `None` until that is known of every one."""
        survived = np.all([self.table[name][:count] == SURVIVED for name in ("clean", *attacks)], 0)
        return survived if np.all(survived | self._broken(attacks, count)) else None

    def summary(self, count: int, classes: list[str], asked: Iterable[str] = ()) -> dict[str, Any]:
        """Accuracies in % on the first `count` images. An attack that never ran has none, unless it was `asked` for."""
        tried = {name for name in ALONE if np.any(self.table[name][:count] != UNTRIED)}
        wanted = {*asked, *tried, *(["autoattack"] if "square" in tried else [])}
        attacks = {name: (name,) for name in ALONE} | {"autoattack": STAGES}
        columns = {name: self.survivors(own, count) if name in wanted else None for name, own in attacks.items()}
        known = {name: column for name, column in columns.items() if column is not None}
        stages = {name: self.survivors(STAGES[: i + 1], count) for i, name in enumerate(STAGES)}
        members = {label: self.labels[:count] == label for label in np.unique(self.labels[:count])}
        return {
            "images": count,
            **{name: _percent(known[name]) if name in known else None for name in columns},
            "error": {name: _standard_error(column) for name, column in known.items()},
            "cumulative": {name: _percent(left) for name, left in stages.items() if left is not None},
            "by_class": [
                {"class": classes[label], "images": int(mine.sum())} | {n: _percent(c[mine]) for n, c in known.items()}
                for label, mine in members.items()
            ],
        }

    def _broken(self, attacks: tuple[str, ...], count: int) -> np.ndarray:
        return np.any([self.table[name][:count] == BROKEN for name in ("clean", *attacks)], 0)


def add_evaluation(run: Run, evaluation: dict[str, Any], own: dict[str, Any] | None, finished: bool = False) -> None:
    """Puts an evaluation in results.json. `own` is the run's chosen checkpoint and threat, if this is of those.

    Each headline figure comes from the largest evaluation of `own` that has it.
    """
    results = run.results() | (own or {})
    stored = results.get("evaluations", [])
    replaced = [old for old in stored if _same_setting(old, evaluation) and old["images"] == evaluation["images"]]
    results["evaluations"] = evaluations = [*(old for old in stored if old not in replaced), evaluation]
    largest: dict[str, Any] = {}
    for entry in reversed(own_evaluations(results)):
        largest |= {name: entry for name in HEADLINE if entry[name] is not None}
    headline = {name: largest[name][name] if name in largest else None for name in HEADLINE}
    images = {name: largest[name]["images"] if name in largest else None for name in HEADLINE}
    about = {key: results.get(key) for key in ("checkpoint", "chosen_by", *_SETTING)}
    finished = finished or results.get("finished", False)
    run.write_json(
        "results.json", headline | {"images": images, **about, "finished": finished, "evaluations": evaluations}
    )


def read_attacks(words: str | Iterable[str]) -> list[str]:
    """The columns that --attacks names, with spaces or commas between them."""
    names = ",".join([words] if isinstance(words, str) else words)
    columns, known = names.lower().replace("-", "_").split(","), (*ALONE, "autoattack")
    if not set(columns) <= set(known):
        raise ValueError(f"--attacks={names} must name some of {','.join(known).replace('_', '-')}.")
    return columns


def own_evaluations(results: dict[str, Any]) -> list[dict[str, Any]]:
    """The entries of results.json for the chosen checkpoint under the run's own threat, largest first."""
    own = (entry for entry in results.get("evaluations", []) if _same_setting(entry, results))
    return sorted(own, key=lambda entry: -entry["images"])


def _same_setting(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return all(a.get(key) == b.get(key) for key in _SETTING)


def _percent(right: np.ndarray) -> float:
    return 100 * int(right.sum()) / len(right)


def _standard_error(right: np.ndarray) -> float:
    """Half the width of Wilson's interval for one deviation. Unlike sqrt(p (1 - p) / n), it is not 0 at 0 or 100%."""
    count, share = len(right), float(right.mean())
    return 100 * math.sqrt(count * share * (1 - share) + 0.25) / (count + 1)
