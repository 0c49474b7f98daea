"""PyTorch's elementwise operations. Each takes its arguments in the order of ATen, PyTorch's library of operations.

At a kink, each has PyTorch's gradient. That matters here, since many pixels lie exactly at 0 or 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from exgrad_jax.models.architectures import relu
from exgrad_jax.models.pytorch.layout import Operation, on_any

_NAMED_ALIKE = (
    "acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh exp expm1 "
    "floor fmod isinf isnan log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum pow "
    "reciprocal remainder round sign sin sinh sqrt tan tanh trunc where"
)
_NAMED_OTHERWISE = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_NAMED_OTHERWISE |= {"ge": "greater_equal", "neg": "negative", "mul": "multiply"}


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else alpha * x


def _divide(x: Any, y: Any, rounding: str | None = None) -> jax.Array:
    if rounding == "floor":
        return jnp.floor_divide(x, y)
    return jnp.trunc(jnp.divide(x, y)) if rounding else jnp.divide(x, y)


def _clamp(x: jax.Array, low: Any, high: Any) -> jax.Array:
    x = x if low is None else jnp.where(x <= low, low, x)
    return x if high is None else jnp.where(x >= high, high, x)


def _elu(x: jax.Array, alpha: float, scale: float, input_scale: float) -> jax.Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _gelu(x: jax.Array, approximate: str) -> jax.Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))  # JAX's own uses erfc, which takes several times as long


def _softplus(x: jax.Array, beta: float, threshold: float) -> jax.Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


_FUNCTIONS: dict[str, Operation] = {
    **{name: getattr(jnp, name) for name in _NAMED_ALIKE.split()},
    **{name: getattr(jnp, own) for name, own in _NAMED_OTHERWISE.items()},
    # The interpreter gives each result its dtype, which is all that some of these do.
    **dict.fromkeys(("alias", "clone", "_to_copy", "lift_fresh_copy"), lambda x: x),
    "copy": lambda x, source: jnp.broadcast_to(source, x.shape),
    **dict.fromkeys(("detach", "_local_scalar_dense"), lax.stop_gradient),
    "add": lambda x, y, alpha: jnp.add(x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha: jnp.subtract(x, _scaled(y, alpha)),
    "div": _divide,
    "abs": lambda x: x * jnp.sign(x),
    "erf": lax.erf,
    "rsqrt": lambda x: lax.rsqrt(1.0 * x),
    "clamp.default": _clamp,
    "clamp.Tensor": jnp.clip,
    "relu": relu,
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "hardtanh": _clamp,
    "elu": _elu,
    "gelu": _gelu,
    "mish": jax.nn.mish,
    "sigmoid": jax.nn.sigmoid,
    "log_sigmoid": jax.nn.log_sigmoid,
    "silu": jax.nn.silu,
    "softplus": _softplus,
}
OPERATIONS = {name: on_any(function) for name, function in _FUNCTIONS.items()}
