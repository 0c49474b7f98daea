"""Gives a user's own function the convolutions of `layer` and the pooling of `pooling`, when JAX runs on a CPU."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from exgrad_jax.backend.convolutions import pooling
from exgrad_jax.backend.convolutions.cpu import Window
from exgrad_jax.backend.convolutions.layer import convolve
from exgrad_jax.backend.programs import CHANNELS_LAST

T = TypeVar("T")

_MOST_TAPS = 49  # the program grows with the taps


def with_fast_convolutions(function: Callable[..., T]) -> Callable[..., T]:
    """The same function, to about 5e-5 of each convolution's output, with reverse-mode derivatives only.

    Convolutions at the highest precision stay as they are. So do grouped and dilated ones, and those inside loops.
    """
    if jax.default_backend() != "cpu":
        return function

    def rewritten(*arguments: Any) -> T:
        program, outputs = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(outputs), _evaluate(program))

    return rewritten


def _evaluate(program: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
    jaxpr = program.jaxpr
    if not _has_work(jaxpr):
        return jax.core.eval_jaxpr(jaxpr, program.consts, *arguments)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(variables: Any) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, params, operands = equation.primitive, equation.params, read(equation.invars)
        if _is_plain_convolution(equation):
            results = [convolve(*operands, Window(params["window_strides"], params["padding"], params["precision"]))]  # type: ignore
        elif _is_plain_pooling(equation):
            window = params["window_dimensions"], params["window_strides"], params["padding"]
            results = [pooling.pool(primitive.name, operands[0], *window)]
        elif primitive.name == "jit" and _has_work(params["jaxpr"].jaxpr):
            results = _evaluate(params["jaxpr"], *operands)
        else:
            with equation.ctx.manager:
                result = primitive.bind(*operands, **primitive.get_bind_params(params))
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _has_work(jaxpr: core.Jaxpr) -> bool:
    calls = (equation.params["jaxpr"].jaxpr for equation in jaxpr.eqns if equation.primitive.name == "jit")
    return any(_is_plain_convolution(e) or _is_plain_pooling(e) for e in jaxpr.eqns) or any(map(_has_work, calls))


def _is_plain_convolution(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name != "conv_general_dilated":
        return False
    params, kernel = equation.params, equation.invars[1].aval
    return (
        params["dimension_numbers"] == CHANNELS_LAST
        and {*params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and jax.lax.Precision.HIGHEST not in (params["precision"] or ())
        and _has_plain_arrays(equation)
        and kernel.shape[0] * kernel.shape[1] <= _MOST_TAPS  # type: ignore[attr-defined]
    )


def _is_plain_pooling(equation: core.JaxprEqn) -> bool:
    params = equation.params
    return (
        equation.primitive.name in pooling.KINDS
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
        and _has_plain_arrays(equation)
        and sum(params["window_dimensions"]) <= _MOST_TAPS
    )


def _has_plain_arrays(equation: core.JaxprEqn) -> bool:
    """They are float32, and neither empty nor explicitly sharded."""
    arrays: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    return all(array.dtype == jnp.float32 and array.size and not any(array.sharding.spec) for array in arrays)
