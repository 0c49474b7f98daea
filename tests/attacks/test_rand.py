import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from exgrad_jax import autoattack
from tests.attacks import toys

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.uniform(0.3, 0.7, (64, 4, 4, 1)).astype(np.float32)
NORMAL = RANDOM.normal(size=16).astype(np.float32)
SCORES = (IMAGES.reshape(64, -1) - 0.5) @ NORMAL
LABELS = (SCORES > 0).astype(int)
SHORT = {"version": "rand", "apgd_steps": 5}


def two_logits(images, normal):
    score = jnp.sum((images.reshape(len(images), -1) - 0.5) * normal, axis=1)
    return jnp.stack([0 * score, score], 1)


def assert_matches(shares, chances):
    """Each share is of 100 draws."""
    assert abs(np.mean(shares - chances)) < 3 * np.sqrt(np.mean(chances * (1 - chances)) / 100 / len(chances))
    assert np.abs(shares - chances).max() < 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("norm", "epsilon", "dual"), [("linf", 0.03, 1), ("l2", 0.1, 2)])
def test_a_linear_model_with_noisy_inputs_has_the_closed_form(norm, epsilon, dual):
    def logits_fn(images, key):
        return two_logits(images + 0.1 * jax.random.normal(key, images.shape), NORMAL)

    result = autoattack(logits_fn, IMAGES, LABELS, epsilon=epsilon, norm=norm, **SHORT)
    deviation, lost = 0.1 * np.linalg.norm(NORMAL), epsilon * np.linalg.norm(NORMAL, dual)
    assert_matches(result.correct, stats.norm.cdf(abs(SCORES) / deviation))
    assert_matches(result.robust, stats.norm.cdf((abs(SCORES) - lost) / deviation))
    assert result.cumulative_accuracy["rand"] == result.robust_accuracy and not result.standard
    assert toys.size(result.adversarial - IMAGES, norm).max() <= epsilon * 1.0001


def test_averaging_recovers_the_gradient_that_one_draw_hides():
    def logits_fn(images, key):
        hiding = (
            8 * jax.random.normal(key, (len(images), 16)) * (images - jax.lax.stop_gradient(images)).reshape(-1, 16)
        )
        return two_logits(images, NORMAL).at[:, 1].add(hiding.sum(1))

    def lost(samples):
        found = autoattack(logits_fn, IMAGES, LABELS, epsilon=0.03, eot_samples=samples, **SHORT).adversarial
        return np.mean((IMAGES - found).reshape(64, -1) @ NORMAL * np.sign(SCORES)) / (0.03 * abs(NORMAL).sum())

    assert lost(1) < 0.5 and lost(200) > 0.8


def test_without_noise_it_finds_the_nearest_of_many_classes():
    images, labels = toys.row_data()
    with pytest.warns(UserWarning, match="draws no random numbers"):
        result = autoattack(
            lambda x, key: toys.row_model()(x), images, labels, epsilon=0.1, eot_samples=1, version="rand"
        )
    np.testing.assert_array_equal(result.robust, np.arange(40) >= 20)


def test_the_standard_version_points_to_rand_for_noise_in_the_weights():
    def logits_fn(images):
        return two_logits(images, NORMAL + jax.random.normal(jax.random.key(0), (16,)))

    with pytest.warns(UserWarning) as caught:
        autoattack(logits_fn, IMAGES, LABELS, epsilon=0.03, attacks="apgd-ce", apgd_steps=1)
    assert any('version="rand"' in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": "plus"}, "must be one of"),
        ({"version": "quick", "attacks": "square"}, "chooses its own"),
        ({"version": "rand"}, r"called with \(images, key\) if"),
        ({"apgd_steps": 0}, "--apgd-steps=0 must be"),
        ({"attacks": "quick"}, "give a version"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        autoattack(lambda images: two_logits(images, NORMAL), IMAGES, LABELS, epsilon=0.03, **options)
