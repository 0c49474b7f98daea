import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from exgrad_jax.models.batch_norm import BatchNorm
from tests import toys


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_values_statistics_and_gradients_are_those_of_flax(train, seed):
    random = np.random.RandomState(seed)
    x, cotangent = random.normal(3, 2, (2, 4, 3, 5, 6)).astype(np.float32)
    scale, bias, mean, var = random.uniform(0.5, 2, (4, 6)).astype(np.float32)
    flax = nn.BatchNorm(not train, momentum=0.9, use_fast_variance=False)

    def everything(module, *options):
        def loss(params, x):
            variables = {"params": params, "batch_stats": {"mean": mean, "var": var}}
            y, new = module.apply(variables, x, *options, mutable=["batch_stats"])
            return jnp.sum(y * cotangent), (y, new)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))({"scale": scale, "bias": bias}, x)

    toys.assert_close(everything(BatchNorm(6), train), everything(flax), 1e-5)
