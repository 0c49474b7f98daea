"""Runs a function with some of its operations replaced.

Operations are replaced one by one as the function runs. Tracing it to a program first would be simpler, but JAX traces
a custom derivative only when it is needed, and one that closes over a value of the finished trace would then fail.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core, linear_util

# From a primitive, its operands' types and its parameters, to a function of the operands. None keeps the operation.
Rule = Callable[[core.Primitive, list[Any], dict[str, Any]], Callable[..., Any] | None]

_CONTROL_FLOW = (core.primitives.scan_p, core.primitives.while_p, core.primitives.cond_p, core.primitives.remat_p)
# The operations whose inner programs a rule can reach.
REACHED = (*_CONTROL_FLOW, core.primitives.jit_p, core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p)


def rewritten[T](function: Callable[..., T], rule: Rule, *, everywhere: bool = False) -> Callable[..., T]:
    """`function` with the replacements that `rule` gives, which must keep each result's shape and dtype.

    The rule reaches inside `jit`. With `everywhere`, it also reaches loops, branches, remat and custom derivatives.
    """

    def run(*arguments: Any, **keywords: Any) -> T:
        with core.take_current_trace() as parent, core.set_current_trace(_Rewriter(parent, rule, everywhere)):
            return function(*arguments, **keywords)

    return run


def without_custom_gradients[T](function: Callable[..., T]) -> Callable[..., T]:
    """For a function that is never differentiated. What a `custom_vjp` would hide is then open to hoisting."""

    def run(*arguments: Any) -> T:
        with core.take_current_trace() as parent, core.set_current_trace(_Primal(parent, lambda *_: None, False)):
            return function(*arguments)

    return run


class _Rewriter(jax.core.Trace):
    """A JAX trace with no tracers of its own. It hands each operation, or its replacement, to the trace beneath it."""

    def __init__(self, parent: Any, rule: Rule, everywhere: bool) -> None:
        super().__init__()
        self.parent_trace, self.rule, self.everywhere = parent, rule, everywhere
        self.requires_low = parent.requires_low

    def process_primitive(self, primitive: core.Primitive, operands: Any, params: dict[str, Any]) -> Any:
        if replacement := self.rule(primitive, [jax.typeof(operand) for operand in operands], params):
            with core.set_current_trace(self.parent_trace):
                return replacement(*operands)
        if primitive is core.primitives.jit_p and self._changes(params["jaxpr"].jaxpr):
            with core.set_current_trace(self):
                return core.jaxpr_as_fun(params["jaxpr"])(*operands)
        if self.everywhere and primitive in _CONTROL_FLOW:
            params = {name: self._program(value) for name, value in params.items()}
        return self.parent_trace.process_primitive(primitive, operands, params)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, operands: Any, **params: Any) -> Any:
        functions = map(self._function, (fun, jvp))
        return self.parent_trace.process_custom_jvp_call(primitive, *functions, operands, **params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, operands: Any, **params: Any
    ) -> Any:
        functions = map(self._function, (fun, fwd, bwd))
        return self.parent_trace.process_custom_vjp_call(primitive, *functions, operands, **params)

    def process_call(self, primitive: Any, fun: Any, operands: Any, params: Any) -> Any:
        return self.parent_trace.process_call(primitive, self._function(fun), operands, params)

    def process_shard_map(self, *arguments: Any, **params: Any) -> Any:
        return self.parent_trace.process_shard_map(*arguments, **params)

    def stage_value(self, value: Any) -> Any:
        return self.parent_trace.stage_value(value)

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)

    def _changes(self, jaxpr: core.Jaxpr) -> bool:
        """Whether the rule may replace any operation of a program."""
        return any(
            self.rule(equation.primitive, [value.aval for value in equation.invars], equation.params)
            or any(map(self._changes, core.jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )

    def _function(self, function: linear_util.WrappedFun) -> linear_util.WrappedFun:
        return _rewritten_wrapped(function, self.rule) if self.everywhere else function

    def _program(self, parameter: Any) -> Any:
        """A parameter of a loop, a branch or remat, with the programs in it rewritten."""
        if type(parameter) is tuple:
            return tuple(map(self._program, parameter))
        if isinstance(parameter, core.ClosedJaxpr) and self._changes(parameter.jaxpr):
            function = rewritten(core.jaxpr_as_fun(parameter), self.rule, everywhere=True)
            return jax.make_jaxpr(function)(*parameter.in_avals)
        if isinstance(parameter, core.Jaxpr) and self._changes(parameter):
            return self._program(core.ClosedJaxpr(parameter, [])).jaxpr
        return parameter


class _Primal(_Rewriter):
    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, operands: Any, **params: Any
    ) -> Any:
        with core.set_current_trace(self):
            return fun.call_wrapped(*operands)


@linear_util.transformation2
def _rewritten_wrapped(function: Callable[..., Any], rule: Rule, *arguments: Any) -> Any:
    return rewritten(function, rule, everywhere=True)(*arguments)
