import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.models.architectures import relu


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_slope_is_exactly_zero_or_one_at_every_size(dtype):
    x = jnp.array([-3e38, -1, -1e-30, 0, 1e-30, 0.25, 1, 2.5, 3e38], dtype)
    out, pull_back = jax.vjp(relu, x)
    np.testing.assert_array_equal(out, [0, 0, 0, 0, *x[4:]])
    np.testing.assert_array_equal(pull_back(jnp.full_like(x, -3))[0], [0] * 4 + [-3] * 5)


def test_an_infinite_gradient_stops_at_an_inactive_unit():
    np.testing.assert_array_equal(jax.grad(lambda x: jnp.sqrt(relu(x)).sum())(jnp.array([-1.0, 4])), [0, 0.25])
