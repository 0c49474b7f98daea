"""The schedule, on a search that only counts."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pytest

from exgrad_jax.attacks.classifier import Reading
from exgrad_jax.attacks.pool import Pool
from exgrad_jax.attacks.search import Search
from exgrad_jax.attacks.threat import Threat

PASSES, RANKS, SIZE = 19, 3, 4


class State(NamedTuple):
    point: jax.Array


@dataclasses.dataclass(frozen=True)
class Counting(Search):
    """Its point is (the image, the target, the passes made)."""

    passes, stride, losses = PASSES, 2, (None,)

    def start(self, job):
        return State(job.image.at[:, 1].set(job.target))

    def update(self, job, state, reading, count):
        return State(state.point.at[:, 2].add(1))


class Scripted:
    """A classifier that is wrong when a run is at the pass which `wins[image, target]` names."""

    batch_size = SIZE

    def __init__(self, wins):
        self.wins, self.calls = wins, 0

    def evaluate(self, points, labels, targets, loss):
        self.calls += 1
        image, target, count = np.asarray(points).astype(int).T
        return Reading(self.wins[image, target] == count, np.zeros(SIZE, np.float32))


def run(wins, lanes=1):
    count, ranks = wins.shape
    images, targets = np.outer(np.arange(count), [1, 0, 0]).astype(np.float32), np.tile(np.arange(ranks), (count, 1))
    classifier, labels = Scripted(wins), np.zeros(count, int)
    search, key = Counting(Threat(0.1)), jax.random.key(0)
    pool = Pool(search, classifier, images, labels, targets, key, lambda indices, _: indices >= 0, lanes)
    return list(pool.run(np.arange(count))), classifier.calls


@pytest.mark.parametrize(("count", "lanes"), [(1, 1), (4, 1), (5, 1), (50, 1), (1, 3), (50, 3)])
def test_every_image_gets_its_whole_budget_and_its_first_winning_target(count, lanes):
    wins = np.random.default_rng(count).integers(0, 2 * PASSES, (count, RANKS))
    wins[0] = PASSES, PASSES - 1, 0  # just out of the budget, just in it, and sooner but on a later target
    indices, broken, adversarial = map(np.concatenate, zip(*run(wins, lanes)[0], strict=True))
    assert sorted(indices) == list(range(count))
    for index, is_broken, point in zip(indices, broken, adversarial, strict=True):
        ranks = np.flatnonzero(wins[index] < PASSES)
        assert is_broken == bool(len(ranks))
        assert point.tolist() == ([index, ranks[0], wins[index, ranks[0]]] if is_broken else [index, 0, 0])


@pytest.mark.parametrize(("count", "ranks"), [(5, 1), (13, 1), (2, 3), (9, 3)])
def test_the_last_runs_do_not_leave_a_batch_nearly_empty(count, ranks):
    _, calls = run(np.full((count, ranks), -1))
    assert calls <= count * ranks * (PASSES + 1) / SIZE + Counting.stride
