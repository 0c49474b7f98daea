import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.models.building import make_network
from exgrad_jax.training.cost import forward_flops


def network(model, shape=(32, 32, 3), classes=10, mean=0.5):
    return make_network(model, classes, shape, ((mean,) * shape[2], (0.25,) * shape[2]), seed=0)


@pytest.mark.parametrize(
    ("model", "published"), [("wrn-28-4", 5_849_050), ("wrn-34-10", 46_160_474), ("preact-resnet-18", 11_172_170)]
)
def test_parameter_counts(model, published):
    assert sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(network(model).init).params)) == published


def test_wrn_28_4_costs_1_69_gflop():
    assert forward_flops(network("wrn-28-4"), (32, 32, 3)) == pytest.approx(1.69e9, rel=0.005)


def test_a_strided_wide_resnet_works_at_sides_of_16_8_and_4():
    stem, head = 16**2 * 27 * 64, 256 * 10
    layer = 16**2 * 9 * 64**2  # as many products at each side, since the width doubles where the side halves
    products = stem + 4 * layer + 2 * (3.5 * layer + layer / 18) + head
    assert forward_flops(network("strided-wrn-16-4"), (32, 32, 3)) == 2 * products


@pytest.mark.parametrize("model", ["small-cnn", "wrn-10-1", "strided-wrn-10-1", "preact-resnet-18"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (28, 20, 1), (224, 224, 3)])
def test_any_image_gives_one_row_of_float32_logits(model, shape):
    made = network(model, shape, classes=7)
    logits, _ = jax.eval_shape(lambda: made.apply(made.init(), jnp.zeros((3, *shape)), dtype=jnp.bfloat16))
    assert (logits.shape, logits.dtype) == ((3, 7), jnp.float32)


def test_a_wide_resnet_starts_and_averages_as_in_pytorch():
    made = network("wrn-10-2", (8, 8, 3), mean=0.3)
    weights = made.init()
    assert weights.params["block3_layer_0"]["conv1"]["kernel"].std() == pytest.approx((2 / (9 * 128)) ** 0.5, rel=0.02)
    assert np.abs(weights.params["fc"]["kernel"]).max() == pytest.approx(128**-0.5, rel=0.02)

    weights.params["conv1"]["kernel"] = jnp.zeros((3, 3, 3, 16)).at[1, 1, 0].set(1)  # passes the red channel on
    _, new = jax.jit(made.apply)(weights, jnp.full((2, 8, 8, 3), 0.8), jax.random.key(0))
    first = new["batch_stats"]["block1_layer_0"]["bn1"]
    np.testing.assert_allclose(first["mean"], 0.1 * (0.8 - 0.3) / 0.25, rtol=1e-5)
    np.testing.assert_allclose(first["var"], 0.9, rtol=1e-5)
