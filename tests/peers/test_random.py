"""PyTorch modules that are random in evaluation mode."""

import random

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from exgrad_jax.backend.devices import Devices
from exgrad_jax.evaluation.outside import Outside
from exgrad_jax.evaluation.trained import open_trained
from exgrad_jax.models.building import make_network
from exgrad_jax.models.pytorch import graph
from exgrad_jax.models.pytorch.module import Translation
from tests.peers.modules import Function
from tests.peers.test_networks import Sign

SHAPE = (2, 3, 2)
X = np.full((4000, *SHAPE), 0.25, np.float32)
KEY, OTHER = jax.random.key(1), jax.random.key(2)

# Each with its mean and its variance where x is 1/4.
DRAWS = {
    "randn_like": (lambda x: x + 2 * torch.randn_like(x), 0.25, 4),
    "two of randn": (lambda x: x + torch.randn(x.shape) + torch.randn(x.shape), 0.25, 2),
    "rand": (lambda x: x + torch.rand(x.shape), 0.75, 1 / 12),
    "rand_like": (lambda x: x * torch.rand_like(x), 1 / 8, 1 / 192),
    "uniform_": (lambda x: x + torch.empty_like(x).uniform_(-1, 2), 0.75, 0.75),
    "normal of a mean": (lambda x: torch.normal(x, 0.5), 0.25, 0.25),
    "normal of a deviation": (lambda x: torch.normal(mean=1.0, std=x), 1, 1 / 16),
    "normal of both": (lambda x: torch.normal(x, 2 * x), 0.25, 0.25),
    "normal of a shape": (lambda x: x + torch.normal(1.0, 2.0, x.shape), 1.25, 4),
    "normal_": (lambda x: x + torch.empty_like(x).normal_(1, 2), 1.25, 4),
    "exponential_": (lambda x: x + torch.empty_like(x).exponential_(2), 0.75, 0.25),
    "bernoulli": (lambda x: x + torch.bernoulli(x), 0.5, 3 / 16),
    "bernoulli_": (lambda x: x + torch.empty_like(x).bernoulli_(0.1), 0.35, 0.09),
    "bernoulli_ of a tensor": (lambda x: x + torch.empty_like(x).bernoulli_(x.detach()), 0.5, 3 / 16),
    "randint": (lambda x: x + torch.randint(3, x.shape) + torch.randint(1, 3, x.shape), 2.75, 2 / 3 + 1 / 4),
    "randint_like": (lambda x: x + torch.randint_like(x, 3) + torch.randint_like(x, 1, 3), 2.75, 2 / 3 + 1 / 4),
    "dropout": (lambda x: F.dropout(x, 0.2, training=True), 0.25, 1 / 64),
    "dropout2d": (lambda x: F.dropout2d(x, 0.2, training=True), 0.25, 1 / 64),
}


def sampler(module):
    translation = Translation(module, SHAPE, random=True)
    return lambda images, key: translation.sample((translation.params, translation.buffers), images, key)


@pytest.mark.parametrize(("function", "mean", "variance"), DRAWS.values(), ids=DRAWS)
def test_a_draw_has_its_distribution_and_comes_from_the_key(function, mean, variance):
    sample = jax.jit(sampler(Function(function)))
    first, again, other = (np.asarray(sample(X, key)) for key in (KEY, KEY, OTHER))
    assert first.dtype == np.float32 and np.array_equal(first, again)
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.05
    assert first.mean() == pytest.approx(mean, abs=0.05 * variance**0.5)
    assert first.var(0).mean() == pytest.approx(variance, rel=0.06)


def test_one_draw_may_choose_places_for_the_whole_batch():
    sample = sampler(Function(lambda x: x[:, torch.randperm(2)][..., (torch.arange(3) + torch.randint(3, ())) % 3]))
    images = np.arange(12, dtype=np.float32).reshape(1, *SHAPE)
    logits = jax.jit(jax.vmap(sample, (None, 0)))(images, jax.random.split(KEY, 3000))
    firsts, counts = np.unique(logits[:, 0, 0], return_counts=True)
    assert firsts.tolist() == list(range(6)) and counts == pytest.approx(500, abs=80)


def smoothed():
    norm = nn.BatchNorm2d(2, eps=1e-9)
    norm.running_mean.fill_(-0.75), norm.running_var.fill_(4)
    return Function(lambda x, norm, dropout: dropout(norm(torch.normal(x, 0.5))), norm, nn.Dropout(0.5))


def test_batch_norm_and_dropout_stay_in_evaluation_mode_and_the_gradient_passes_the_noise():
    network = make_network(smoothed().train(), 12, SHAPE, None, seed=0, random=True)
    weights = jax.device_get(network.init())
    for logits in (network.sample(weights, X, KEY), network.apply(weights, X)[0]):
        assert (logits.mean(), logits.std()) == pytest.approx((0.5, 0.25), abs=0.005)
    np.testing.assert_allclose(network.apply(weights, X)[0], network.logits(weights, X), atol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: network.sample(weights, x, KEY).sum())(X), 0.5, atol=1e-6)


def test_in_training_normal_has_no_gradient_as_in_pytorch():
    class Noisy(nn.Module):
        def forward(self, x):
            return (x + torch.normal(x, 1.0) if self.training else x).flatten(1)

    translation = Translation(Noisy(), SHAPE, checked=False)
    np.testing.assert_array_equal(jax.grad(lambda x: translation(({}, {}), x, KEY)[0].sum())(X), 1)


def test_the_check_at_loading_still_catches_a_wrong_translation_and_a_custom_gradient(monkeypatch):
    with pytest.raises(ValueError, match="other gradients"):
        sampler(Function(lambda x: x + Sign.apply(x + torch.randn_like(x))))(X, KEY)
    monkeypatch.setitem(graph.RANDOM, "randn_like", graph.RANDOM["rand_like"])
    with pytest.raises(ValueError, match="other logits than in PyTorch"):
        sampler(Function(lambda x: x + 0.01 * torch.randn_like(x)))(X, KEY)


@pytest.mark.parametrize("draw", [lambda: random.choice([0, 1]), np.random.default_rng(0).random], ids=["own", "NumPy"])
def test_draws_that_pytorch_cannot_record_are_refused(draw):
    random.seed(0)
    with pytest.raises(ValueError, match="other logits on each call"):
        sampler(Function(lambda x: x + draw()))(X, KEY)


def test_a_random_module_gets_a_run_folder_only_when_asked_and_is_recognised_there(tmp_path):
    data = {"x_test": np.zeros((50, 5, 5, 2), np.uint8), "y_test": np.arange(50)}
    settings = {"out": tmp_path / "run", "image_size": None}
    with pytest.raises(ValueError, match=r'random in evaluation mode.*--attacks=rand.*version="rand"'):
        Outside.open(smoothed(), data, None, None, Devices(), **settings)
    outside = Outside.open(smoothed(), data, None, None, Devices(), random=True, **settings)
    with outside.run.locked():
        outside.store()
    trained = open_trained(outside.run, model=smoothed(), random=True)
    images = np.zeros((1000, 5, 5, 2), np.float32)
    assert trained.network.sample(trained.weights, images, KEY).std() == pytest.approx(0.25, abs=0.005)
