"""How often the paired interval covers a known difference: python -m tests.reporting.simulation

An image is right if its margin is positive. The margin is a sum of normal parts: the image's own difficulty, which
both methods share; how the image suits the method; the seed's luck; and noise for each image and seed.
"""

import numpy as np
from scipy.special import ndtr

from exgrad_jax.reporting.paired import paired_difference

_MEANS, _DIFFICULTY, _SUITS, _NOISE = (0.2, 0.0), 1.0, 0.15, 0.3
# The deviation of a seed's luck, which moves its accuracy by about 0, 1 and 4 points.
LUCK = {"none": 0.0, "some": 0.03, "large": 0.12}
# The seeds of each side. None is an outside model.
CASES = {
    "1 seed": ([0], [0]),
    "2 seeds": ([0, 1], [0, 1]),
    "3 seeds": ([0, 1, 2], [0, 1, 2]),
    "5 seeds": ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
    "3 against 3 others": ([0, 1, 2], [3, 4, 5]),
    "5 against 2 of them": ([0, 1, 2, 3, 4], [0, 1]),
    "3 against an outside model": ([0, 1, 2], None),
    "two outside models": (None, None),
}


def simulate(seeds, luck, trials, images=500):
    """For each trial: the estimate less the truth, its standard error and its margin, in points."""
    random, found = np.random.default_rng(0), []
    for _ in range(trials):
        difficulty, shared_luck = random.normal(0, _DIFFICULTY, images), random.normal(0, luck / 2**0.5, 6)
        scores, truths = [], []
        for mean, own in zip(_MEANS, seeds, strict=True):
            # Half of the luck's variance comes from the seed's number, which both methods may have.
            lucks = shared_luck[own] + random.normal(0, luck / 2**0.5, len(own)) if own else np.zeros(1)
            margins = mean + difficulty + random.normal(0, _SUITS, images) + lucks[:, None]
            scores.append(1.0 * (margins + random.normal(0, _NOISE, margins.shape) > 0))
            # With one seed the claim is about that model, and with more about the mean over all seeds.
            shift, spread = (lucks[0], 0) if len(lucks) == 1 else (0, luck)
            truths.append(100 * ndtr((mean + shift) / np.linalg.norm([_DIFFICULTY, _SUITS, _NOISE, spread])))
        points, error, margin = paired_difference(*scores, same_seeds=seeds[0] == seeds[1])
        found.append((points - (truths[0] - truths[1]), error, margin))
    return np.array(found).T


if __name__ == "__main__":
    print("| seeds |", " | ".join(LUCK), "|")
    for name, seeds in CASES.items():
        results = (simulate(seeds, luck, 10_000, 1000) for luck in LUCK.values())
        print(
            f"| {name} |", " | ".join(f"{100 * np.mean(abs(miss) <= margin):.1f}" for miss, _, margin in results), "|"
        )
