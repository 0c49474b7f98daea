"""The difference between two accuracies on the same images, with its uncertainty over images and seeds.

A score is taken as a sum of random effects: of the image, of the seed, and of the two together. For S seeds and N
images, the two-way analysis of variance gives the variance of the mean score without bias:

    (MS_seeds + MS_images - MS_residual) / (S N)

Both of the first two mean squares hold the image-by-seed noise, which the third takes out once.

The interval is Banerjee's (1961): each independent part of the variance is widened by Student's t for its own degrees
of freedom. The usual Satterthwaite interval is narrower, but with two seeds it covers as little as 88% of the time.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
# Two models that agree on every image of a small sample may still differ. So the images' sum of squares also gets
# one image that only the first model has right, and one that only the second has.
_UNSEEN_SQUARES = 2


class Difference(NamedTuple):
    """In points of accuracy. `points ± margin` is the confidence interval."""

    points: float
    error: float  # one standard error
    margin: float


def paired_difference(first: np.ndarray, second: np.ndarray, *, same_seeds: bool) -> Difference:
    """Estimates by how much `first` is the more accurate, on average over all possible test images and seeds.

    A side with one seed counts as one fixed model: how it would vary with the seed is left out.

    Args:
        first: scores from 0 to 1, `[seeds, images]`.
        second: the same for the other side, on the same two or more images.
        same_seeds: whether both sides have the same seeds in the same order. Luck that a seed brings to both then
            cancels. Otherwise each side's seeds vary on their own.
    """
    gaps = first.mean(0) - second.mean(0)
    images = len(gaps)
    of_these_models = (float(gaps.var()) * images + _UNSEEN_SQUARES) / (images - 1) / images

    varying = [scores for scores in ([first - second] if same_seeds else [first, second]) if len(scores) > 1]
    parts = [(float(scores.mean(1).var(ddof=1)) / len(scores), len(scores) - 1) for scores in varying]
    counted_twice = sum(_residual_mean_square(scores) / scores.size for scores in varying)
    parts.append((max(of_these_models - counted_twice, 0), images - 1))

    # Seeds that agree by luck must not make the result surer than it is for these very models.
    variance = max(sum(part for part, _ in parts), of_these_models)
    squared_margin = max(sum(part * _t(dof) ** 2 for part, dof in parts), of_these_models * _t(images - 1) ** 2)
    return Difference(100 * float(gaps.mean()), 100 * math.sqrt(variance), 100 * math.sqrt(squared_margin))


def _residual_mean_square(scores: np.ndarray) -> float:
    seeds, images = scores.shape
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    return float(np.sum(residuals**2)) / ((seeds - 1) * (images - 1))


def _t(degrees_of_freedom: int) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))
