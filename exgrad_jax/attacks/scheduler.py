"""Runs an attack over many images at one batch shape. When a trial ends, the next one takes its place in the batch.

A trial is the attack on one image with one target and start. The host checks the batch every `check_every` passes, and
in between only queues work. A trial's checks depend only on its own passes, so the schedule cannot change its result.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax import backend
from exgrad_jax.attacks.base import Batch, EvaluationAttack, choose
from exgrad_jax.attacks.classifier import CompiledModel, ModelOutput


class Finished(NamedTuple):
    """Images that an attack is done with. `adversarial` is the clean image wherever `broken` is false."""

    indices: np.ndarray
    broken: np.ndarray
    adversarial: np.ndarray


@dataclasses.dataclass(eq=False)
class Example:
    """An image that is under attack, with its target classes in the order in which to try them."""

    index: int
    image: np.ndarray
    label: int
    targets: np.ndarray
    adversarial: np.ndarray | None = None
    least_margin: float = np.inf


@dataclasses.dataclass(eq=False)
class Trial:
    example: Example
    rank: int  # of its target
    row: int = -1  # where its state is stored, once it has started
    count: int = 0  # passes made


class Observations(NamedTuple):
    """What each trial has seen since the last check."""

    point: jax.Array  # the successful point with the lowest margin
    margin: jax.Array  # the margin there; infinite if there was no success
    least_margin: jax.Array  # of all its points, if they are in the ball
    zero_gradient: jax.Array  # at the trial's start
    non_finite_gradient: jax.Array


class Progress(NamedTuple):
    state: Any
    passes: jax.Array  # made so far
    seen: Observations


@dataclasses.dataclass
class Scheduler:
    """One attack on a stream of examples: `add` them in groups, and then `finish`.

    Both yield an image once every target has failed, or once one has succeeded and all earlier ones have failed.
    """

    attack: EvaluationAttack
    model: CompiledModel
    key: jax.Array
    confirm: Callable[..., np.ndarray]  # as `Attacker.confirm`; a trial whose success it rejects goes on
    threads: int  # each has its own batch, which uses a CPU's cores better than one large batch does
    zero_gradient: set[int]  # The indices of images with such gradients are added to these two sets.
    non_finite_gradient: set[int]

    def __post_init__(self) -> None:
        self.capacity = self.threads * self.model.batch_size
        self._trials: list[Trial] = []
        self._states: Any = None  # one row for each trial that has started, and a last row for padding

    def add(self, examples: list[Example]) -> Iterator[Finished]:
        """Queues up to `capacity` examples, and works until more are needed to keep the batches full."""
        # The first target breaks the most images, so its trials go first.
        trials = [Trial(example, rank) for example in examples for rank in range(len(example.targets))]
        self._trials += sorted(trials, key=lambda trial: trial.rank)
        while len(self._trials) >= 2 * self.capacity:
            yield from self._work_on(self._trials[: self.capacity])

    def finish(self) -> Iterator[Finished]:
        """Completes the last trials. They take turns, so that no batch is left nearly empty."""
        while self._trials:
            yield from self._work_on(sorted(self._trials, key=lambda trial: trial.count)[: self.capacity])

    def _work_on(self, trials: list[Trial]) -> Iterator[Finished]:
        """Advances `trials` to their next check, drops those that have ended, and yields the images that are done."""
        free_rows = set(range(2 * self.capacity)) - {trial.row for trial in self._trials}
        for trial in trials:
            if trial.count == 0:
                trial.row = free_rows.pop()
        successes = self._confirmed(self._advance(trials))

        winning_rank: dict[Example, float] = {}
        for trial in sorted(successes, key=lambda trial: -trial.rank):  # The lowest rank is written last.
            trial.example.adversarial, winning_rank[trial.example] = successes[trial], trial.rank
        self._trials = [
            trial
            for trial in self._trials
            if trial.count < self.attack.passes and trial.rank < winning_rank.get(trial.example, np.inf)
        ]

        done = {trial.example for trial in trials} - {trial.example for trial in self._trials}
        if examples := sorted(done, key=lambda example: example.index):
            yield Finished(
                np.array([example.index for example in examples]),
                np.array([example.adversarial is not None for example in examples]),
                np.stack([e.image if e.adversarial is None else e.adversarial for e in examples]),
            )

    def _confirmed(self, candidates: dict[Trial, np.ndarray]) -> dict[Trial, np.ndarray]:
        if not candidates:
            return {}
        indices, clean = zip(*((trial.example.index, trial.example.image) for trial in candidates), strict=True)
        confirmed = self.confirm(indices, np.stack(list(candidates.values())), clean=np.stack(clean))
        return dict(itertools.compress(candidates.items(), confirmed))

    def _advance(self, trials: list[Trial]) -> dict[Trial, np.ndarray]:
        """Makes `check_every` passes for each trial, and gives the points that seem to be adversarial."""
        size = self.model.batch_size
        groups = [trials[first : first + size] for first in range(0, len(trials), size)]
        turn: Any = contextlib.nullcontext()
        if self._states is None:
            like, rows = jax.eval_shape(self.attack.start, self._pack(groups[0])[0]), 2 * self.capacity + 1
            self._states = jax.device_put(jax.tree.map(lambda a: np.zeros((rows, *a.shape[1:]), a.dtype), like))
            turn = threading.Lock()  # The threads queue their work in turn, or each would compile the same programs.
        advance = functools.partial(self._advance_batch, turn)
        with ThreadPoolExecutor(self.threads) as executor:
            results = list((executor.map if self.threads > 1 else map)(advance, groups))

        candidates = {}
        for group, (places, progress) in zip(groups, results, strict=True):
            self._states = _store(self._states, places, progress.state)
            margin, least_margin, zero_gradient, non_finite_gradient = jax.device_get(progress.seen[1:])
            for place, trial in enumerate(group):
                trial.count += self.attack.check_every
                trial.example.least_margin = min(trial.example.least_margin, least_margin[place])
                if margin[place] < np.inf:
                    candidates[trial] = np.asarray(progress.seen.point)[place].copy()
                if zero_gradient[place]:
                    self.zero_gradient.add(trial.example.index)
                if non_finite_gradient[place]:
                    self.non_finite_gradient.add(trial.example.index)
        return candidates

    def _advance_batch(self, turn: Any, trials: list[Trial]) -> tuple[np.ndarray, Progress]:
        with turn:
            batch, rows, counts = self._pack(trials)
            progress, losses = resume(self.attack, batch, self._states, rows, counts), self.attack.losses
            for loss in losses * (self.attack.check_every // len(losses)):
                output = self.model.evaluate(progress.state.point, batch.label, batch.target, loss)
                progress = _compiled_step()(self.attack, batch, progress, output)
        return rows, jax.block_until_ready(progress)

    def _pack(self, trials: list[Trial]) -> tuple[Batch, np.ndarray, np.ndarray]:
        """A full batch, with its rows and counts. It is padded with new copies of `trials`, stored in the last row."""
        padded = list(itertools.islice(itertools.cycle(trials), self.model.batch_size))
        fields = [(t.example.index, t.example.label, t.example.targets[t.rank], t.rank, t.row, t.count) for t in padded]
        indices, labels, targets, ranks, rows, counts = np.array(fields, np.int32).T
        rows[len(trials) :], counts[len(trials) :] = -1, 0
        images = np.stack([trial.example.image for trial in padded])
        return make_batch(images, labels, targets, self.key, ranks, indices), rows, counts


@functools.partial(jax.jit, static_argnums=0)
def resume(attack: EvaluationAttack, batch: Batch, states: Any, rows: jax.Array, counts: jax.Array) -> Progress:
    """The trials stored in `rows` of `states`, and new ones where the count is zero."""
    state = choose(counts == 0, attack.start(batch), jax.tree.map(lambda column: column[rows], states))
    no_margin, never = jnp.full(len(rows), jnp.inf, batch.image.dtype), jnp.zeros(len(rows), bool)
    return Progress(state, counts, Observations(batch.image, no_margin, no_margin, never, never))


def step(attack: EvaluationAttack, batch: Batch, progress: Progress, output: ModelOutput) -> Progress:
    """Records the `output` of one pass through the model, and lets the attack propose its next point."""
    state, count, (point, margin, least_margin, zero_gradient, non_finite_gradient) = progress
    in_budget = count < attack.passes
    better = in_budget & attack.succeeds(batch, state.point, output) & (output.margin < margin)
    point, margin = choose(better, (state.point, output.margin), (point, margin))
    if attack.stays_in_ball:
        least_margin = jnp.where(in_budget, jnp.minimum(least_margin, output.margin), least_margin)
    if output.gradient is not None:
        zero_gradient |= (count == 0) & (output.gradient.reshape(len(count), -1) == 0).all(axis=1)
        non_finite_gradient |= in_budget & ~output.gradient_was_finite
    seen = Observations(point, margin, least_margin, zero_gradient, non_finite_gradient)
    return Progress(attack.update(batch, state, output, count), count + 1, seen)


@functools.cache
def _compiled_step() -> Callable[..., Progress]:
    """Made on first use, since asking for the hardware starts JAX."""
    return backend.lane_jit(step, static_argnums=0, donate_argnums=2)


@jax.jit
def make_batch(
    images: jax.Array, labels: jax.Array, targets: jax.Array, key: jax.Array, ranks: jax.Array, indices: jax.Array
) -> Batch:
    keys = jax.vmap(lambda rank, index: jax.random.fold_in(jax.random.fold_in(key, rank), index))(ranks, indices)
    return Batch(images, labels, targets, keys)


@functools.partial(jax.jit, donate_argnums=0)
def _store(states: Any, rows: jax.Array, state: Any) -> Any:
    return jax.tree.map(lambda column, values: column.at[rows].set(values), states, state)
