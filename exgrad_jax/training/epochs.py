"""The epoch loop: steps, validation and checkpoints, from wherever the run last stopped."""

import collections
import contextlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from exgrad_jax.data.dataset import Split
from exgrad_jax.training import history
from exgrad_jax.training.checkpoints import Checkpoint, Checkpoints, named
from exgrad_jax.training.curves import append_history, draw_curves, rewrite_history
from exgrad_jax.training.feed import Batches, feed
from exgrad_jax.training.interrupts import Interrupts, Stopped, deferred_signals
from exgrad_jax.training.job import Job
from exgrad_jax.training.step import FIGURES, Step, TrainState, make_schedule

# An accelerator is kept this many steps ahead of the figures that the host reads, so that it never waits.
_LEAD = 4


class Epochs:
    """Trains `state`, which is as `start` left it."""

    def __init__(self, job: Job, step: Step, state: TrainState, start: Checkpoint, checkpoints: Checkpoints) -> None:
        self.job, self.state, self.history = job, state, list(start.history)
        self._step, self._checkpoints = step, checkpoints
        self._figures, self._seconds = list(start.figures), start.seconds
        self._saved_at = time.monotonic()
        self._interrupts = Interrupts()

    @property
    def steps_taken(self) -> int:
        return Checkpoint({}, self.history, self._figures, 0).steps_taken(self.job.steps_per_epoch)

    def run(self) -> None:
        job, config = self.job, self.job.config
        job.devices.on_primary(lambda: rewrite_history(job.run, self.history))
        with (
            deferred_signals() as self._interrupts,
            feed(config, job.dataset.train, job.extra, job.batch_size, self.steps_taken, job.devices) as batches,
            job.screen.bar("", job.total_steps * job.batch_size, self.steps_taken * job.batch_size) as advance,
        ):
            try:
                while len(self.history) < config.epochs:
                    advance(0, f"epoch {len(self.history) + 1}/{config.epochs}")
                    self._train(batches, advance)
                    line = self._summarise()
                    self.history.append(line)
                    self._figures, self._seconds = [], 0.0
                    self._save()
                    if job.devices.is_primary:
                        append_history(job.run, line)
                    job.screen.epoch(line, config.epochs, job.steps_per_epoch * job.batch_size)
                    if warning := history.collapse(self.history):
                        job.screen.warn(warning)
            finally:
                if job.devices.is_primary:
                    self._checkpoints.wait()
                    with contextlib.suppress(OSError):  # a picture must not hide why the run is ending
                        draw_curves(job.run, self.history)

    def _train(self, batches: Batches, advance: Callable[..., None]) -> None:
        """The rest of an epoch's steps."""
        job, lead = self.job, 0 if self.job.devices.is_cpu else _LEAD
        unread: collections.deque[jax.Array] = collections.deque()
        for number in range(len(self._figures) + 1, job.steps_per_epoch + 1):
            started = time.perf_counter()
            self.state, figures = self._step(self.state, *next(batches))
            unread.append(figures)
            # Asking the other hosts makes the accelerator wait, so it is not done at every step.
            stop, save = self._requests() if job.devices.hosts == 1 or number % (1 + 8 * lead) == 0 else (0, False)
            while len(unread) > (0 if stop or save or number == job.steps_per_epoch else lead):
                self._read(np.asarray(unread.popleft()))
                advance(job.batch_size)
            self._seconds += time.perf_counter() - started
            if save:
                self._save()
            if stop or (job.devices.hosts == 1 and not unread and self._interrupts.signal):
                self._stop(stop or self._interrupts.signal)

    def _read(self, row: np.ndarray) -> None:
        figures = dict(zip(FIGURES, row, strict=True))
        attacked = not np.isnan(figures["train_pgd"])  # training on clean images alone has no adversarial loss
        if not figures["finite"] or (attacked and not np.isfinite(figures["loss"])):
            kept = "The last good checkpoint and the best one are kept." if self._checkpoints.names() else ""
            raise FloatingPointError(
                f"The loss or the weights became non-finite at step {self.steps_taken + 1}, in epoch "
                f"{len(self.history) + 1}. Try a lower --learning-rate. {kept}".strip()
            )
        self._figures.append(row.tolist())

    def _requests(self) -> tuple[int, bool]:
        """The signal that any host has had, and whether a checkpoint is due."""
        due = time.monotonic() - self._saved_at >= 60 * self.job.config.checkpoint_minutes
        stop, save = self.job.devices.largest(np.array([self._interrupts.signal, due], np.int32))
        return int(stop), bool(save)

    def _save(self) -> None:
        def start_writing() -> None:
            trees = self.state.outcome._asdict() | {"momentum": self.state.momentum}
            trees |= {"raw": self.state.weights} if self.state.average else {}
            # Copies, since the next step writes over these buffers.
            arrays = {k: np.array(v) for group, tree in trees.items() for k, v in named(group, tree).items()}
            self._checkpoints.save(Checkpoint(arrays, list(self.history), list(self._figures), self._seconds))

        self.job.devices.on_primary(start_writing)
        self._saved_at = time.monotonic()

    def _stop(self, number: int) -> None:
        self._save()
        self.job.devices.on_primary(self._checkpoints.wait)
        raise Stopped(number, f"Step {self.steps_taken} is saved in {self.job.run.path}.")

    def _summarise(self) -> history.Line:
        job, config = self.job, self.job.config
        columns = dict(zip(FIGURES[:-1], np.array(self._figures).T, strict=False))
        rate = make_schedule(config, job.total_steps)(self.steps_taken - 1)
        line: dict[str, Any] = {"epoch": len(self.history) + 1, "seconds": self._seconds, "learning_rate": float(rate)}
        line |= self._score("val", job.dataset.val, ("pgd", "margin") if config.select == "val-margin" else ("pgd",))
        if config.test_curves:
            line |= self._score("test", job.dataset.test.take(np.arange(job.test_images)), ("pgd",))
        return line | history.summarise(columns)

    def _score(self, part: str, split: Split, losses: tuple[str, ...]) -> dict[str, float]:
        def right(indices: np.ndarray, loss: str | None) -> np.ndarray:
            verdicts = [np.zeros(0, bool)]
            for batch in self.job.scorer.verdicts(self.state.outcome, split, indices, loss):
                verdicts.append(batch)
                if stop := self._requests()[0]:
                    self._stop(stop)
            return indices[np.concatenate(verdicts)]

        correct = right(np.arange(len(split)), None)
        counts = {"clean": len(correct)} | {loss: len(right(correct, loss)) for loss in losses}
        return {f"{part}_{name}": 100 * count / len(split) for name, count in counts.items()}
