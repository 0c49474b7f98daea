import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from exgrad_jax.backend.convolutions.rewrite import with_fast_convolutions
from exgrad_jax.backend.programs import equations


def is_rewritten(function, images):
    program = jax.make_jaxpr(with_fast_convolutions(function))(images)
    return not any("reduce_window" in equation.primitive.name for equation in equations(program.jaxpr))


@pytest.mark.parametrize("pool", [nn.max_pool, pytest.param(nn.avg_pool, marks=pytest.mark.cpu)])
@pytest.mark.parametrize("seed", range(10))
def test_values_and_gradients_are_xlas_own_even_with_ties(pool, seed):
    random = np.random.RandomState(seed)
    window, strides = (tuple(random.randint(1, 5, 2).tolist()) for _ in range(2))
    padding = ["VALID", "SAME", [(window[0] - 1, 0), (0, window[1] - 1)]][seed % 3]
    # Three values give many ties, and below zero a border of zeros would show.
    images = -random.randint(1, 4, (2, *random.randint(4, 12, 2), 3)).astype(np.float32)

    def pooled(x):
        return pool(x, window, strides, padding)

    weights = random.randn(*jax.eval_shape(pooled, images).shape).astype(np.float32)

    def both_ways(function):
        values, backward = jax.vjp(function, images)
        return values, *backward(weights)

    found, expected = (jax.jit(both_ways, static_argnums=0)(f) for f in (with_fast_convolutions(pooled), pooled))
    assert is_rewritten(pooled, images)
    for ours, xlas in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, xlas, atol=1e-5)


@pytest.mark.parametrize(("backend", "expected"), [("gpu", [True, False]), ("tpu", [False, False])])
def test_of_accelerators_only_a_gpu_has_its_max_pooling_replaced(backend, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    pools = (functools.partial(pool, window_shape=(2, 2)) for pool in (nn.max_pool, nn.avg_pool))
    assert [is_rewritten(pool, np.ones((1, 4, 4, 3), np.float32)) for pool in pools] == expected


def test_a_nan_is_not_pooled_away():
    images = np.where(np.eye(4), np.nan, 1).reshape(4, 2, 2, 1).astype(np.float32)
    assert np.isnan(with_fast_convolutions(lambda x: nn.max_pool(x, (2, 2)))(images)).all()


def test_dilated_windows_are_left_alone():
    def dilated(x):
        return lax.reduce_window(x, 0.0, lax.add, (2,), (1,), "VALID", window_dilation=(2,))

    assert with_fast_convolutions(dilated)(jnp.arange(4.0)).tolist() == [2, 4]
