"""Flax models that are random in evaluation mode. Each gives x * (1 + noise), whose moments are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from exgrad_jax.models.building import make_network
from tests import toys

SHAPE, DEVIATION = (2, 2, 1), 0.25
X = np.full((4000, *SHAPE), 0.5, np.float32)
KEY, OTHER = jax.random.key(1), jax.random.key(2)


def noisy(x, first, second):
    """The deviation is DEVIATION only if the two keys differ."""
    return x * (1 + DEVIATION * (0.6 * jax.random.normal(first, x.shape) + 0.8 * jax.random.normal(second, x.shape)))


class InLinen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train, epsilon=0)(x.reshape(len(x), -1)))
        return noisy(x, self.make_rng("smoothing"), self.make_rng("jitter"))


class InNNX(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(0, smoothing=1, jitter=2)
        self.norm, self.dropout = nnx.BatchNorm(4, epsilon=0, rngs=self.rngs), nnx.Dropout(0.5, rngs=self.rngs)

    def __call__(self, x):
        return noisy(self.dropout(self.norm(x.reshape(len(x), -1))), self.rngs.smoothing(), self.rngs.jitter())


@pytest.fixture(params=[InLinen, InNNX], scope="module")
def opened(request):
    network = make_network(request.param(), 4, SHAPE, None, seed=0, random=True)
    return network, jax.device_get(network.init())


def test_only_the_noise_is_drawn_and_batch_norm_keeps_its_running_statistics(opened):
    network, weights = opened
    logits = network.sample(weights, X, KEY)
    # The batch's own statistics would give a mean of 0, and dropout a deviation above 0.5.
    assert logits.dtype == jnp.float32
    assert (logits.mean(), logits.std()) == pytest.approx((0.5, 0.5 * DEVIATION), abs=0.003)


def test_the_key_decides_the_draw(opened):
    network, weights = opened
    first, other = (network.sample(weights, X, key) for key in (KEY, OTHER))
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.03
    mapped = jax.jit(jax.vmap(network.sample, (None, None, 0)))(weights, X, jnp.stack([KEY, OTHER]))
    np.testing.assert_allclose(mapped, [first, other], atol=1e-6)


def test_the_gradient_is_that_of_the_same_draw(opened):
    network, weights = opened
    gradient = jax.grad(lambda x: network.sample(weights, x, KEY).sum())(X)
    np.testing.assert_allclose(gradient.reshape(-1, 4), network.sample(weights, X, KEY) / 0.5, atol=1e-6)


def test_without_a_key_there_is_one_fixed_draw(opened):
    network, weights = opened
    logits = network.apply(weights, X)[0]
    np.testing.assert_allclose(network.logits(weights, X), logits, atol=1e-6)
    assert logits.std() == pytest.approx(0.5 * DEVIATION, abs=0.003)


def test_a_stream_that_linen_is_told_to_split_is_split():
    class Noise(nn.Module):
        def __call__(self, x):
            return x + jax.random.normal(self.make_rng("noise"), x.shape)

    class Ensemble(nn.Module):
        @nn.compact
        def __call__(self, x):
            members = nn.vmap(Noise, in_axes=None, axis_size=16, split_rngs={"params": False, "noise": True})
            return self.param("scale", nn.initializers.ones, ()) * members()(x.reshape(len(x), -1)).mean(0)

    network = make_network(Ensemble(), 4, SHAPE, None, seed=0, random=True)
    assert network.sample(network.init(), X, KEY).std() == pytest.approx(16**-0.5, abs=0.01)


@pytest.mark.parametrize("model", ["small-cnn", toys.Tiny(), "tests.toys:Dropping"], ids=["built-in", "linen", "nnx"])
def test_a_model_that_draws_nothing_gives_its_usual_logits(model):
    images, _ = toys.batch()
    network = make_network(model, 5, images.shape[1:], ((0.5,), (0.25,)), seed=0, random=True)
    weights = jax.device_get(network.init())
    np.testing.assert_allclose(
        jax.jit(network.sample)(weights, images, KEY), network.logits(weights, images), atol=1e-6
    )


def test_a_random_linen_model_is_refused_by_default():
    with pytest.raises(ValueError, match=r'must not be random.*--attacks=rand.*version="rand"'):
        make_network(InLinen(), 4, SHAPE, None, seed=0)
