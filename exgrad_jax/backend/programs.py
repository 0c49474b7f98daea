"""Reads traced programs, to learn what a user's function does without running it."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend import core

_PRESET = jax.lax.DotAlgorithmPreset
_FULL_PRECISION = (
    jax.lax.Precision.HIGHEST,
    _PRESET.F32_F32_F32,
    _PRESET.F64_F64_F64,
    _PRESET.BF16_BF16_F32_X6,
    _PRESET.BF16_BF16_F32_X9,
)
_PRODUCTS = ("dot_general", "conv_general_dilated")
CHANNELS_LAST = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def equations(jaxpr: core.Jaxpr, platform: str | None = None) -> Iterator[core.JaxprEqn]:
    """Every operation of a program, inside calls, loops and branches too; with `platform`, those that run there."""
    for equation in jaxpr.eqns:
        yield equation
        inner = list(core.jaxprs_in_params(equation.params))
        if platform and (owners := equation.params.get("branches_platforms")):
            inner = [next(b for b, names in zip(inner, owners, strict=True) if names is None or platform in names)]
        for program in inner:
            yield from equations(program, platform)


def short_float(jaxpr: core.Jaxpr) -> str | None:
    """Names the first value of a program that has fewer than 32 bits, if one has."""
    for equation in equations(jaxpr):
        for value in (*equation.invars, *equation.outvars):
            dtype = getattr(value.aval, "dtype", jnp.int32)
            if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32:
                return f"a {dtype} value"
    return None


def coarse_product(jaxpr: core.Jaxpr) -> str | None:
    """Names the first product of a program that an accelerator may round below float32, if there is one."""
    for equation in equations(jaxpr):
        if equation.primitive.name in _PRODUCTS:
            precision = equation.params["precision"]
            for side in precision if isinstance(precision, tuple) else (precision,):
                if side not in _FULL_PRECISION:
                    return f"a product of precision {side}"
    return None


def is_slow_in_cpu_loop(jaxpr: core.Jaxpr) -> bool:
    """Whether a program holds a convolution that XLA runs 5 to 100 times slower in a CPU loop than outside one.

    XLA reorders a convolution's axes for its fast kernels only at the top level, and gradients need that.
    """
    return any(
        equation.primitive.name == "conv_general_dilated" and equation.params["dimension_numbers"] != CHANNELS_LAST
        for equation in equations(jaxpr, "cpu")
    )


def product_flops(jaxpr: core.Jaxpr) -> int:
    """The floating-point operations of the convolutions and matrix products in a program without loops."""
    total = 0
    for equation in equations(jaxpr, "cuda"):  # where every convolution is direct
        if equation.primitive.name in _PRODUCTS:
            right, out = (value.aval.shape for value in (equation.invars[1], *equation.outvars))  # type: ignore
            axes = equation.params["dimension_numbers"]
            summed = axes[0][1] if equation.primitive.name == "dot_general" else axes.rhs_spec[1:]
            total += 2 * math.prod(out) * math.prod(right[axis] for axis in summed)
    return total
