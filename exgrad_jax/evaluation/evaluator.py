"""Attacks one checkpoint on the test set, on every device, and keeps each verdict so that no work is done twice."""

import concurrent.futures
import contextlib
import functools
import queue
import tempfile
import threading
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.catalog import ATTACKS, AUTOATTACK
from exgrad_jax.attacks.checks import square_warning
from exgrad_jax.attacks.losses import DLR_CLASSES
from exgrad_jax.attacks.scheduler import Finished
from exgrad_jax.attacks.verdicts import BROKEN, SURVIVED, UNTRIED
from exgrad_jax.backend.interrupts import Stopped, deferred_signals
from exgrad_jax.console import Console
from exgrad_jax.evaluation.images import EvaluationSet, also_in_training, leak_warning
from exgrad_jax.evaluation.scoring import Scorer
from exgrad_jax.evaluation.store import VerdictStore
from exgrad_jax.evaluation.trained import Trained
from exgrad_jax.runs import files, results
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import RunRecord, short_hash
from exgrad_jax.runs.results import TITLES, Evaluation, column

_SECONDS_BETWEEN_SAVES = 15
_EXAMPLES = 8
_RECHECKED_IMAGES = 256
_CLEAR_MARGIN = 0.01  # of the typical margin; rounding cannot change the verdict on such an image
_NEAR_CHANCE = (
    "The clean accuracy is near that of guessing. Check that the model has its trained weights, that it takes pixels "
    "in [0, 1] and normalises them itself, and that its logits are in the order of the classes (--model-classes)."
)


class Evaluator:
    """For samples of up to `count` images of `test`, under the threat of `scorer`. The caller holds the run's lock."""

    def __init__(
        self,
        run: Run,
        record: RunRecord,
        trained: Trained,
        test: EvaluationSet,
        count: int,
        scorer: Scorer,
        console: Console,
        batch_size: int | None = None,
    ) -> None:
        self._run, self._classes, self._trained, self._test = run, record.classes, trained, test
        self._scorer, self._devices, self._console = scorer, scorer.devices, console
        self._is_outside, self._chance = record.outside, 100 / len(record.classes)
        threat, labels = scorer.attack.threat, test.split.labels
        self.setting: dict[str, Any] = {
            "checkpoint": trained.checkpoint,
            "weights": trained.digest,
            "data": test.fingerprint,
            "norm": threat.norm,
            "epsilon": threat.epsilon,
            "seed": scorer.seed,
        }
        self._file = f"evaluations/{trained.checkpoint}-{threat.norm}-{short_hash(self.setting)}.npz"
        self.store = VerdictStore(run.path / self._file, labels)
        self._devices.on_primary(self.store.read)
        self.store.table.update(self._devices.broadcast(self.store.columns))

        self._attackers = {}
        for device in self._devices.for_attacks:
            with jax.default_device(device):
                options: dict[str, Any] = {"batch_size": batch_size, "seed": scorer.seed, "count": count}
                self._attackers[device] = Attacker(trained.logits_fn(device), test, labels, threat, **options)
        self._judge = self._attackers[jax.local_devices()[0]]
        if record.dataset.rules == 1:
            self._check_stored_verdicts()

    def measure(self, attacks: Sequence[str], count: int) -> Evaluation:
        """Runs what `attacks` still lack on the sample of `count` images, and gives the entry for results.json."""
        sample = self._test.sample(count)
        unseen = self.store.untried("clean", sample)
        self.store.record("clean", unseen, ~self._judge.is_correct(unseen))
        self.store.table.update(self._devices.broadcast(self.store.columns))
        for attack, indices in self.store.pending(attacks, sample):
            self._complete(attack, indices)
        self._save()
        return self._entry(count, attacks)

    def publish(self, evaluations: list[Evaluation], **about: Any) -> None:
        """Adds to results.json. Entries there that rest on an older attack or another sample are worked out again."""
        stored = results.evaluations_of(self._run.results(), self.setting)
        outdated = (entry for entry in stored if results.has_old_attack(entry) or self._is_other_sample(entry))
        results.add_evaluations(self._run, [*(self._entry(entry["images"]) for entry in outdated), *evaluations], about)

    def save_adversarial(self, attacks: Sequence[str], count: int) -> Path:
        path = self.store.path.with_stem(f"{self.store.path.stem}-adversarial-{count}")
        # The images may not fit in memory. Every host makes them, since PGD's batches span the hosts.
        with tempfile.TemporaryFile(dir=path.parent if self._devices.is_primary else None) as scratch:
            images = np.memmap(scratch, np.float32, "w+", shape=(count, *self._test.shape[1:]))
            arrays = self._adversarial(attacks, self._test.sample(count), images)
            self._devices.on_primary(lambda: files.write_arrays(path, arrays))
        return path

    def save_examples(self) -> None:
        """A few of PGD's successes, for a report to show."""
        indices = self._test.order[self.store.table["pgd"][self._test.order] == BROKEN][:_EXAMPLES]
        if len(indices):
            clean = self._test[indices]
            examples = self._adversarial(["pgd"], indices, clean.copy())
            predicted = np.argmax(self._trained.logits_fn(jax.local_devices()[0])(examples["adversarial"]), -1)
            if self._devices.is_primary:
                more = {"clean": clean, "predicted": predicted}
                files.write_arrays(self.store.path.with_name("examples.npz"), examples | more)

    def _entry(self, count: int, asked: Sequence[str] = ()) -> Evaluation:
        sample = self._test.sample(count)
        entry = self.setting | self.store.summary(sample, self._classes, asked)
        warnings = [*self._test.warnings, *self.store.warnings]
        if {"fab_t", "square"} <= entry["cumulative"].keys():
            lost = entry["cumulative"]["fab_t"] - entry["cumulative"]["square"]
            warnings += filter(None, [square_warning(round(lost * count / 100), count)])
        if self._devices.is_primary and (leaked := int(self._also_in_training[sample].sum())):
            warnings.append(leak_warning(leaked, count))
            entry["also_in_training"] = leaked
        if self._is_outside and entry["clean"] is not None and entry["clean"] < self._chance + 10:
            warnings.append(_NEAR_CHANCE)
        if revised := {name: version for name, version in results.attack_versions().items() if version > 1}:
            entry["attack_versions"] = revised
        about = {"pgd_steps": self._scorer.attack.steps, "standard": len(self._classes) >= DLR_CLASSES}
        return entry | about | {"warnings": warnings, "verdicts": self._file}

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
        margins = self._judge.classify(known)
        changed = (margins > 0) != (self.store.table["clean"][known] == SURVIVED)
        if count := np.sum(changed & (abs(margins) > _CLEAR_MARGIN * abs(margins).mean())):
            raise ValueError(
                f"This is not the model that the run trained, or these are not its images: {count} of {len(known)} are "
                f"classified otherwise than {self.store.path} records. Give both as they were in training."
            )

    def _adversarial(self, attacks: Sequence[str], indices: np.ndarray, images: np.ndarray) -> dict[str, np.ndarray]:
        """Fills `images` with those behind the accuracies of `attacks`: PGD's only if no stronger one is among them.

        Attacks repeat their random draws, so the images need not be stored: the attack that broke each is run again.
        """
        rows = np.zeros(len(self.store.labels), int)
        rows[indices] = np.arange(len(indices))
        for part in np.array_split(indices, -(-len(indices) // self._scorer.batch_size)):
            images[rows[part]] = self._test[part]
        broken_by = np.where(self.store.table["clean"][indices] == BROKEN, "clean", "").astype("U32")
        stronger = [name for name in ATTACKS if name in attacks or (name in AUTOATTACK and "autoattack" in attacks)]
        for attack in stronger or {"pgd"} & set(attacks):
            wanted = indices[(self.store.table[attack][indices] == BROKEN) & (broken_by == "")]
            with self._console.bar(f"{TITLES[column(attack)]}'s images", len(wanted)) as advance:
                for done, broken, found in self._attack(attack, wanted):
                    valid = broken & np.isfinite(found).all((1, 2, 3))
                    images[rows[done[valid]]], broken_by[rows[done[valid]]] = found[valid], column(attack)
                    advance(len(done))
        return {"adversarial": images, "labels": self.store.labels[indices], "broken_by": broken_by}

    def _complete(self, attack: str, indices: np.ndarray) -> None:
        devices, title, saved = self._devices, TITLES[column(attack)], time.monotonic()
        own = indices if attack == "pgd" else indices[devices.host :: devices.hosts]  # PGD's batches span the hosts
        with (
            deferred_signals() as interrupts,
            self._console.bar(title, len(own)) as advance,
            contextlib.closing(self._attack(attack, own)) as finished,
        ):
            self._console.say(f"{title}: {len(indices):,} to attack")
            for done, broken, _ in finished:
                self.store.record(attack, done, broken)
                advance(len(done))
                if devices.largest(np.int32(interrupts.signal)) if attack == "pgd" else interrupts.signal:
                    break
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved = time.monotonic()
            for attacker_warnings in devices.from_each([w for own in self._attackers.values() for w in own.warnings]):
                self.store.add_warnings(attacker_warnings)
            columns, number = devices.largest((self.store.columns, np.int32(interrupts.signal)))
            self.store.table.update(columns)
            self._save()
            if number:
                raise Stopped(int(number), "The verdicts so far are saved.")

    def _save(self) -> None:
        for attacker in self._attackers.values():
            self.store.add_warnings(attacker.warnings)
        if self._devices.is_primary:
            self.store.write()

    def _attack(self, attack: str, indices: np.ndarray) -> Generator[Finished, None, None]:
        if attack != "pgd":
            yield from self._on_each_device(attack, indices)
            return
        weights = self._devices.put_copies(self._trained.weights)
        for done, images in self._scorer.adversarial(weights, self._test.split, indices):
            # An image that PGD turned into NaN met a non-finite logit or gradient, and is not called robust.
            yield Finished(done, self._judge.confirm(done, images) | np.isnan(images).any((1, 2, 3)), images)

    def _on_each_device(self, attack: str, indices: np.ndarray) -> Generator[Finished, None, None]:
        found: queue.SimpleQueue[Finished] = queue.SimpleQueue()
        abandoned = threading.Event()

        def work(device: Any, share: np.ndarray) -> None:
            with jax.default_device(device):
                for finished in self._attackers[device].run(attack, share):
                    if abandoned.is_set():
                        return
                    found.put(finished)

        count = len(self._attackers)
        nothing = Finished(indices[:0], np.zeros(0, bool), np.zeros((0, *self._test.shape[1:]), np.float32))
        pool = concurrent.futures.ThreadPoolExecutor(count)
        jobs = [pool.submit(work, device, indices[i::count]) for i, device in enumerate(self._attackers)]
        try:
            while jobs:
                ended, running = concurrent.futures.wait(jobs, 0.25, concurrent.futures.FIRST_EXCEPTION)
                jobs = list(running)
                # An empty result is passed on too, so that the caller can look for signals.
                parts = [nothing, *(found.get() for _ in range(found.qsize()))]
                yield Finished(*map(np.concatenate, zip(*parts, strict=True)))
                for job in ended:
                    job.result()
        finally:
            abandoned.set()
            pool.shutdown(wait=False)
