import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from exgrad_jax import autoattack
from exgrad_jax.attacks import quick
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.catalog import AUTOATTACK
from exgrad_jax.attacks.threat import Threat
from exgrad_jax.attacks.verdicts import Verdicts
from tests.attacks import toys


def simulate(screened, gains, seed=0, verdicts=None):
    """Each attack lowers the screen's margins by its `gains`. Gives the outcome, and the images that each one met."""
    count, met = len(screened), {name: set() for name in ("screen", *AUTOATTACK)}
    verdicts, everything = verdicts or Verdicts(count), np.arange(count)
    verdicts.record("clean", everything, False)
    for attack, indices in quick.pending(verdicts, everything, seed):
        margins = (screened - gains.get(attack, 0))[indices]
        assert not met[attack] & set(indices)
        met[attack] |= set(indices)
        verdicts.record(attack, indices, margins <= 0, np.maximum(margins, 0))
    return quick.outcome(verdicts, everything, seed), met


def test_only_the_close_and_the_audited_images_meet_the_full_attacks():
    screened = np.r_[np.full(50, -1), np.full(20, 0.001), np.full(10, 0.02), np.ones(390)]
    outcome, met = simulate(screened, {"apgd-t": 0.002})
    assert outcome.broken_by.tolist() == ["screen"] * 50 + ["apgd-t"] * 20 + [""] * 400
    assert len(met["square"]) == outcome.audit.images == 20 and met["fab-t"] == met["square"]
    assert met["apgd-ce"] == met["apgd-t"] == set(range(50, 80)) | met["square"]
    assert outcome.audit.escalated == ()


def test_an_attack_that_breaks_an_audited_image_meets_every_survivor():
    outcome, met = simulate(np.ones(400), {"square": 2.0 * (np.arange(400) % 2)})
    assert (outcome.broken_by == "square").tolist() == [False, True] * 200
    assert outcome.audit.escalated == ("square",) and len(met["fab-t"]) == 20


def test_an_attack_that_only_gains_on_the_screen_is_followed_as_far_as_it_breaks_images():
    """The audit sees a gain of 0.1. Each break then shows that there are larger ones."""
    screened, gains = np.r_[0.15, 0.25, 0.45, 0.8, np.full(9996, 5.0)], np.r_[1, 1, 1, 0.1, np.full(9996, 0.1)]
    outcome, met = simulate(screened, {"square": gains})
    assert np.flatnonzero(outcome.broken_by != "").tolist() == [0, 1, 2]
    assert outcome.audit.escalated == () and len(met["square"]) == 104


def test_the_outcome_is_unknown_until_the_end_and_ignores_other_verdicts():
    screened, gains = np.ones(400), {"fab-t": 2.0 * (np.arange(400) == 7)}
    alone, met = simulate(screened, gains)
    assert 7 not in met["fab-t"]
    verdicts = Verdicts(400)
    assert quick.outcome(verdicts, np.arange(400), 0) is None
    for attack in AUTOATTACK:  # as a release that kept no margins left them
        verdicts.record(attack, np.arange(400), screened <= gains.get(attack, 0))
    after, again = simulate(screened, gains, verdicts=verdicts)
    assert after.audit == alone.audit and not np.any(after.broken_by != "") and again == met


@pytest.mark.parametrize(("survivors", "audited"), [(400, 20), (2800, 53), (3, 2), (5, 5), (0, 0)])
def test_the_bound_is_the_hypergeometric_one(survivors, audited):
    chances = stats.hypergeom.pmf(0, survivors, np.arange(1, survivors + 1), audited)
    assert quick.most_missed(survivors, audited, 0.04) == np.sum(chances > 0.04)


@pytest.mark.parametrize(("attacks", "each"), [(1, 58), (1, 30), (4, 15), (4, 60), (3, 105)])
def test_the_bound_holds_as_often_as_it_claims(attacks, each):
    """Attacks break separate images, and give no sign of it on the others."""
    gains = {name: 2.0 * (np.arange(400) // each == place) for place, name in enumerate(AUTOATTACK[:attacks])}
    outcomes = [simulate(np.ones(400), gains, seed)[0] for seed in range(400)]
    missed = [attacks * each - np.sum(outcome.broken_by != "") for outcome in outcomes]
    assert np.mean([count > round(400 * o.audit.bound) for count, o in zip(missed, outcomes, strict=True)]) <= 0.06


@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.03), ("l2", 0.15)])
def test_on_a_linear_model_it_gives_the_closed_form(norm, epsilon, quick_compilation):
    random = np.random.default_rng(0)
    images, weights = random.uniform(0, 1, (60, 4, 4, 2)).astype(np.float32), random.normal(size=(32, 5))
    weights -= weights.mean(axis=0)
    labels = np.argmax(images.reshape(60, -1) @ weights, 1)

    def logits_fn(x):
        return x.reshape(len(x), -1) @ jnp.float32(weights)

    with pytest.warns(UserWarning, match="With 5 classes"):
        result = autoattack(logits_fn, images, labels, epsilon=epsilon, norm=norm, version="quick", square_queries=40)
    robust = toys.linear_distances(weights, images, labels, norm) > epsilon
    assert 10 < robust.sum() < 50
    np.testing.assert_array_equal(result.robust, robust)
    toys.assert_valid(result, logits_fn, images, labels, epsilon, norm)
    assert result.cumulative_accuracy == {"clean": 1, "quick": robust.mean()} and not result.standard
    assert result.audit.images == math.ceil(robust.sum() ** 0.5)


def test_the_audit_finds_a_model_without_gradients(quick_compilation):
    (images, labels), short = toys.row_data(), {"apgd_steps": 5, "fab_steps": 5, "square_queries": 800}

    def logits_fn(x):
        return toys.row_model()(jnp.round(x * 1000) / 1000)

    with pytest.warns(UserWarning) as caught:
        result = autoattack(logits_fn, images, labels, epsilon=0.1, version="quick", **short)
        whole = autoattack(logits_fn, images, labels, epsilon=0.1, **short)
    assert result.robust_accuracy == whole.robust_accuracy < 0.7
    assert result.audit.escalated == ("square",) and "--square-queries" in str(caught[-1].message)


def test_a_margin_is_in_deviations_of_the_clean_logits(quick_compilation):
    """The label's row leads by 10 t, the attack takes 2 from that, and the deviation is 3 t."""
    images, labels = toys.row_data()
    attacker, lead = Attacker(toys.row_model(), images, labels, Threat(0.1)), 0.005 + 0.01 * np.arange(40)
    list(attacker.run("screen", np.arange(40)))
    expected = np.maximum(10 * lead - 2, 0) / (3 * lead)
    np.testing.assert_allclose(attacker.least_margins("screen", np.arange(40)), expected, atol=1e-4)
