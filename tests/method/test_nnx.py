import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from exgrad_jax import NO_GRADS, cross_entropy, diagnostics, exgrad_transform, model_state, nnx_step
from tests.toys import Clipping, Dropping, assert_close, batch

X, Y = batch()


class Twin(nn.Module):
    """`Dropping` in Linen."""

    @nn.compact
    def __call__(self, images, key):
        x = nn.Dense(16, use_bias=False, name="hidden")(images.reshape(len(images), -1))
        x = nn.relu(nn.BatchNorm(key is None, momentum=0.9, name="norm")(x))
        return nn.Dense(5, name="head")(nn.Dropout(0.25, deterministic=key is None)(x, rng=key))


def chain(**settings):
    return optax.chain(exgrad_transform(**settings), optax.sgd(0.1, 0.9))


def arrays(model, kind):
    return nnx.to_pure_dict(nnx.state(model, kind))


def test_linen_and_nnx_take_the_same_steps_with_batchnorm_and_dropout():
    model = Dropping(5, X.shape[1:], jax.random.key(0))
    optimizer = nnx.Optimizer(model, chain(), wrt=nnx.Param)
    params, tx = arrays(model, nnx.Param), chain(model_state=arrays(model, nnx.BatchStat))
    state, stream = tx.init(params), nnx.clone(model.dropout.rngs)

    @jax.jit
    def linen_step(params, state, key):
        def loss_with(key):
            def loss_fn(params, statistics, inputs, labels):
                variables = {"params": params, "batch_stats": statistics}
                logits, new = Twin().apply(variables, inputs, key, mutable="batch_stats")
                return cross_entropy(logits, labels), (logits, new["batch_stats"])

            return loss_fn

        losses = {"loss_fn": loss_with(key), "attack_loss_fn": loss_with(None)}
        updates, state = tx.update(NO_GRADS, state, params, inputs=X, labels=Y, **losses)
        return optax.apply_updates(params, updates), state

    step = nnx.jit(nnx_step)
    for _ in range(3):  # each with new dropout masks
        params, state = linen_step(params, state, stream())
        last = step(model, optimizer, X, Y)
        assert_close(last, diagnostics(state), 1e-3)
    assert_close(arrays(model, nnx.Param), params, 1e-4)
    assert_close(arrays(model, nnx.BatchStat), model_state(state), 1e-4)
    np.testing.assert_array_equal(diagnostics(optimizer).beta, last.beta)
    assert optimizer.step[...] == 3

    step(model, optimizer, X, Y + 9)
    with pytest.raises(ValueError, match="labels range"):
        diagnostics(optimizer)


def test_parameters_outside_wrt_stay_frozen():
    model = Dropping(5, X.shape[1:], jax.random.key(0))
    before = arrays(model, nnx.Param)
    optimizer = nnx.Optimizer(model, chain(coefficients=(0, 0, 1)), wrt=nnx.All(nnx.Param, nnx.PathContains("head")))
    nnx.jit(nnx_step)(model, optimizer, X, Y)
    np.testing.assert_array_equal(model.hidden.kernel[...], before["hidden"]["kernel"])
    assert np.abs(model.head.kernel[...] - before["head"]["kernel"]).max() > 1e-3


def test_parameters_that_the_model_overwrites_move_as_in_a_plain_loop():
    model, tx = Clipping(), optax.chain(exgrad_transform(coefficients=(1, 0, 0)), optax.sgd(0.1))
    optimizer, step = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.jit(nnx_step)
    for _ in range(3):
        step(model, optimizer, X, Y)
    assert_close(arrays(model, nnx.Param), arrays(Clipping().plain_steps(X, Y, 3), nnx.Param), 1e-5)


def test_statistics_can_be_read_from_an_nnx_optimizer():
    model = Dropping(5, X.shape[1:], jax.random.key(0))
    optimizer = nnx.Optimizer(model, chain(model_state={"mean": jnp.arange(3.0)}), wrt=nnx.Param)
    assert isinstance(model_state(optimizer)["mean"], jax.Array)
    assert model_state(optimizer.opt_state)["mean"].tolist() == [0, 1, 2]


def test_no_grads_given_to_the_optimizer_points_to_nnx_step():
    model = Dropping(5, X.shape[1:], jax.random.key(0))
    with pytest.raises(TypeError, match="use nnx_step"):
        nnx.Optimizer(model, chain(), wrt=nnx.Param).update(model, NO_GRADS, loss_fn=len, inputs=X, labels=Y)
