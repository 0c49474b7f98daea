"""Takes out of an attack's loop what does not depend on the images, such as casts of the weights.

XLA leaves most of that in a GPU's loop, where it is a third of the kernels.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


def hoisted(function: Callable[[jax.Array], jax.Array], example: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """The same function of arrays like `example`. All that it would compute alike for any of them is computed now."""
    program = jax.make_jaxpr(function)(example)
    jaxpr = program.jaxpr
    known: set[Any] = set(jaxpr.constvars)
    now: list[core.JaxprEqn] = []
    later: list[core.JaxprEqn] = []
    for equation in jaxpr.eqns:
        ready = known.issuperset(_variables(equation.invars)) and not equation.effects and not _inflates(equation)
        (now if ready else later).append(equation)
        known.update(equation.outvars if ready else ())

    used = _variables([*(value for equation in later for value in equation.invars), *jaxpr.outvars])
    carried = [variable for variable in dict.fromkeys(used) if variable in known]
    first = jaxpr.replace(eqns=now, outvars=carried, debug_info=jaxpr.debug_info.with_unknown_names())
    values = jax.core.eval_jaxpr(first, program.consts, example)
    return lambda x: jax.core.eval_jaxpr(jaxpr.replace(constvars=carried, eqns=later), values, x)[0]


def _variables(values: Any) -> list[Any]:
    return [value for value in values if not isinstance(value, core.Literal)]


def _inflates(equation: Any) -> bool:
    """A broadcast is free where it is used, but would have to be stored outside."""
    name = equation.primitive.name
    return name == "iota" or (
        name == "broadcast_in_dim" and equation.outvars[0].aval.size > equation.invars[0].aval.size
    )
