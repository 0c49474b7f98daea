import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from exgrad_jax import cross_entropy, diagnostics, exgrad_transform
from exgrad_jax.backend.convolutions.rewrite import with_fast_convolutions
from exgrad_jax.backend.programs import equations, is_slow_in_cpu_loop
from tests.toys import assert_close, batch

pytestmark = pytest.mark.cpu
X, Y = batch(count=4, side=15)


class Mixed(nn.Module):
    """Convolutions that are rewritten, one of them under jit, and with `rare` some that must be left alone."""

    rare: bool

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(32, (4, 4), 2)(x))
        x = nn.Dropout(0.1, deterministic=False)(nn.jit(nn.Conv)(32, (3, 3))(x), rng=jax.random.key(0))
        if self.rare:
            x = nn.Conv(4, (3, 3), kernel_dilation=2)(nn.Conv(4, (3, 3), feature_group_count=2)(x))
            x = nn.remat(nn.ConvTranspose)(4, (2, 2), (2, 2))(x)
        return nn.Dense(5)(nn.max_pool(x, (2, 2), (2, 2)).mean((1, 2)))


def problem(rare):
    def loss_fn(params, inputs, labels):
        logits = Mixed(rare).apply(params, inputs)
        return cross_entropy(logits, labels), logits

    return loss_fn, jax.jit(Mixed(rare).init)(jax.random.key(0), X)


@pytest.mark.parametrize("rare", [False, True])
def test_values_and_gradients_are_those_of_the_function_as_written(rare):
    loss_fn, params = problem(rare)
    plain, fast = (jax.value_and_grad(f, (0, 1), has_aux=True) for f in (loss_fn, with_fast_convolutions(loss_fn)))
    for found, expected in zip(*(jax.tree.leaves(jax.jit(f)(params, X, Y)) for f in (fast, plain)), strict=True):
        assert_close(found, expected, 1e-4)
    assert is_slow_in_cpu_loop(jax.make_jaxpr(fast)(params, X, Y).jaxpr) == rare


def test_the_highest_precision_is_left_alone():
    loss_fn, params = problem(rare=False)
    with jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(with_fast_convolutions(loss_fn))(params, X, Y)
    assert [e.primitive.name for e in equations(program.jaxpr, "cpu")].count("conv_general_dilated") == 2


def test_a_users_own_gradient_is_accepted_and_the_step_is_the_exact_one():
    (loss_fn, params), tx = problem(rare=False), exgrad_transform(attack=lambda _, x, key: jnp.clip(x + 0.03, 0, 1))

    @jax.jit
    def step(params):
        grads, _ = jax.grad(loss_fn, has_aux=True)(params, X, Y)
        return tx.update(grads, tx.init(params), params, loss_fn=loss_fn, inputs=X, labels=Y)

    updates, state = step(params)
    with jax.default_matmul_precision("highest"):
        exact, exact_state = step(params)
    assert_close(updates, exact, 1e-3)
    np.testing.assert_allclose(diagnostics(state).beta, diagnostics(exact_state).beta, atol=1e-3)


@pytest.mark.parametrize(
    ("layer", "side", "precision"),
    [
        (nn.Conv(6, (8, 9), (8, 9), "VALID"), 19, None),
        (nn.Conv(6, (3, 3)), 2, "highest"),
        (nn.Conv(5, (3, 3), feature_group_count=5), 6, "highest"),
    ],
    ids=["tiles", "a tiny image", "depthwise"],
)
def test_layers_on_which_xla_crawls_never_reach_it(layer, side, precision):
    images = jax.random.normal(jax.random.key(0), (2, side, side, 5))
    params = layer.init(jax.random.key(1), images)

    def score(params, images):
        return jnp.sum(jnp.sin(layer.apply(params, images)))

    plain, fast = (jax.value_and_grad(f, (0, 1)) for f in (score, with_fast_convolutions(score)))
    with jax.default_matmul_precision(precision):
        assert_close(jax.jit(fast)(params, images), jax.jit(plain)(params, images), 1e-5)
        assert "conv_general_dilated" not in str(jax.make_jaxpr(fast)(params, images))
