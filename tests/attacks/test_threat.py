import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.attacks import norms
from exgrad_jax.attacks.threat import Threat, default_epsilon

IMAGES = np.full((1, 2, 2, 1), 0.5, np.float32)


@pytest.mark.parametrize(("norm", "distance"), [("linf", 0.25), ("l2", 0.3125)])
def test_distance_of_a_worked_example(norm, distance):
    found = Threat(0.1, norm).distance(IMAGES, IMAGES + np.reshape([0.1875, -0.25, 0, 0], IMAGES.shape))
    assert found.dtype == np.float64 and found.tolist() == [distance]


@pytest.mark.parametrize("norm", norms.NAMES)
def test_contains_needs_finite_pixels_in_the_range_and_in_the_ball(norm):
    clean = np.float32([0.5, 0.5, 0.5, 0.5, 0.5, 0.99, 0.01, 1.05])[:, None]
    moved = np.float32([0.6, 0.4, 0.6001, np.nan, np.inf, 1.001, -0.001, 1.05])[:, None]
    contains = jax.jit(lambda epsilon: Threat(epsilon, norm).contains(clean, moved))
    assert contains(0.1).tolist() == [True, True] + [False] * 5 + [True]  # The last was out of range when clean.
    assert contains(0.0).tolist() == [False] * 7 + [True]


@pytest.mark.parametrize("norm", norms.NAMES)
def test_every_norm_samples_and_projects_within_its_ball(norm):
    threat, images, key = Threat(0.2, norm), jnp.full((50, 3, 3, 2), 0.5), jax.random.key(0)
    noise = jax.random.normal(key, images.shape)
    inside = threat.sample_inside(key, images)
    assert threat.contains(images, inside).all()
    np.testing.assert_allclose(threat.project(inside, images), inside, atol=1e-6)
    for point in (threat.sample_surface(jax.random.split(key, 50), images), threat.project(images + noise, images)):
        np.testing.assert_allclose(threat.distance(images, point), 0.2, rtol=1e-5)
    np.testing.assert_allclose(threat.size(threat.direction(noise)), 1, rtol=1e-5)
    assert not threat.direction(0 * noise).any()


def test_default_epsilons_and_unknown_norms():
    assert (default_epsilon("linf"), default_epsilon("l2")) == (8 / 255, 0.5)
    for use in (default_epsilon, lambda norm: Threat(0.1, norm)):
        with pytest.raises(ValueError, match="norm='l7' is not a known norm"):
            use("l7")
