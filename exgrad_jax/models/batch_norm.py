"""BatchNorm with PyTorch's momentum and Flax's variables, in the fewest sweeps over memory."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from exgrad_jax.method.trees import widen

_EPSILON = 1e-5
_MOMENTUM = 0.9


class BatchNorm(nn.Module):
    """For NHWC images. It computes in float32 at least, and gives the dtype that it was given."""

    width: int

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, self.width, jnp.float32)
        self.bias = self.param("bias", nn.initializers.zeros, self.width, jnp.float32)
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, self.width, jnp.float32)
        self.var = self.variable("batch_stats", "var", jnp.ones, self.width, jnp.float32)

    def affine(self) -> tuple[jax.Array, jax.Array]:
        """The factor and the offset that it amounts to on the running statistics."""
        factor = self.scale * jax.lax.rsqrt(self.var.value + _EPSILON)
        return factor, self.bias - factor * self.mean.value

    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if not train:
            factor, offset = self.affine()
            return (x * factor + offset).astype(x.dtype)
        mean, variance = moments(widen(x), self.mean.value)
        for running, new in ((self.mean, mean), (self.var, variance)):
            running.value = _MOMENTUM * running.value + (1 - _MOMENTUM) * new
        return normalise(widen(x), mean, jax.lax.rsqrt(variance + _EPSILON), self.scale, self.bias).astype(x.dtype)


def moments(x: jax.Array, about: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean and variance, without a gradient.

    Both come from one sweep, and so from one exchange between devices. They are taken `about` the running mean, which
    keeps their difference from cancelling.
    """
    shifted = jax.lax.stop_gradient(x - about)
    shift = _mean(shifted)
    return jax.lax.stop_gradient(about) + shift, jnp.maximum(_mean(jnp.square(shifted)) - jnp.square(shift), 0)


def _mean(x: jax.Array) -> jax.Array:
    return jnp.mean(x, range(x.ndim - 1))


@jax.custom_jvp
def normalise(x: jax.Array, mean: jax.Array, inverse: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """`mean` and `inverse`, one over the deviation, must be those of `x`: its derivative includes theirs."""
    return (x - mean) * (inverse * scale) + bias


@normalise.defjvp
def _tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Transposed, this takes two sums over the batch, where differentiating the statistics takes five.
    (x, mean, inverse, scale, _), (dx, _, _, dscale, dbias) = primals, tangents
    centred, moved = x - mean, dx * (inverse * scale)
    slope = dscale * inverse - _mean(moved * centred) * jnp.square(inverse)
    return normalise(*primals), moved + centred * slope + (dbias - _mean(moved))
