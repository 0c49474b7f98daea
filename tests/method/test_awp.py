import chex
import jax
import jax.numpy as jnp
import pytest

from exgrad_jax import awp_perturbation

PARAMS = {"layer": {"kernel": jnp.array([[3.0, 4.0]]), "bias": jnp.array([2.0])}, "idle": jnp.ones((2, 2))}
GRADS = {"layer": {"kernel": jnp.array([[0.0, -1e-25]]), "bias": jnp.array([7.0])}, "idle": jnp.zeros((2, 2))}


def expected(kernel, bias):
    return {"layer": {"kernel": jnp.array([[0.0, kernel]]), "bias": jnp.array([bias])}, "idle": jnp.zeros((2, 2))}


def test_each_matrix_moves_by_gamma_times_its_norm_unless_its_gradient_is_zero():
    chex.assert_trees_all_close(awp_perturbation(PARAMS, GRADS, 0.1), expected(-0.5, 0.0))


def test_the_mask_may_be_a_prefix_or_a_function():
    chex.assert_trees_all_close(
        awp_perturbation(PARAMS, GRADS, 0.1, {"layer": True, "idle": True}), expected(-0.5, 0.2)
    )
    only_bias = awp_perturbation(
        PARAMS, GRADS, 0.1, lambda _: {"layer": {"kernel": False, "bias": True}, "idle": False}
    )
    chex.assert_trees_all_close(only_bias, expected(0.0, 0.2))


def moves(path, shape):
    tree = jnp.ones(shape)
    for name in reversed(path.split("/")):
        tree = [tree] if name.isdigit() else {name: tree}
    return bool(jax.tree.leaves(awp_perturbation(tree, tree, 0.1))[0].any())


@pytest.mark.parametrize(
    "path",
    ["b", "b1", "b_out", "bq", "in_proj_bias", "biases/0", "scale", "offset", "gamma_1", "beta", "LayerNorm_0/weight"],
)
def test_a_bias_or_a_norm_scale_of_two_dimensions_stays(path):
    assert not moves(path, (3, 4))


@pytest.mark.parametrize(
    "path", ["w", "proj", "0", "lora_b", "scale/kernel", "W_gamma", "offset_head", "upscale", "norm_block/dense/weight"]
)
def test_a_kernel_of_any_name_moves(path):
    assert moves(path, (3, 4))


def test_a_vector_that_is_shaped_to_broadcast_stays_unless_it_is_called_a_kernel():
    assert not any(moves("alpha", shape) for shape in [(1, 1, 1, 4), (1, 4, 1, 1), (4, 1, 1), (1, 4)])
    assert moves("kernel", (1, 1, 1, 4)) and moves("head", (4, 1))
