"""Reads traced programs, to learn what a user's function does without running it."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

_PRESET = jax.lax.DotAlgorithmPreset
_FULL_PRECISION = (
    jax.lax.Precision.HIGHEST,
    _PRESET.F32_F32_F32,
    _PRESET.F64_F64_F64,
    _PRESET.BF16_BF16_F32_X6,
    _PRESET.BF16_BF16_F32_X9,
)
PRODUCTS = ("dot_general", "conv_general_dilated")
CHANNELS_LAST = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def equations(jaxpr: core.Jaxpr, platform: str | None = None) -> Iterator[core.JaxprEqn]:
    """Every operation of a program, inside calls, loops and branches too; with `platform`, those that run there."""
    for equation in jaxpr.eqns:
        yield equation
        for program in _inner_programs(equation, platform):
            yield from equations(program, platform)


def constants(program: core.ClosedJaxpr) -> list[np.ndarray]:
    """The numbers that are written into a program, and the arrays that it closes over."""
    found = list(program.consts)
    for equation in equations(program.jaxpr):
        found += [value.val for value in equation.invars if isinstance(value, core.Literal)]
        found += [array for inner in equation.params.values() for array in getattr(inner, "consts", ())]
    return [np.asarray(value) for value in found if jnp.issubdtype(jnp.result_type(value), jnp.number)]


def draws_random_numbers(jaxpr: core.Jaxpr) -> bool:
    return any(equation.primitive.name == "random_bits" for equation in equations(jaxpr))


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
        if is_coarse_product(equation.primitive, equation.params):
            return f"a product of precision {_coarse_sides(equation.params['precision'])[0]}"
    return None


def is_coarse_product(primitive: core.Primitive, params: dict[str, Any]) -> bool:
    return primitive.name in PRODUCTS and bool(_coarse_sides(params["precision"]))


def _coarse_sides(precision: Any) -> list[Any]:
    sides = precision if isinstance(precision, tuple) else (precision,)
    return [side for side in sides if side not in _FULL_PRECISION]


def is_slow_in_cpu_loop(jaxpr: core.Jaxpr) -> bool:
    """Whether a program holds a convolution that XLA runs 5 to 100 times slower in a CPU loop than outside one.

    XLA reorders a convolution's axes for its fast kernels only at the top level, and gradients need that.
    """
    return any(
        equation.primitive.name == "conv_general_dilated" and equation.params["dimension_numbers"] != CHANNELS_LAST
        for equation in equations(jaxpr, "cpu")
    )


def product_flops(jaxpr: core.Jaxpr) -> int:
    """The floating-point operations of the convolutions and matrix products that a program's outputs need.

    Convolutions count as direct ones, as on a GPU. A `cond` counts as its dearest branch. A `while_loop` counts as
    one turn, since the program does not say how many it takes.
    """
    return _flops(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _flops(jaxpr: core.Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, map(_flops, _inner_programs(equation, "cuda"))
        if name in PRODUCTS:
            total += _flops_of_product(equation)
        elif name == "scan":
            total += equation.params["length"] * sum(inner)
        else:
            total += max(inner) if name == "cond" else sum(inner)
    return total


def _flops_of_product(equation: Any) -> int:
    right, outputs = equation.invars[1].aval.shape, equation.outvars[0].aval.size
    axes = equation.params["dimension_numbers"]
    # A grouped convolution's kernel has only its own group's input features, so groups need no correction.
    summed = axes[0][1] if equation.primitive.name == "dot_general" else axes.rhs_spec[1:]
    # A dilated input, as in the gradient of a strided convolution, is mostly zeros that need no product.
    dilation = math.prod(equation.params.get("lhs_dilation", ()))
    return 2 * outputs * math.prod(right[axis] for axis in summed) // dilation


def _inner_programs(equation: core.JaxprEqn, platform: str | None) -> list[core.Jaxpr]:
    inner = list(core.jaxprs_in_params(equation.params))
    if platform and (owners := equation.params.get("branches_platforms")):
        return [branch for branch, names in zip(inner, owners, strict=True) if names is None or platform in names][:1]
    return inner
