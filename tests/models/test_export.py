import jax
import numpy as np
import pytest
import safetensors.numpy

from exgrad_jax.models.building import make_network
from exgrad_jax.models.export import pytorch_files


def norm(name):
    return {f"{name}.{part}" for part in ("weight", "bias", "running_mean", "running_var")}


def block(name, *more):
    return norm(f"{name}.bn1") | norm(f"{name}.bn2") | {f"{name}.{conv}.weight" for conv in ("conv1", "conv2", *more)}


WIDE = [block("block1.layer.0"), block("block2.layer.0", "convShortcut"), block("block3.layer.0", "convShortcut")]
PREACT = [block(f"layer{i}.{j}", *["shortcut.0"] * (i > 1 and j == 0)) for i in (1, 2, 3, 4) for j in (0, 1)]


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("wrn-10-1", {"fc.weight", "fc.bias"}.union(norm("bn1"), *WIDE)),
        ("preact-resnet-18", {"linear.weight", "linear.bias"}.union(norm("bn"), *PREACT)),
    ],
)
def test_the_keys_are_robustbenchs(model, keys):
    moments = (0.5,) * 3, (0.25,) * 3
    like = jax.eval_shape(make_network(model, 10, (32, 32, 3), moments, seed=0).init)
    weights = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
    tensors = safetensors.numpy.load(
        pytorch_files(model, weights, moments, (32, 32, 3), "0123456789")["model.safetensors"]
    )
    assert set(tensors) == keys | {"conv1.weight", "mu", "sigma"}
    assert tensors["conv1.weight"].shape[1:] == (3, 3, 3)
    assert tensors["sigma"].tolist() == [[[[0.25]]] * 3]
