"""Runs attacks on one set of weights, over every device and host, and records their verdicts."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from exgrad_jax.attacks import ascent, quick
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.rand import run_rand
from exgrad_jax.attacks.verdicts import UNTRIED, Verdicts
from exgrad_jax.backend.interrupts import Stopped, deferred_signals
from exgrad_jax.console import Console
from exgrad_jax.data.dataset import Split
from exgrad_jax.evaluation.images import EvaluationSet
from exgrad_jax.evaluation.scoring import Scorer
from exgrad_jax.evaluation.trained import Trained
from exgrad_jax.runs.results import TITLES, column

_SECONDS_BETWEEN_SAVES = 15

type Attackers = dict[Any, Attacker]  # by device


class Found(NamedTuple):
    """Images that an attack is done with."""

    indices: np.ndarray
    broken: np.ndarray
    adversarial: np.ndarray
    numbers: np.ndarray  # `[images, ...]`, in the order of `Verdicts.arrays`


def make_attackers(logits_fn: Callable[[Any], Any], test: EvaluationSet, scorer: Scorer, **options: Any) -> Attackers:
    """`logits_fn(device)` gives the model on a device. `options` are those of `Attacker`."""
    attackers, labels = {}, test.split.labels
    for device in scorer.devices.for_attacks:
        with jax.default_device(device):
            attackers[device] = Attacker(
                logits_fn(device), test, labels, scorer.attack.threat, seed=scorer.seed, **options
            )
    return attackers


@dataclasses.dataclass
class Runner:
    trained: Trained
    test: EvaluationSet
    scorer: Scorer  # for PGD
    attackers: Attackers  # for all the other attacks
    verdicts: Verdicts
    console: Console
    save: Callable[[list[str]], None] = lambda warnings: None  # is called now and then, with the attackers' warnings
    source: Attackers = dataclasses.field(default_factory=dict)  # the model that images are transferred from

    @property
    def judge(self) -> Attacker:
        return self.attackers[jax.local_devices()[0]]

    def complete(self, attacks: Sequence[str], indices: np.ndarray) -> None:
        """Runs what `attacks` still lack on these images."""
        verdicts, unseen = self.verdicts, self.verdicts.untried("clean", indices)
        verdicts.record("clean", unseen, ~self.judge.is_correct(unseen))
        verdicts.table["clean"][:] = self.scorer.devices.broadcast(verdicts.table["clean"])
        # One draw of a randomised model says little about an image, so rand gets the misclassified ones too.
        undrawn = indices[verdicts.table["rand"][indices] == UNTRIED]
        for attack, lacking in itertools.chain(
            verdicts.pending([name for name in attacks if name not in ("quick", "rand")], indices),
            quick.pending(verdicts, indices, self.scorer.seed) if "quick" in attacks and len(indices) else (),
            [("rand", undrawn)] if "rand" in attacks and len(undrawn) else (),
        ):
            self._complete(attack, lacking)
        self.save(self._warnings())

    def attack(self, attack: str, indices: np.ndarray) -> Generator[Found]:
        """On this host's devices, with nothing recorded. PGD's batches span the hosts, so they must all call it."""
        if attack != "pgd":
            yield from self._on_each_device(attack, indices)
            return
        weights = self.scorer.devices.put_copies(self.trained.weights)
        for done, images in self.scorer.adversarial(weights, self.test.split, indices):
            # An image that PGD turned into NaN met a non-finite logit or gradient, and is not called robust.
            broken = self.judge.confirm(done, images) | np.isnan(images).any((1, 2, 3))
            yield Found(done, broken, images, np.zeros((len(done), 0)))

    def _warnings(self) -> list[str]:
        return [warning for attacker in self.attackers.values() for warning in attacker.warnings]

    def _complete(self, attack: str, indices: np.ndarray) -> None:
        devices, saved = self.scorer.devices, time.monotonic()
        own = indices if attack == "pgd" else indices[devices.host :: devices.hosts]
        arrays = list(self.verdicts.arrays(attack).values())
        with (
            deferred_signals() as interrupts,
            self.console.bar(title_of(attack), len(own)) as advance,
            contextlib.closing(self.attack(attack, own)) as finished,
        ):
            self.console.say(f"{title_of(attack)}: {len(indices):,} to attack")
            for done, broken, _, numbers in finished:
                self.verdicts.record(attack, done, broken)
                for array, values in zip(arrays[1:], numbers.T, strict=True):
                    array[done] = values
                advance(len(done))
                if devices.largest(np.int32(interrupts.signal)) if attack == "pgd" else interrupts.signal:
                    break
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    self.save(self._warnings())
                    saved = time.monotonic()
            warnings = [warning for of_host in devices.from_each(self._warnings()) for warning in of_host]
            merged, number = devices.largest((arrays, np.int32(interrupts.signal)))
            for array, values in zip(arrays, merged, strict=True):
                array[:] = values
            self.save(warnings)
            if number:
                raise Stopped(int(number), "The verdicts so far are saved.")

    def _on_device(self, attack: str, device: Any, indices: np.ndarray) -> Iterator[Found]:
        attacker = self.attackers[device]
        if attack == "rand":
            logits_fn = functools.partial(self.trained.network.sample, jax.device_put(self.trained.weights, device))
            for done, clean, robust, images in run_rand(attacker, logits_fn, indices):
                yield Found(done, robust < 0.5, images, np.stack([clean, robust], 1))
        elif attack.startswith("transfer"):
            for finished in ascent.transfer(self.source[device], attacker, indices):
                yield Found(*finished, np.zeros((len(finished.indices), 0)))
        else:
            for finished in attacker.run(attack, indices):
                yield Found(*finished, attacker.least_margins(attack, finished.indices)[:, None])

    def _on_each_device(self, attack: str, indices: np.ndarray) -> Generator[Found]:
        found: queue.SimpleQueue[Found] = queue.SimpleQueue()
        abandoned = threading.Event()

        def work(device: Any, share: np.ndarray) -> None:
            with jax.default_device(device):
                for finished in self._on_device(attack, device, share):
                    if abandoned.is_set():
                        return
                    found.put(finished)

        count, numbers = len(self.attackers), np.zeros((0, len(self.verdicts.arrays(attack)) - 1))
        nothing = Found(indices[:0], np.zeros(0, bool), np.zeros((0, *self.test.shape[1:]), np.float32), numbers)
        pool = concurrent.futures.ThreadPoolExecutor(count)
        jobs = [pool.submit(work, device, indices[i::count]) for i, device in enumerate(self.attackers)]
        try:
            while jobs:
                ended, running = concurrent.futures.wait(jobs, 0.25, concurrent.futures.FIRST_EXCEPTION)
                jobs = list(running)
                # An empty result is passed on too, so that the caller can look for signals.
                parts = [nothing, *(found.get() for _ in range(found.qsize()))]
                yield Found(*map(np.concatenate, zip(*parts, strict=True)))
                for job in ended:
                    job.result()
        finally:
            abandoned.set()
            pool.shutdown(wait=False)


def quick_accuracy(trained: Trained, split: Split, scorer: Scorer) -> float:
    """The quick evaluation's figure in %, with nothing printed or stored."""
    indices, verdicts = np.arange(len(split)), Verdicts(len(split))
    images = EvaluationSet(split, "", indices)
    attackers = make_attackers(trained.logits_fn, images, scorer)
    Runner(trained, images, scorer, attackers, verdicts, Console(quiet=True)).complete(["quick"], indices)
    outcome = quick.outcome(verdicts, indices, scorer.seed)
    assert outcome is not None
    return 100 * int(np.sum(outcome.broken_by == "")) / len(split)


def title_of(attack: str) -> str:
    return TITLES.get(column(attack), attack.partition(".")[0].capitalize())
