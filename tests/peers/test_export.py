import jax
import numpy as np
import pytest
import torch

from exgrad_jax import Config, autoattack, load_model, train
from exgrad_jax.commands import export
from exgrad_jax.evaluation.images import open_dataset
from exgrad_jax.models.building import make_network
from exgrad_jax.models.export import pytorch_files
from experiments.benchmarking import peer_attacks


@pytest.mark.parametrize(
    ("model", "shape", "activation"),
    [
        ("wrn-16-2", (32, 32, 3), "relu"),
        ("wrn-10-1", (130, 67, 1), "silu"),
        ("strided-wrn-16-2", (32, 31, 3), "silu"),
        ("preact-resnet-18", (32, 32, 3), "relu"),
        ("small-cnn", (32, 32, 3), "silu"),
        ("small-cnn", (50, 21, 1), "relu"),
    ],
)
def test_exported_logits_match(tmp_path, model, shape, activation):
    random = np.random.RandomState(0)
    moments = (0.4, 0.5, 0.6)[: shape[2]], (0.2, 0.25, 0.3)[: shape[2]]
    network = make_network(model, 7, shape, moments, 0, activation)

    def draw(path, like):  # no tensor keeps a value, such as 0 or 1, that would hide a mix-up
        if like.ndim > 1:
            return np.float32(random.normal(0, np.prod(like.shape[:-1]) ** -0.5, like.shape))
        return np.float32(random.uniform(0.5, 1.5, like.shape) - (path[-1].key in ("mean", "bias")))

    weights = jax.tree.map_with_path(draw, jax.eval_shape(network.init))
    for name, content in pytorch_files(model, weights, moments, shape, list("abcdefg"), activation).items():
        (tmp_path / name).write_bytes(content)
    images = np.float32(random.uniform(size=(3, *shape)))
    with torch.no_grad():
        theirs = peer_attacks.load(tmp_path)(torch.tensor(images).permute(0, 3, 1, 2))
    ours = jax.jit(network.apply)(weights, images)[0]
    assert ours.std() > 0.05
    np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_a_trained_and_exported_model_gets_the_same_verdicts(tmp_path, optimised):
    config = Config(out=tmp_path, method="pgd-at", epochs=2, attack_steps=2, train_size=512, test_size=10)
    run = train(config)
    export.main([str(tmp_path), f"--out={tmp_path / 'exported'}"])
    test = open_dataset(config).test.take(np.arange(12))
    images, attacks = test.pixels / np.float32(255), ["apgd-ce", "apgd-t"]
    for norm, epsilon in (("linf", 0.12), ("l2", 0.6)):
        ours = autoattack(load_model(run), images, test.labels, epsilon=epsilon, norm=norm, attacks=attacks)
        assert 0 < ours.robust.sum() < ours.correct.sum()
        np.testing.assert_array_equal(
            ours.robust, peer_attacks.verdicts(tmp_path / "exported", images, test.labels, epsilon, norm, attacks)
        )
