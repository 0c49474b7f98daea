"""Compiled loops, such as an attack's, in the form that is fastest on the hardware."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from exgrad_jax.backend.programs import is_slow_in_cpu_loop


def repeat[State](step: Callable[[State], State], state: State, times: int) -> State:
    """Applies `step` to a pytree `times` times: in a `lax.scan`, or unrolled where a CPU would run that slowly."""
    traced_once = jax.jit(lambda state: step(state))

    def looped(state: State) -> State:
        return lax.scan(lambda state, _: (traced_once(state), None), state, length=times)[0]

    def unrolled(state: State) -> State:
        for _ in range(times):
            state = traced_once(state)
        return state

    if is_slow_in_cpu_loop(jax.make_jaxpr(traced_once)(state).jaxpr):
        return lax.platform_dependent(state, cpu=unrolled, default=looped)
    return looped(state)


def hoisted[T](function: Callable[..., T], *examples: jax.Array) -> Callable[..., T]:
    """`function` for arrays like `examples`, with all that does not depend on its arguments computed now.

    That takes work such as casts of the weights out of a loop. XLA leaves most of it in a GPU's loop, where it is a
    third of the kernels. As suits an attack, no gradient flows back to the values that `function` closes over.
    """
    program, outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
    first, rest = _split(program.jaxpr)
    constants = [lax.stop_gradient(value) if isinstance(value, jax.Array) else value for value in program.consts]
    values = jax.core.eval_jaxpr(first, constants)
    return lambda *xs: jax.tree.unflatten(jax.tree.structure(outputs), jax.core.eval_jaxpr(rest, values, *xs))


def hoisted_jit[T](function: Callable[..., T], jit: Callable[..., Any], *examples: Any) -> Callable[..., T]:
    """The same for a loop on the host: what `function` derives from its weights alone is computed now, and kept."""
    program, outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
    first, rest = _split(program.jaxpr)
    # Weights that are used as they are need no copy.
    known: dict[Any, Any] = dict(zip(first.constvars, program.consts, strict=True))
    derived = [variable for variable in first.outvars if variable not in known]

    def derive(weights: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(first.replace(outvars=derived), weights)

    def one_pass(values: list[Any], *arguments: Any) -> T:
        return jax.tree.unflatten(jax.tree.structure(outputs), jax.core.eval_jaxpr(rest, values, *arguments))

    known |= zip(derived, jit(derive)(program.consts) if derived else [], strict=True)
    return functools.partial(jit(one_pass), jax.device_put([known[variable] for variable in first.outvars]))


def _split(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, core.Jaxpr]:
    """The part that needs only the constants, and the rest, whose constants are that part's results."""
    known: set[Any] = set(jaxpr.constvars)
    now: list[core.JaxprEqn] = []
    later: list[core.JaxprEqn] = []
    flipped = _variables(equation.invars[1] for equation in jaxpr.eqns if _undoes_stride(equation))
    for equation in jaxpr.eqns:
        is_free = _inflates(equation) or (equation.primitive is lax.rev_p and equation.outvars[0] in flipped)
        ready = known.issuperset(_variables(equation.invars)) and not equation.effects and not is_free
        (now if ready else later).append(equation)
        known.update(equation.outvars if ready else ())

    used = _variables([*(value for equation in later for value in equation.invars), *jaxpr.outvars])
    carried = [variable for variable in dict.fromkeys(used) if variable in known]
    first = jaxpr.replace(invars=[], eqns=now, outvars=carried, debug_info=jaxpr.debug_info.with_unknown_names())
    return first, jaxpr.replace(constvars=carried, eqns=later)


def _variables(values: Any) -> list[Any]:
    return [value for value in values if not isinstance(value, core.Literal)]


def _undoes_stride(equation: Any) -> bool:
    """Whether it is the input gradient of a strided convolution.

    XLA recognises one only if it sees the kernel being flipped, so that flip must not be hoisted. Otherwise a GPU
    multiplies by the zeros between the pixels, which is four times the work for a stride of 2.
    """
    return equation.primitive is lax.conv_general_dilated_p and max(equation.params["lhs_dilation"], default=1) > 1


def _inflates(equation: Any) -> bool:
    """A broadcast is free where it is used, but would have to be stored outside."""
    name = equation.primitive.name
    return name == "iota" or (
        name == "broadcast_in_dim" and equation.outvars[0].aval.size > equation.invars[0].aval.size
    )
