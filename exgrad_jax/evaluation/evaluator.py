"""Evaluates one checkpoint under one threat, and keeps each verdict so that no work is done twice."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from exgrad_jax.attacks.catalog import ATTACKS, AUTOATTACK
from exgrad_jax.attacks.doubts import concerns, square_warning, transfer_warning
from exgrad_jax.attacks.losses import DLR_CLASSES
from exgrad_jax.attacks.verdicts import BROKEN, SURVIVED, UNTRIED
from exgrad_jax.console import Console, threat_text
from exgrad_jax.evaluation.images import EvaluationSet, also_in_training, leak_warning
from exgrad_jax.evaluation.runner import Attackers, Runner, make_attackers, title_of
from exgrad_jax.evaluation.scoring import Scorer
from exgrad_jax.evaluation.store import VerdictStore, accuracies
from exgrad_jax.evaluation.trained import Trained
from exgrad_jax.evaluation.transfer import Source
from exgrad_jax.runs import files, results
from exgrad_jax.runs.config import flag
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import RunRecord, short_hash
from exgrad_jax.runs.results import TITLES, Evaluation, attack_name, column

_EXAMPLES = 8
_RECHECKED_IMAGES = 256
_CLEAR_MARGIN = 0.01  # of the typical margin; rounding cannot change the verdict on such an image
_NEAR_CHANCE = (
    "The clean accuracy is near that of guessing. Check that the model has its trained weights, that it takes pixels "
    "in [0, 1] and normalises them itself, and that its logits are in the order of the classes (--model-classes)."
)


class Evaluator:
    """For samples of `test`, under the threat of `scorer` and `attackers`. The caller holds the run's lock."""

    def __init__(
        self,
        run: Run,
        record: RunRecord,
        trained: Trained,
        test: EvaluationSet,
        scorer: Scorer,
        attackers: Attackers,
        console: Console,
    ) -> None:
        self._run, self._classes, self._trained, self._test = run, record.classes, trained, test
        self._scorer, self._devices, self._console = scorer, scorer.devices, console
        self._is_outside, self._chance = record.outside, 100 / len(record.classes)
        threat, budget = scorer.attack.threat, next(iter(attackers.values())).budget.changes
        if scorer.attack.steps != record.config.eval_attack_steps:
            budget["pgd_steps"] = scorer.attack.steps
        setting = {"checkpoint": trained.checkpoint, "weights": trained.digest, "data": test.fingerprint}
        self.setting: dict[str, Any] = setting | {"norm": threat.norm, "epsilon": threat.epsilon, "seed": scorer.seed}
        self._file = f"evaluations/{trained.checkpoint}-{threat.norm}-{short_hash(self.setting)}.npz"
        self.setting["budget"] = budget or None

        self.store = VerdictStore(run.path / self._file, test.split.labels, scorer.seed, budget)
        self._devices.on_primary(self.store.read)
        self.store.sources = self._devices.on_primary(lambda: self.store.sources)
        for key, array in self._devices.broadcast(columns := self.store.columns).items():
            columns[key][:] = array
        self._runner = Runner(trained, test, scorer, attackers, self.store, console, self._save)
        if record.dataset.rules == 1:
            self._check_stored_verdicts()

    def add_source(self, source: Source, **options: Any) -> None:
        """Lets `measure` take `source.attack`. `options` are those of `Attacker`."""
        self._runner.source = make_attackers(source.logits_fn, self._test, self._scorer, **options)
        self.store.sources[source.attack] = source.name

    def measure(self, attacks: Sequence[str], count: int) -> Evaluation:
        """Runs what `attacks` still lack on the sample of `count` images, and gives the entry for results.json."""
        self._runner.complete(attacks, self._test.sample(count))
        return self._entry(count, attacks)

    def scores(self, attack: str, indices: np.ndarray) -> np.ndarray:
        """Whether each of these images withstands `attack`, which runs where it has not yet."""
        attack = attack if self.setting["epsilon"] or attack == "rand" else "clean"
        if attack != "clean":
            self._console.say(f"At {threat_text(self.setting['norm'], self.setting['epsilon'])}:")
        self._runner.complete([attack], indices)
        return np.asarray(self.store.scores(attack, indices))

    def point(self, scores: Mapping[str, np.ndarray], sample: np.ndarray) -> Evaluation:
        """The point of a curve that has these scores, by their columns."""
        point = self.setting | {"images": len(sample)} | accuracies(scores)
        return point | self._notes(point, sample)

    def publish(self, evaluations: list[Evaluation], curve: Sequence[Evaluation] = (), **about: Any) -> None:
        """Adds to results.json. Entries there that rest on an older attack or another sample are worked out again."""
        stored = results.evaluations_of(self._run.results(), self.setting)
        outdated = (entry for entry in stored if results.has_old_attack(entry) or self._is_other_sample(entry))
        renewed = [self._entry(entry["images"]) for entry in outdated]
        results.add_evaluations(self._run, [*renewed, *evaluations], about, curve)

    def save_adversarial(self, attacks: Sequence[str], count: int) -> Path:
        """The file's name tells these images from those of any other attack or budget."""
        strongest, budget = _strongest(attacks), self.setting["budget"] or {}
        labels = ([] if "autoattack" in strongest else strongest) + [f"{name}={size}" for name, size in budget.items()]
        path = self.store.path.with_stem("-".join([self.store.path.stem, "adversarial", str(count), *labels]))
        # The images may not fit in memory. Every host makes them, since PGD's batches span the hosts.
        with tempfile.TemporaryFile(dir=path.parent if self._devices.is_primary else None) as scratch:
            clean, found = np.memmap(scratch, np.float32, "w+", shape=(2, count, *self._test.shape[1:]))
            arrays = self._adversarial(strongest, self._test.sample(count), clean, found)
            self._devices.on_primary(lambda: files.write_arrays(path, arrays))
        return path

    def save_examples(self) -> None:
        """A few of PGD's successes, for a report to show."""
        indices = self._test.order[self.store.table["pgd"][self._test.order] == BROKEN][:_EXAMPLES]
        if len(indices):
            examples = self._adversarial(
                ["pgd"], indices, *np.empty((2, len(indices), *self._test.shape[1:]), np.float32)
            )
            predicted = np.argmax(self._trained.logits_fn(jax.local_devices()[0])(examples["adversarial"]), -1)
            if self._devices.is_primary:
                files.write_arrays(self.store.path.with_name("examples.npz"), examples | {"predicted": predicted})

    def _entry(self, count: int, asked: Sequence[str] = ()) -> Evaluation:
        sample = self._test.sample(count)
        entry = self.setting | self.store.summary(sample, self._classes, asked)
        return entry | self._notes(entry, sample) | {"verdicts": self._file}

    def _notes(self, figures: Evaluation, sample: np.ndarray) -> dict[str, Any]:
        """What a reader of these figures must know."""
        warnings, budget = [*self._test.warnings, *self.store.warnings], self.setting["budget"]
        measured = {attack_name(key) for key in TITLES if figures.get(key) is not None}
        notes: dict[str, Any] = {"pgd_steps": self._scorer.attack.steps}
        notes["standard"] = len(self._classes) >= DLR_CLASSES and not budget
        warnings = [warning for warning in warnings if concerns(warning, measured)]
        warnings += filter(None, self._signs_of_masking(sample))
        if budget:
            flags = " ".join(f"{flag(name)}={value}" for name, value in budget.items())
            warnings.append(f"These attacks are not standard: they ran with {flags}.")
        if self._devices.is_primary and (leaked := int(self._also_in_training[sample].sum())):
            warnings.append(leak_warning(leaked, len(sample)))
            notes["also_in_training"] = leaked
        if self._is_outside and figures["clean"] is not None and figures["clean"] < self._chance + 10:
            warnings.append(_NEAR_CHANCE)
        if revised := {name: version for name, version in results.attack_versions().items() if version > 1}:
            notes["attack_versions"] = revised
        return notes | {"warnings": warnings}

    def _signs_of_masking(self, sample: np.ndarray) -> list[str | None]:
        """Attacks without this model's gradients should break next to nothing that those with them leave."""

        def having(verdict: int, *attacks: str) -> np.ndarray:
            return np.any([self.store.table[attack][sample] == verdict for attack in attacks], axis=0)

        left = having(SURVIVED, "screen", "apgd-t") & ~having(BROKEN, "screen", *AUTOATTACK[:-1])
        signs = [square_warning(int(np.sum(left & having(BROKEN, "square"))), len(sample))]
        left = having(SURVIVED, "pgd", "screen", *ATTACKS) & ~having(BROKEN, "pgd", "screen", *ATTACKS)
        for attack, source in self.store.sources.items():
            signs.append(transfer_warning(int(np.sum(left & having(BROKEN, attack))), len(sample), source))
        return signs

    @functools.cached_property
    def _also_in_training(self) -> np.ndarray:
        return also_in_training(self._run, self._test)

    def _is_other_sample(self, entry: Evaluation) -> bool:
        _, sizes = np.unique(self.store.labels[self._test.sample(entry["images"])], return_counts=True)
        return [row["images"] for row in entry["by_class"]] != sizes.tolist()

    def _check_stored_verdicts(self) -> None:
        """Formats 1 and 2 knew a model by its shapes and a file by its size, so their verdicts may be of others."""
        known = np.flatnonzero(self.store.table["clean"] != UNTRIED)[:_RECHECKED_IMAGES]
        if not len(known):
            return
        margins = self._runner.judge.classify(known)
        changed = (margins > 0) != (self.store.table["clean"][known] == SURVIVED)
        if count := np.sum(changed & (abs(margins) > _CLEAR_MARGIN * abs(margins).mean())):
            raise ValueError(
                f"This is not the model that the run trained, or these are not its images: {count} of {len(known)} are "
                f"classified otherwise than {self.store.path} records. Give both as they were in training."
            )

    def _adversarial(
        self, attacks: Sequence[str], indices: np.ndarray, clean: np.ndarray, images: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Fills `clean`, and `images` with those behind the accuracies of `attacks`.

        Attacks repeat their random draws, so the images need not be stored: the attack that broke each is run again.
        """
        rows = np.zeros(len(self.store.labels), int)
        rows[indices] = np.arange(len(indices))
        for part in np.array_split(indices, -(-len(indices) // self._scorer.batch_size)):
            clean[rows[part]] = images[rows[part]] = self._test[part]
        responsible = self._responsible(attacks, indices)
        broken_by = np.where(responsible == "clean", "clean", "").astype("U32")
        for attack in sorted(set(responsible.tolist()) - {"", "clean"}):
            wanted = indices[responsible == attack]
            with self._console.bar(f"{title_of(attack)}'s images", len(wanted)) as advance:
                for done, broken, found, _ in self._runner.attack(attack, wanted):
                    valid = (broken | (attack == "rand")) & np.isfinite(found).all((1, 2, 3))
                    images[rows[done[valid]]], broken_by[rows[done[valid]]] = found[valid], column(attack)
                    advance(len(done))
        return {"adversarial": images, "clean": clean, "labels": self.store.labels[indices], "broken_by": broken_by}

    def _responsible(self, attacks: Sequence[str], indices: np.ndarray) -> np.ndarray:
        """For each image, the first attack behind these figures that broke it."""
        if "rand" in attacks:
            return np.full(len(indices), "rand")
        responsible = np.full(len(indices), "", "U32")
        if outcome := "quick" in attacks and self.store.quick_outcome(indices):
            responsible[:] = outcome.broken_by
        for attack in ("clean", "pgd", *ATTACKS):
            if attack in ("clean", *attacks) or (attack in AUTOATTACK and "autoattack" in attacks):
                responsible[(self.store.table[attack][indices] == BROKEN) & (responsible == "")] = attack
        return responsible

    def _save(self, warnings: list[str]) -> None:
        self.store.add_warnings(warnings)
        if self._devices.is_primary:
            self.store.write()


def _strongest(attacks: Sequence[str]) -> list[str]:
    """Those of `attacks` whose images are worth saving."""
    for alone in ("rand", "autoattack"):
        if alone in attacks:
            return [alone, *(name for name in ATTACKS if name in attacks and name not in AUTOATTACK)]
    return [name for name in ("quick", *ATTACKS) if name in attacks] or ["pgd" if "pgd" in attacks else "clean"]
