"""Runs a search over many images at one batch shape: a run that ends leaves its row to the next.

A run is one image and one target. The host looks at the batch once every `stride` passes, and in between only queues
work. Every run is looked at after the same passes of its own, so its result does not depend on the schedule.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.attacks.classifier import Classifier, Reading
from exgrad_jax.attacks.search import Job, Search, choose


class Finished(NamedTuple):
    """Images that an attack is done with. `adversarial` is the clean image wherever `broken` is false."""

    indices: np.ndarray
    broken: np.ndarray
    adversarial: np.ndarray


class Findings(NamedTuple):
    """What each run saw in one stride."""

    point: jax.Array  # its most clearly misclassified point,
    margin: jax.Array  # and the margin there: infinite if there was none
    flat: jax.Array  # the gradient at its start was zero
    repaired: jax.Array  # a gradient was not finite


class Batch(NamedTuple):
    state: Any
    passes: jax.Array  # made so far
    findings: Findings


@dataclasses.dataclass(eq=False)
class Run:
    index: int
    rank: int
    row: int = 0  # where its state is kept between strides
    count: int = 0  # passes made


@dataclasses.dataclass
class Pool:
    """One search on a data set. `targets` is `[images, ranks]`; `confirm` has the last word on every success."""

    search: Search
    classifier: Classifier
    images: np.ndarray
    labels: np.ndarray
    targets: np.ndarray
    key: jax.Array
    confirm: Callable[[np.ndarray, np.ndarray], np.ndarray]
    lanes: int = 1  # batches in flight, a thread each: cores share out batches much better than they share one
    flat: set[int] = dataclasses.field(default_factory=set)  # images with these findings so far
    repaired: set[int] = dataclasses.field(default_factory=set)

    def run(self, indices: np.ndarray) -> Iterator[Finished]:
        """Attacks `indices`, and yields each once: when every target has failed, or all before one that broke it."""
        size, ranks = self.lanes * self.classifier.batch_size, self.targets.shape[1]
        # Batch by batch, so that images finish steadily; in a batch target by target, since the first breaks the most.
        groups = np.split(indices, range(size, len(indices), size))
        queue = collections.deque(Run(i, rank) for group in groups for rank in range(ranks) for i in group.tolist())
        open_ranks = {index: set(range(ranks)) for index in indices.tolist()}
        adversarial: dict[int, np.ndarray] = {}
        live: list[Run] = []
        free_rows = list(range(2 * size))
        table = None

        def is_open(run: Run) -> bool:
            return run.rank in open_ranks.get(run.index, ())

        while open_ranks:
            # The last runs join early and take turns with the others, so that no batch is left nearly empty.
            while queue and (len(live) < size or len(live) + len(queue) < 2 * size):
                if is_open(run := queue.popleft()):
                    run.row = free_rows.pop()
                    live.append(run)
            runs = sorted(live, key=lambda run: run.count)[:size]
            table, successes = self._stride(table, runs)

            for run in runs:
                run.count += self.search.stride
                if run in successes and is_open(run):
                    adversarial[run.index] = successes[run]
                    open_ranks[run.index] -= set(range(run.rank, ranks))
                elif run.count >= self.search.passes:
                    open_ranks[run.index].discard(run.rank)
            free_rows += [run.row for run in live if not is_open(run)]
            live = [run for run in live if is_open(run)]

            if done := sorted({run.index for run in runs if not open_ranks[run.index]}):
                broken = np.array([index in adversarial for index in done])
                for index in done:
                    del open_ranks[index]
                yield Finished(np.array(done), broken, np.stack([adversarial.pop(i, self.images[i]) for i in done]))

    def _stride(self, table: Any, runs: list[Run]) -> tuple[Any, dict[Run, np.ndarray]]:
        """Advances `runs`. Gives the new table of states, and the confirmed successes; the others simply go on."""
        size, workers = self.classifier.batch_size, self.lanes
        lanes = [runs[first : first + size] for first in range(0, len(runs), size)]
        if table is None:
            like = jax.eval_shape(self.search.start, self._load(lanes[0])[0])
            rows = 2 * self.lanes * size + 1
            table = jax.device_put(jax.tree.map(lambda a: np.zeros((rows, *a.shape[1:]), a.dtype), like))
            workers = 1  # Otherwise every thread would compile the same programs.
        with ThreadPoolExecutor(workers) as threads:
            results = list((threads.map if self.lanes > 1 else map)(functools.partial(self._advance, table), lanes))

        candidates: dict[Run, np.ndarray] = {}
        for lane, (places, state, (points, *notes)) in zip(lanes, results, strict=True):
            table = _store(table, places, state)
            for place, (run, margin, flat, repaired) in enumerate(zip(lane, *jax.device_get(notes), strict=False)):
                if margin < np.inf:
                    candidates[run] = np.asarray(points)[place].copy()
                if flat:
                    self.flat.add(run.index)
                if repaired:
                    self.repaired.add(run.index)
        if not candidates:
            return table, {}
        confirmed = self.confirm(np.array([run.index for run in candidates]), np.stack(list(candidates.values())))
        return table, dict(itertools.compress(candidates.items(), confirmed))

    def _advance(self, table: Any, runs: list[Run]) -> tuple[np.ndarray, Any, Findings]:
        """One stride of one batch: its rows of the table, its state and its findings."""
        job, rows, counts = self._load(runs)
        batch, losses = resume(self.search, job, table, rows, counts), self.search.losses
        for loss in losses * (self.search.stride // len(losses)):
            reading = self.classifier.evaluate(batch.state.point, job.label, job.target, loss)
            batch = advance(self.search, job, batch, reading)
        return rows, batch.state, jax.block_until_ready(batch.findings)

    def _load(self, runs: list[Run]) -> tuple[Job, np.ndarray, np.ndarray]:
        """A full batch with its rows and counts. Spare places repeat `runs` from the start, in the table's last row."""
        fields = np.array([(run.index, run.rank, run.row, run.count) for run in runs], np.int32)
        indices, ranks, rows, counts = np.resize(fields, (self.classifier.batch_size, 4)).T
        rows[len(runs) :], counts[len(runs) :] = -1, 0
        job = _job(self.images[indices], self.labels[indices], self.targets[indices, ranks], self.key, ranks, indices)
        return job, rows, counts


@functools.partial(jax.jit, static_argnums=0)
def resume(search: Search, job: Job, table: Any, rows: jax.Array, counts: jax.Array) -> Batch:
    """The runs kept in `rows` of `table`, and new ones where the count is zero."""
    state = choose(counts == 0, search.start(job), jax.tree.map(lambda column: column[rows], table))
    never = jnp.zeros(len(rows), bool)
    return Batch(state, counts, Findings(job.image, jnp.full(len(rows), jnp.inf, job.image.dtype), never, never))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def advance(search: Search, job: Job, batch: Batch, reading: Reading) -> Batch:
    """Takes note of a pass through the model, and lets the search move on."""
    state, count, (point, margin, flat, repaired) = batch
    in_budget = count < search.passes
    clearer = in_budget & search.succeeds(job, state.point, reading) & (reading.margin < margin)
    point, margin = choose(clearer, (state.point, reading.margin), (point, margin))
    if (slope := reading.slope) is not None:
        flat |= (count == 0) & (slope.gradient.reshape(len(count), -1) == 0).all(axis=1)
        repaired |= in_budget & slope.repaired
    return Batch(search.update(job, state, reading, count), count + 1, Findings(point, margin, flat, repaired))


@jax.jit
def _job(
    images: jax.Array, labels: jax.Array, targets: jax.Array, key: jax.Array, ranks: jax.Array, indices: jax.Array
) -> Job:
    keys = jax.vmap(lambda rank, index: jax.random.fold_in(jax.random.fold_in(key, rank), index))(ranks, indices)
    return Job(images, labels, targets, keys)


@functools.partial(jax.jit, donate_argnums=0)
def _store(table: Any, rows: jax.Array, state: Any) -> Any:
    return jax.tree.map(lambda column, values: column.at[rows].set(values), table, state)
