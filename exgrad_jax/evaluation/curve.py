"""Accuracy against epsilon. A ball holds every smaller one, so a verdict at one radius settles others."""

from collections.abc import Sequence

import numpy as np

from exgrad_jax.evaluation.evaluator import Evaluator
from exgrad_jax.runs.results import Evaluation, column


def measure_curve(evaluators: Sequence[Evaluator], attacks: Sequence[str], sample: np.ndarray) -> list[Evaluation]:
    """A point for each of `evaluators`, which are in rising order of epsilon."""
    figures = {attack: _scores(evaluators, attack, sample) for attack in attacks if attack != "clean"}
    # This comes last, because rand replaces it with a mean over draws.
    figures["clean"] = np.tile(evaluators[-1].scores("clean", sample), (len(evaluators), 1))
    return [
        evaluator.point({column(attack): scores[place] for attack, scores in figures.items()}, sample)
        for place, evaluator in enumerate(evaluators)
    ]


def _scores(evaluators: Sequence[Evaluator], attack: str, sample: np.ndarray) -> np.ndarray:
    """`[radii, images]`."""
    if attack == "rand":  # a share of draws at one radius says nothing of that at another
        return np.stack([evaluator.scores(attack, sample) for evaluator in evaluators])
    # Nearly all of a strong attack's work goes into the images that withstand it. Starting at the largest radius, each
    # does so only once. PGD is cheap, and too weak for its failure to vouch for a smaller radius, so it goes upwards.
    upwards = attack == "pgd"
    robust = np.full((len(evaluators), len(sample)), not upwards)
    undecided = np.arange(len(sample))
    for place in range(len(evaluators))[:: 1 if upwards else -1]:
        if len(undecided):
            robust[place, undecided] = evaluators[place].scores(attack, sample[undecided])
            undecided = undecided[robust[place, undecided] == upwards]
    return robust
