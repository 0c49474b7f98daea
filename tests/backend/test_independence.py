import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.backend import attack_by_chunks, batches
from exgrad_jax.backend.independence import floats_per_image
from exgrad_jax.models.building import make_network
from experiments.benchmarking.layers import NETWORKS
from experiments.benchmarking.networks import UsersNetwork

MODELS = {
    "each alone": lambda x: jnp.cumsum(x - x.mean(1, keepdims=True), 1)[:, ::-1],
    "batch statistics": lambda x: x - x.mean(0),
    "the batch's maximum": lambda x: jax.jit(lambda x: x / x.max())(x),
    "attention across images": lambda x: x @ x.T @ x,
    "shifted": lambda x: jnp.roll(x, 1, 0),
    "reversed": lambda x: x[::-1],
    "running sum": lambda x: jnp.cumsum(x, 0),
    "sorted": lambda x: jnp.sort(x, 0),
    "shuffled": lambda x: x[jnp.argsort(x[:, 0])],
    "numbered": lambda x: x + jnp.arange(len(x))[:, None],
    "noisy": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "scanned": lambda x: jax.lax.scan(lambda last, row: (row, last + row), jnp.zeros(3), x)[1],
    "in groups": lambda x: (x.reshape(-1, 2, 3) * jnp.ones((2, 1))).max(1).repeat(2, 0),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_is_cut_only_where_that_changes_nothing(monkeypatch, name):
    monkeypatch.setattr(batches, "_CACHED_FLOATS", 9)
    model, x = MODELS[name], jnp.asarray(np.random.RandomState(0).rand(14, 3), jnp.float32)
    assert (floats_per_image(model, (3,)) is not None) == name.startswith("each")

    def scaled(weight, x):
        return weight * model(x)

    np.testing.assert_allclose(attack_by_chunks(scaled, scaled, jnp.float32(0.5), x), model(x) / 2, atol=1e-6)


@pytest.mark.parametrize("model", ["small-cnn", "wrn-10-1", *NETWORKS])
def test_usual_networks_treat_images_alone_unless_batch_norm_is_in_training(model):
    source = UsersNetwork(model) if model in NETWORKS else model
    network = make_network(source, 10, (32, 32, 3), ((0.5,) * 3, (0.25,) * 3), seed=0)
    weights = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(network.init))
    assert floats_per_image(lambda x: network.apply(weights, x)[0], (32, 32, 3)) >= 16 * 16 * 32
    in_training = floats_per_image(lambda x: network.apply(weights, x, jax.random.key(0))[0], (32, 32, 3))
    assert (in_training is None) == bool(weights.statistics)
