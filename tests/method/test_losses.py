import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax import cross_entropy, kl_divergence


def test_kl_is_from_the_clean_distribution():
    clean, other = jnp.log(jnp.array([[0.5, 0.5]])), jnp.log(jnp.array([[0.9, 0.1]]))
    assert kl_divergence(clean, other) == pytest.approx(0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(5), rel=1e-5)


def test_kl_and_its_gradient_survive_underflow():
    value, grads = jax.value_and_grad(kl_divergence, (0, 1))(jnp.array([[120.0, 0]]), jnp.array([[60.0, 0]]))
    assert abs(value) < 1e-6
    assert np.isfinite(grads).all()


def test_cross_entropy_takes_numbers_or_rows():
    logits = jnp.log(jnp.array([[0.25, 0.75]]))
    assert cross_entropy(logits, jnp.array([0])) == pytest.approx(np.log(4))
    assert cross_entropy(logits, jnp.array([[0.5, 0.5]])) == pytest.approx(-0.5 * np.log(0.25 * 0.75))
