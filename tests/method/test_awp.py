import chex
import jax.numpy as jnp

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
