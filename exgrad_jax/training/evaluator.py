"""Attacks one checkpoint on the test set, on every device, and keeps each verdict so that no work is done twice."""

import concurrent.futures
import contextlib
import queue
import threading
import time
from collections.abc import Generator, Sequence
from typing import Any

import jax
import numpy as np

from exgrad_jax.attacks.attacker import Attacker, Finished, square_warning
from exgrad_jax.attacks.classifier import DLR_CLASSES
from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.backend.devices import Devices
from exgrad_jax.data.dataset import Split
from exgrad_jax.training.console import COLUMNS, Screen
from exgrad_jax.training.identity import Record, short_hash
from exgrad_jax.training.interrupts import Stopped, deferred_signals
from exgrad_jax.training.run import Run, write_arrays
from exgrad_jax.training.scoring import Scorer, as_floats
from exgrad_jax.training.trained import Trained
from exgrad_jax.training.verdicts import BROKEN, STAGES, SURVIVED, Verdicts

_SECONDS_BETWEEN_SAVES = 15
_EXAMPLES = 8


class Evaluator:
    """For the first `count` images of `test`, under the threat of `scorer`'s attack. The caller holds the lock."""

    def __init__(
        self,
        run: Run,
        record: Record,
        trained: Trained,
        test: Split,
        count: int,
        scorer: Scorer,
        screen: Screen,
        batch_size: int | None = None,
    ) -> None:
        self._record, self._trained, self._test, self._scorer, self._screen = record, trained, test, scorer, screen
        self._devices: Devices = scorer.devices
        attack: PGD = scorer.attack
        threat = attack.threat
        self.setting = {
            "checkpoint": trained.checkpoint,
            "weights": trained.digest,
            "data": test.fingerprint(),
            "norm": threat.norm,
            "epsilon": threat.epsilon,
            "seed": scorer.seed,
        }
        code = short_hash(self.setting)
        self._file = f"evaluations/{trained.checkpoint}-{threat.norm}-{code}.npz"
        self.path = run.path / self._file

        self.verdicts = Verdicts(test.labels)
        self._devices.on_primary(lambda: self.verdicts.read(self.path) if self.path.exists() else None)
        self.verdicts.table = self._devices.largest(self.verdicts.table)

        self.images = as_floats(test.images(np.arange(count)))
        self._attackers = {}
        for device in jax.local_devices():
            with jax.default_device(device):
                self._attackers[device] = Attacker(
                    trained.logits_fn(device),
                    self.images,
                    test.labels[:count],
                    threat,
                    batch_size=batch_size,
                    seed=scorer.seed,
                )
        self._judge = self._attackers[jax.local_devices()[0]]
        fresh = self.verdicts.untried("clean", count)
        self.verdicts.table["clean"][fresh] = self._judge.correct[fresh]
        self.verdicts.table = self._devices.broadcast(self.verdicts.table)

    def measure(self, columns: Sequence[str], count: int) -> dict[str, Any]:
        """Runs what `columns` still lack on the first `count` images, and gives the entry for results.json."""
        for name in ("pgd", *STAGES):
            if name in columns:
                self._complete(name, self.verdicts.untried(name, count))
            elif name in STAGES and "autoattack" in columns:
                self._complete(name, self.verdicts.untried(name, count, after=STAGES[: STAGES.index(name)]))
        self._save()
        summary = self.verdicts.summary(count, self._record["classes"], columns)
        warnings = list(self.verdicts.warnings)
        if {"fab_t", "square"} <= summary["cumulative"].keys():
            lost = summary["cumulative"]["fab_t"] - summary["cumulative"]["square"]
            warnings += filter(None, [square_warning(round(lost * count / 100), count)])
        return (
            self.setting
            | summary
            | {
                "pgd_steps": self._scorer.attack.steps,
                "standard": self._judge.classes >= DLR_CLASSES,
                "warnings": warnings,
                "verdicts": self._file,
            }
        )

    def adversarial(self, columns: Sequence[str], indices: np.ndarray) -> dict[str, np.ndarray]:
        """The images behind the figures of `columns`: PGD's only if no stronger attack is among them.

        Attacks repeat their draws, so the images need not be stored: the attack that broke each is run again.
        """
        images, attacks = self.images[indices], np.full(len(indices), "", "U8")
        attacks[self.verdicts.table["clean"][indices] == BROKEN] = "clean"
        for name in [name for name in STAGES if {name, "autoattack"} & set(columns)] or {"pgd"} & set(columns):
            wanted = indices[(self.verdicts.table[name][indices] == BROKEN) & (attacks == "")]
            with self._screen.bar(f"{COLUMNS[name]}'s images", len(wanted)) as advance:
                for done, broken, found in self._attack(name, wanted):
                    valid = broken & self._judge.confirm(done, found)
                    places = np.searchsorted(indices, done[valid])
                    images[places], attacks[places] = found[valid], name
                    advance(len(done))
        return {"adversarial": images, "labels": self._test.labels[indices], "broken_by": attacks}

    def save_examples(self) -> None:
        """A few of PGD's successes, for a report to show."""
        indices = np.flatnonzero(self.verdicts.table["pgd"][: len(self.images)] == BROKEN)[:_EXAMPLES]
        if len(indices):
            examples = self.adversarial(["pgd"], indices)
            predicted = np.argmax(self._trained.logits_fn(jax.local_devices()[0])(examples["adversarial"]), -1)
            if self._devices.is_primary:
                more = {"clean": self.images[indices], "predicted": predicted}
                write_arrays(self.path.with_name("examples.npz"), examples | more)

    def _complete(self, name: str, indices: np.ndarray) -> None:
        if not len(indices):
            return
        devices, saved = self._devices, time.monotonic()
        own = indices if name == "pgd" else indices[devices.host :: devices.hosts]  # PGD's batches span the hosts
        with (
            deferred_signals() as interrupts,
            self._screen.bar(COLUMNS[name], len(own)) as advance,
            contextlib.closing(self._attack(name, own)) as results,
        ):
            self._screen.say(f"{COLUMNS[name]}: {len(indices):,} to attack")
            for done, broken, _ in results:
                self.verdicts.table[name][done] = np.where(broken, BROKEN, SURVIVED)
                advance(len(done))
                if devices.largest(np.int32(interrupts.signal)) if name == "pgd" else interrupts.signal:
                    break
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved = time.monotonic()
            self.verdicts.table, number = devices.largest((self.verdicts.table, np.int32(interrupts.signal)))
            self._save()
            if number:
                raise Stopped(int(number), "The verdicts so far are saved.")

    def _save(self) -> None:
        for attacker in self._attackers.values():
            for warning in attacker.warnings:
                # One of each kind, although a count in it may grow.
                if not any(_kind(warning) == _kind(old) for old in self.verdicts.warnings):
                    self.verdicts.warnings.append(warning)
        if self._devices.is_primary:
            self.verdicts.write(self.path)

    def _attack(self, name: str, indices: np.ndarray) -> Generator[Finished, None, None]:
        if name != "pgd":
            yield from self._on_each_device(name.replace("_", "-"), indices)
            return
        weights = self._devices.put_copies(self._trained.weights)
        for done, images in self._scorer.adversarial(weights, self._test, indices):
            # An image that PGD turned into NaN met a non-finite logit or gradient, and is not called robust.
            yield Finished(done, self._judge.confirm(done, images) | np.isnan(images).any((1, 2, 3)), images)

    def _on_each_device(self, attack: str, indices: np.ndarray) -> Generator[Finished, None, None]:
        results: queue.SimpleQueue[Finished] = queue.SimpleQueue()
        abandoned = threading.Event()

        def work(device: Any, share: np.ndarray) -> None:
            with jax.default_device(device):
                for finished in self._attackers[device].run(attack, share):
                    if abandoned.is_set():
                        return
                    results.put(finished)

        count, nothing = len(self._attackers), Finished(indices[:0], np.zeros(0, bool), self.images[:0])
        pool = concurrent.futures.ThreadPoolExecutor(count)
        jobs = [pool.submit(work, device, indices[i::count]) for i, device in enumerate(self._attackers)]
        try:
            while jobs:
                ended, running = concurrent.futures.wait(jobs, 0.25, concurrent.futures.FIRST_EXCEPTION)
                jobs = list(running)
                # Even nothing is passed on, so that the caller can look for signals.
                parts = [nothing, *(results.get() for _ in range(results.qsize()))]
                yield Finished(*map(np.concatenate, zip(*parts, strict=True)))
                for job in ended:
                    job.result()
        finally:
            abandoned.set()
            pool.shutdown(wait=False)


def _kind(warning: str) -> str:
    return "".join(character for character in warning if not character.isdigit())
