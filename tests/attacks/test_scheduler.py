"""The schedule, on an attack that only counts."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from exgrad_jax.attacks.base import EvaluationAttack
from exgrad_jax.attacks.classifier import ModelOutput, batches
from exgrad_jax.attacks.scheduler import Example, Scheduler
from exgrad_jax.attacks.threat import Threat

PASSES, RANKS, SIZE = 19, 3, 4


class State(NamedTuple):
    point: jax.Array


class Counting(EvaluationAttack):
    """Its point is (the image, the target, the passes made)."""

    passes, check_every, losses = PASSES, 2, (None,)

    def start(self, batch):
        return State(batch.image.at[:, 1].set(batch.target))

    def update(self, batch, state, output, count):
        return State(state.point.at[:, 2].add(1))


class Scripted:
    """A model that is wrong when a trial is at the pass which `wins[image, target]` names."""

    batch_size = SIZE

    def __init__(self, wins):
        self.wins, self.calls = wins, 0

    def evaluate(self, points, labels, targets, loss):
        self.calls += 1
        image, target, count = np.asarray(points).astype(int).T
        return ModelOutput(self.wins[image, target] == count, np.zeros(SIZE, np.float32))


def run(wins, threads=1):
    def confirm(indices, candidates, clean):
        return np.ones(len(indices), bool)

    (count, ranks), model, finished = wins.shape, Scripted(wins), []
    scheduler = Scheduler(Counting(Threat(0.1)), model, jax.random.key(0), confirm, threads, set(), set())
    for group in batches(np.arange(count), scheduler.capacity):
        finished += scheduler.add([Example(i, np.float32([i, 0, 0]), 0, np.arange(ranks)) for i in group])
    return [*finished, *scheduler.finish()], model.calls


@pytest.mark.parametrize(("count", "threads"), [(1, 1), (4, 1), (5, 1), (50, 1), (1, 3), (50, 3)])
def test_every_image_gets_its_whole_budget_and_its_first_winning_target(count, threads):
    wins = np.random.default_rng(count).integers(0, 2 * PASSES, (count, RANKS))
    wins[0] = PASSES, PASSES - 1, 0  # just out of the budget, just in it, and sooner but on a later target
    indices, broken, adversarial = map(np.concatenate, zip(*run(wins, threads)[0], strict=True))
    assert sorted(indices) == list(range(count))
    for index, is_broken, point in zip(indices, broken, adversarial, strict=True):
        ranks = np.flatnonzero(wins[index] < PASSES)
        assert is_broken == bool(len(ranks))
        assert point.tolist() == ([index, ranks[0], wins[index, ranks[0]]] if is_broken else [index, 0, 0])


@pytest.mark.parametrize(("count", "ranks"), [(5, 1), (13, 1), (2, 3), (9, 3)])
def test_the_last_trials_do_not_leave_a_batch_nearly_empty(count, ranks):
    _, calls = run(np.full((count, ranks), -1))
    assert calls <= count * ranks * (PASSES + 1) / SIZE + Counting.check_every
