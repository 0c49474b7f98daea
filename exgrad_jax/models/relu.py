"""ReLUs whose derivative is read from the output, so that a GPU can fuse them into the convolution before.

XLA would turn the test `out > 0` back into one of the input, which would then have to be stored.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def _relu(masked: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    function = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    function.defjvps(lambda tangent, out, _: masked(tangent, out))
    return function


# As in PyTorch, it stops even an infinite gradient, such as that of sqrt(relu(x)).
relu = _relu(lambda tangent, out: jnp.where(out != 0, tangent, 0))
# For networks whose gradients are finite. Unlike a `where`, this product fuses into the backward pass's convolution.
fusing_relu = _relu(lambda tangent, out: tangent * jnp.minimum(jnp.ceil(out), 1))
