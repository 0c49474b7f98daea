"""Each test image's verdict under each attack, kept in a file, and the accuracies that follow from them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exgrad_jax.attacks import quick
from exgrad_jax.attacks.catalog import ATTACKS, AUTOATTACK, budget_of
from exgrad_jax.attacks.doubts import RANDOMISED
from exgrad_jax.attacks.verdicts import UNTRIED, Verdicts
from exgrad_jax.data.splits import sample_order
from exgrad_jax.runs import files
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.results import TITLES, Evaluation, attack_name, attack_versions, column

_NOTES = ("labels", "warnings", "versions", "sources")
_IF_DAMAGED = "Delete it, and its images will be attacked again."


class VerdictStore(Verdicts):
    """For one model, test set, threat and seed, which `path` is named after. Evaluations of any size add to it.

    `budget` has the budgets that are not standard. The file keeps an attack's verdicts under each budget apart.

    Attributes:
        sources: the name of each model that images were transferred from, by its attack's name in `table`.
    """

    def __init__(self, path: Path, labels: np.ndarray, seed: int = 0, budget: Mapping[str, int] | None = None) -> None:
        super().__init__(len(labels))
        self.path, self.labels, self._seed, self._budget = path, labels, seed, budget or {}
        self.warnings: list[str] = []
        self.sources: dict[str, str] = {}
        self._stored: dict[str, np.ndarray] = {}

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Every array, by its key in the file."""
        attacks = ("clean", "pgd", "screen", *ATTACKS, "rand", *self.sources)
        return {self._key(name): array for attack in attacks for name, array in self.arrays(attack).items()}

    def read(self) -> None:
        """Takes up the file's verdicts, except those of an attack that has been changed since."""
        if not self.path.exists():
            return
        stored = files.read_arrays(self.path, _IF_DAMAGED)
        versions, self.sources = (json.loads(str(stored.get(note, "{}"))) for note in ("versions", "sources"))
        changed = {name for name, version in attack_versions().items() if versions.get(name, 1) != version}
        self._stored = {key: array for key, array in stored.items() if key.partition(".")[0] not in (*changed, *_NOTES)}
        for key, array in self.columns.items():
            array[:] = self._stored.get(key, UNTRIED)
        self.warnings = json.loads(str(stored["warnings"]))

    def write(self) -> None:
        texts = map(json.dumps, (self.warnings, attack_versions(), self.sources))
        files.write_arrays(
            self.path, self._stored | self.columns | dict(zip(_NOTES, (self.labels, *texts), strict=True))
        )

    def add_warnings(self, warnings: Iterable[str]) -> None:
        """Keeps one of each kind, although a count in it may grow."""
        for warning in warnings:
            if _without_digits(warning) not in map(_without_digits, self.warnings):
                self.warnings.append(warning)

    def quick_outcome(self, indices: np.ndarray) -> quick.Outcome | None:
        return quick.outcome(self, indices, self._seed)

    def scores(self, name: str, indices: np.ndarray) -> np.ndarray | None:
        """Whether each image is robust, or for a randomised model how often. None until that is known for them all."""
        if name == "quick":
            return None if (outcome := self.quick_outcome(indices)) is None else outcome.broken_by == ""
        if name in ("clean", "rand") and np.all(self.table["rand"][indices] != UNTRIED):
            return self.numbers["rand.clean" if name == "clean" else "rand.robust"][indices]
        return None if name == "rand" else self.survivors([name], indices)

    def summary(self, indices: np.ndarray, classes: Sequence[str], asked: Iterable[str] = ()) -> dict[str, Any]:
        """Accuracies in % on these images. An attack that never ran has none, unless it was `asked` for."""
        is_randomised = RANDOMISED in self.warnings and self.scores("rand", indices) is not None

        def is_wanted(name: str) -> bool:
            if is_randomised and name not in ("clean", "rand"):  # attacks on one draw would mislead beside rand
                return name in asked
            last_stage = {"autoattack": AUTOATTACK[-1], "quick": "screen"}.get(name, name)
            return name in asked or bool(np.any(self.table[last_stage][indices] != UNTRIED))

        scores = {key: self.scores(name, indices) for key in TITLES if is_wanted(name := attack_name(key))}
        known = {key: right for key, right in scores.items() if right is not None}
        stages = {column(name): self.survivors(AUTOATTACK[: i + 1], indices) for i, name in enumerate(AUTOATTACK)}
        labels = self.labels[indices]
        sizes, hits = np.bincount(labels), {name: np.bincount(labels, right) for name, right in known.items()}
        summary: dict[str, Any] = {"images": len(indices)} | dict.fromkeys(TITLES) | accuracies(known)
        summary["cumulative"] = {name: _percent(left) for name, left in stages.items() if left is not None}
        summary["by_class"] = [
            {"class": classes[label], "images": int(sizes[label])}
            | {name: float(100 * right[label] / sizes[label]) for name, right in hits.items()}
            for label in np.flatnonzero(sizes).tolist()
        ]
        if outcome := "quick" in known and self.quick_outcome(indices):
            summary["quick_audit"] = outcome.audit._replace(bound=100 * outcome.audit.bound)._asdict()
            summary["quick_audit"]["escalated"] = list(outcome.audit.escalated)
        for attack, source in self.sources.items():
            if (right := self.scores(attack, indices)) is not None:
                figures = {"accuracy": _percent(right), "error": standard_error(right)}
                summary.setdefault("transfers", []).append({"from": source, "weights": attack.split(".")[1]} | figures)
        return summary

    def _key(self, name: str) -> str:
        own = (field for field in budget_of(name.partition(".")[0]) if field in self._budget)
        return ".".join([column(name), *(f"{field}={self._budget[field]}" for field in own)])


def image_scores(run: Run, entry: Evaluation, name: str) -> np.ndarray:
    """What the figure `name` of an entry is the mean of: a score for each test image, and NaN outside its sample."""
    path, data = run.path / entry["verdicts"], run.record().dataset
    store = VerdictStore(path, files.read_arrays(path, _IF_DAMAGED)["labels"], entry["seed"], entry.get("budget"))
    store.read()
    is_reordered = data.rules == 1 and entry["data"] == data.fingerprint["test"]
    sample = (sample_order(store.labels) if is_reordered else np.arange(len(store.labels)))[: entry["images"]]
    scores, is_one_draw = np.full(len(store.labels), np.nan), name == "clean" and entry.get("rand") is None
    right = store.survivors([], sample) if is_one_draw else store.scores(attack_name(name), sample)
    if right is None or not math.isclose(_percent(right), entry[name], abs_tol=1e-6):
        raise ValueError(
            f"{path} does not give the {TITLES[name]} accuracy in results.json. Run exgrad evaluate again."
        )
    scores[sample] = right
    return scores


def accuracies(scores: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Each mean in %, and their errors."""
    errors = {name: standard_error(right) for name, right in scores.items()}
    return {name: _percent(right) for name, right in scores.items()} | {"error": errors}


def standard_error(right: np.ndarray) -> float:
    """Half the width of Wilson's interval for one deviation. Unlike sqrt(p (1 - p) / n), it is not 0 at 0 or 100%."""
    count, right = len(right), right.astype(float)
    share = float(right.mean())
    # The last sum is zero for verdicts. It takes out what averaging over a randomised model's draws has removed.
    return 100 * math.sqrt(count * share * (1 - share) + 0.25 - right @ (1 - right)) / (count + 1)


def _percent(right: np.ndarray) -> float:
    return 100 * float(right.sum(dtype=np.float64)) / len(right)


def _without_digits(text: str) -> str:
    return "".join(character for character in text if not character.isdigit())
