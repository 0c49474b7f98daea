"""The loop over epochs: steps, validation and checkpoints, from wherever the run last stopped."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from exgrad_jax.backend.interrupts import Interrupts, Stopped, deferred_signals
from exgrad_jax.console import Console, duration, rate
from exgrad_jax.data.dataset import Split
from exgrad_jax.evaluation.runner import quick_accuracy
from exgrad_jax.evaluation.scoring import Scorer
from exgrad_jax.evaluation.trained import Trained, fingerprints
from exgrad_jax.imports import is_built_in
from exgrad_jax.runs import logs, metrics
from exgrad_jax.runs.checkpoints import Checkpoint, Checkpoints
from exgrad_jax.runs.defaults import BETAS
from exgrad_jax.runs.metrics import EpochMetrics
from exgrad_jax.training import schedules
from exgrad_jax.training.feed import Batches, feed
from exgrad_jax.training.setup import Setup
from exgrad_jax.training.state import TrainState, to_arrays

OnEpoch = Callable[[EpochMetrics], Any]

# An accelerator is kept this many steps ahead of the metrics that the host reads, so that it never waits.
_STEPS_AHEAD = 4


@dataclasses.dataclass
class Loop:
    setup: Setup
    step: Callable[..., tuple[TrainState, jax.Array]]
    scorer: Scorer
    checkpoints: Checkpoints
    console: Console
    state: TrainState
    history: list[EpochMetrics]
    steps: list[list[float]]  # the metrics of each step of the unfinished epoch,
    seconds: float  # and the time that they took
    _saved_at: float = dataclasses.field(default_factory=time.monotonic)
    _interrupts: Interrupts = dataclasses.field(default_factory=Interrupts)

    @property
    def steps_taken(self) -> int:
        return len(self.history) * self.setup.record.steps_per_epoch + len(self.steps)

    def run(self, on_epoch: OnEpoch | None = None) -> None:
        setup, config, size = self.setup, self.setup.config, self.setup.record.images_per_step
        with (
            deferred_signals() as self._interrupts,
            feed(config, setup.dataset.train, setup.extra, size, self.steps_taken, setup.devices) as batches,
            self.console.bar("", setup.total_steps * size, self.steps_taken * size) as advance,
            contextlib.ExitStack() as on_primary,
        ):
            if setup.devices.is_primary:
                log = on_primary.enter_context(logs.logging_to(setup.run.path, self.history))
                on_primary.callback(self.checkpoints.wait)
            while len(self.history) < config.epochs:
                advance(0, f"epoch {len(self.history) + 1}/{config.epochs}")
                self._train(batches, advance)
                self.history.append(line := self._summarise())
                self.steps, self.seconds = [], 0.0
                self._save()
                if setup.devices.is_primary:
                    log(line)
                    self._show(line)
                    if on_epoch:
                        on_epoch(dict(line))

    def _train(self, batches: Batches, advance: Callable[..., None]) -> None:
        """The rest of an epoch's steps."""
        devices, record = self.setup.devices, self.setup.record
        ahead = 0 if devices.is_cpu else _STEPS_AHEAD
        unread: collections.deque[jax.Array] = collections.deque()
        for number in range(len(self.steps) + 1, record.steps_per_epoch + 1):
            started = time.perf_counter()
            self.state, row = self.step(self.state, *next(batches))
            unread.append(row)
            # Asking the other hosts makes the accelerator wait, so it is not done at every step.
            stop, save = self._requests() if devices.hosts == 1 or number % (1 + 8 * ahead) == 0 else (0, False)
            while len(unread) > (0 if stop or save or number == record.steps_per_epoch else ahead):
                self._read(np.asarray(unread.popleft()))
                advance(record.images_per_step)
            self.seconds += time.perf_counter() - started
            if save:
                self._save()
            if stop or (devices.hosts == 1 and not unread and self._interrupts.signal):
                self._stop(stop or self._interrupts.signal)

    def _read(self, row: np.ndarray) -> None:
        *values, finite, in_ball = row.tolist()
        step = dict(zip(metrics.STEP_METRICS, values, strict=True))
        attacked = not np.isnan(step["train_pgd"])  # training on clean images alone has no adversarial loss
        diverged = not finite or (attacked and not np.isfinite(step["loss"]))
        if diverged or not in_ball:
            when = f"at step {self.steps_taken + 1}, in epoch {len(self.history) + 1}"
            kept = " The last good checkpoint and the best one are kept." if self.checkpoints.names() else ""
            if not in_ball:
                raise ValueError(f"The attack left the ball or the range [0, 1], or gave NaN, {when}.{kept}")
            raise FloatingPointError(
                f"The loss or the weights became non-finite {when}. Try a lower --learning-rate.{kept}"
            )
        self.steps.append(values)

    def _requests(self) -> tuple[int, bool]:
        """The signal that any host has had, and whether to save. Saving also raises the error of a failed write."""
        due = time.monotonic() - self._saved_at >= 60 * self.setup.config.checkpoint_minutes
        wishes = np.array([self._interrupts.signal, due or self.checkpoints.has_failed], np.int32)
        stop, save = self.setup.devices.largest(wishes)
        return int(stop), bool(save)

    def _save(self) -> None:
        setup = self.setup

        def start_writing() -> None:
            known_by = None
            if not is_built_in(setup.record.model):
                weights = jax.device_get(self.state.evaluated)
                found = fingerprints(setup.network, weights, setup.dataset.image_shape)
                known_by = {name: vars(fingerprint) for name, fingerprint in found.items()}
            progress = list(self.history), list(self.steps), self.seconds
            self.checkpoints.save(Checkpoint(to_arrays(self.state), *progress, known_by), setup.config.select)

        setup.devices.on_primary(start_writing)
        self._saved_at = time.monotonic()

    def _stop(self, number: int) -> NoReturn:
        self._save()
        self.setup.devices.on_primary(self.checkpoints.wait)
        raise Stopped(number, f"Step {self.steps_taken} is saved in {self.setup.run.path}.")

    def _summarise(self) -> EpochMetrics:
        setup, config = self.setup, self.setup.config
        learning_rate = schedules.learning_rate(config, setup.total_steps)(self.steps_taken - 1)
        line = {"epoch": len(self.history) + 1, "seconds": self.seconds, "learning_rate": float(learning_rate)}
        line |= self._score("val", setup.dataset.val, ("pgd", "margin") if config.select == "val-margin" else ("pgd",))
        if config.select == "val-quick":
            line["val_quick"] = self._quick_score(setup.dataset.val)
        if config.test_curves:
            line |= self._score("test", setup.dataset.test.take(setup.test.sample(config.test_size)), ("pgd",))
        return line | metrics.summarise(self.steps)

    def _score(self, part: str, split: Split, losses: tuple[str, ...]) -> dict[str, float]:
        def right(indices: np.ndarray, loss: str | None) -> np.ndarray:
            verdicts = [np.zeros(0, bool)]
            for batch in self.scorer.verdicts(self.state.evaluated, split, indices, loss):
                verdicts.append(batch)
                if stop := self._requests()[0]:
                    self._stop(stop)
            return indices[np.concatenate(verdicts)]

        correct = right(np.arange(len(split)), None)
        counts = {"clean": len(correct)} | {loss: len(right(correct, loss)) for loss in losses}
        return {f"{part}_{name}": 100 * count / len(split) for name, count in counts.items()}

    def _quick_score(self, split: Split) -> float:
        trained = Trained(self.setup.network, jax.device_get(self.state.evaluated), "")
        try:
            return quick_accuracy(trained, split, self.scorer)
        except Stopped as stop:
            self._stop(stop.signal)

    def _show(self, line: EpochMetrics) -> None:
        record, epochs = self.setup.record, self.setup.config.epochs
        loss = "" if line["loss"] is None else f"loss {line['loss']:.3f}  "
        beta = ", ".join(f"{line[name]:.3f}" for name in BETAS)
        speed = rate(record.steps_per_epoch * record.images_per_step / line["seconds"])
        left = f", {duration(line['seconds'] * (epochs - line['epoch']))} left" if line["epoch"] < epochs else ""
        quick = f"quick {line['val_quick']:.1f}%  " if "val_quick" in line else ""
        self.console.say(
            f"epoch {line['epoch']}/{epochs}  {loss}val clean {line['val_clean']:.1f}%  PGD {line['val_pgd']:.1f}%  "
            f"{quick}beta ({beta})  {speed}{left}"
        )
        if warning := metrics.collapse(self.history):
            self.console.warn(warning)
