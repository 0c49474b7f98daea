import numpy as np
import pytest
from scipy import stats

from exgrad_jax.reporting.paired import paired_difference
from tests.reporting.simulation import CASES, LUCK, simulate


@pytest.mark.parametrize("luck", ["none", "large"])
@pytest.mark.parametrize("case", CASES)
def test_the_interval_covers_the_true_difference_as_often_as_it_claims(case, luck):
    miss, error, margin = simulate(CASES[case], LUCK[luck], 1000)
    coverage = np.mean(abs(miss) <= margin)
    # 1,000 trials measure 95% to within 0.7 points.
    assert coverage > 0.935
    if case in ("1 seed", "two outside models") or (luck == "large" and case.endswith("seeds")):
        assert coverage < 0.98
    # Counting the image-by-seed noise twice would make this ratio 1.3 where the seeds have no luck.
    if case != "5 against 2 of them":  # which cannot cancel the luck that its sides share
        assert 0.93 < np.sqrt(np.mean(error**2) / np.mean(miss**2)) < 1.2


def test_models_that_differ_on_few_images_are_still_covered():
    random = np.random.default_rng(0)
    for share in (0.01, 0.02, 0.04):
        trials = (1.0 * (random.random((1, 100)) < share) for _ in range(1000))
        found = [paired_difference(first, np.zeros((1, 100)), same_seeds=True) for first in trials]
        assert np.mean([abs(own.points - 100 * share) <= own.margin for own in found]) > 0.935


def test_a_case_worked_by_hand():
    first = np.array([[1, 1, 1, 1], [1, 1, 0, 0]], float)
    # The images' means are 1, 1, 1/2 and 1/2: a sum of squares of 1/4, and 2 more, over 3 x 4. The seeds' means are 1
    # and 1/2: a variance of 1/8, over 2. The residuals are all 1/4 in size: 8/16 over 3, over 8.
    images, seeds = 2.25 / 12 - 1 / 48, 1 / 16
    expected = 75, 100 * (images + seeds) ** 0.5, 100 * (3.1824**2 * images + 12.7062**2 * seeds) ** 0.5
    assert paired_difference(first, np.zeros((2, 4)), same_seeds=True) == pytest.approx(expected, rel=1e-4)


def test_where_only_the_seeds_vary_it_is_the_paired_t_interval():
    first, second = np.array([0.5, 0.7, 0.65]), np.array([0.45, 0.6, 0.63])
    found = paired_difference(*(np.tile(own[:, None], 100_000) for own in (first, second)), same_seeds=True)
    interval = stats.ttest_rel(100 * first, 100 * second).confidence_interval()
    assert (found.points - found.margin, found.points + found.margin) == pytest.approx(interval, rel=1e-4)
