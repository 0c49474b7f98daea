"""One whole ExGrad step on a Flax NNX model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from exgrad_jax.method.losses import cross_entropy
from exgrad_jax.method.modes import mode_arguments, mode_flags
from exgrad_jax.method.no_grads import NO_GRADS
from exgrad_jax.method.state import Diagnostics, diagnostics, find_state, is_state
from exgrad_jax.method.trees import Tree

_STATIC_ADVICE = (
    "loss= and attack_in_eval_mode= are not arrays, so write "
    "nnx.jit(nnx_step, static_argnames=('loss', 'attack_in_eval_mode'))"
)


class _WithStaticAdvice:
    """`jit` refuses a function as an argument before our code runs. Its error quotes this object's repr."""

    def __init__(self, function: Callable[..., Diagnostics]) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Diagnostics:
        return self._function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<nnx_step: {_STATIC_ADVICE}>"


@_WithStaticAdvice
def nnx_step(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    inputs: jax.Array,
    labels: jax.Array,
    *,
    loss: Callable[[jax.Array, jax.Array], jax.Array] = cross_entropy,
    attack_in_eval_mode: bool = True,
    **extra_args: Any,
) -> Diagnostics:
    """Updates `model` and `optimizer`, whose chain starts with `exgrad_transform`, in place. Call it under `nnx.jit`.

    The candidates and probes run `model(inputs)` in the mode that the model is in, all with the same dropout masks. If
    its `__call__` takes an argument such as `train`, that is set for training. BatchNorm statistics and random streams
    advance once, and stay in the model. If the model overwrites its own parameters, that is kept too.

    Args:
        loss: From `(logits, labels)` to the batch's mean loss. It must be static under `nnx.jit`.
        attack_in_eval_mode: Whether the attack uses running statistics and no dropout. It must be static too.
        **extra_args: Passed to the chain's `update`.
    """
    if isinstance(attack_in_eval_mode, jax.core.Tracer):
        raise TypeError(f"nnx_step got attack_in_eval_mode as a traced value. {_STATIC_ADVICE}.")
    graph, *parts = nnx.split(model, optimizer.wrt, nnx.Any(nnx.Param, is_transient), ...)
    params, constants, statistics = nnx.as_pure(parts)

    def make_loss_fn(training: bool) -> Callable[..., Any]:
        def loss_fn(params: Tree, statistics: Tree, inputs: jax.Array, labels: jax.Array) -> Any:
            network = nnx.merge(graph, params, constants, statistics, copy=True)
            if not training:
                set_mode(network, training=False)
            logits, statistics = run_model(network, inputs, parts[-1], training)
            return loss(logits, labels), (logits, statistics)

        return loss_fn

    # The model owns the statistics. They are in the transformation's state only during this update.
    opt_state = nnx.as_pure(optimizer.opt_state)
    if find_state(opt_state).statistics is not None:
        raise ValueError("nnx_step keeps the statistics in the model. Make exgrad_transform without model_state.")
    updates, opt_state = optax.with_extra_args_support(optimizer.tx).update(
        NO_GRADS,  # type: ignore[arg-type]
        _with_statistics(opt_state, statistics),
        params,
        loss_fn=make_loss_fn(training=True),
        attack_loss_fn=make_loss_fn(training=not attack_in_eval_mode),
        inputs=inputs,
        labels=labels,
        **extra_args,
    )
    # A layer such as nnx.SpectralNorm overwrites its parameters, and a plain loop adds the update to what it wrote.
    # For any other model the compiler drops this pass.
    network = nnx.merge(graph, params, constants, statistics, copy=True)
    nnx.update(model, run_model(network, inputs, nnx.state(model, nnx.Param), training=True)[1])
    params = nnx.as_pure(nnx.state(model, optimizer.wrt))
    nnx.update(model, optax.apply_updates(params, updates), find_state(opt_state).statistics)
    nnx.update(optimizer.opt_state, nnx.state(_with_statistics(opt_state, None)))
    optimizer.step[...] += 1
    return diagnostics(opt_state)


def is_transient(_: Any, variable: Any) -> bool:
    """An NNX filter for caches and sown values, which do not go from one step to the next."""
    holds_sown_values = isinstance(variable, nnx.Variable) and type(variable.get_raw_value()) is tuple
    return holds_sown_values or isinstance(variable, nnx.Intermediate | nnx.Cache)


def set_mode(model: nnx.Module, training: bool) -> None:
    """Calls `model.train()` or `model.eval()`, and also sets attributes such as `self.training`, which those skip."""
    for _, module in nnx.iter_modules(model):
        for name, value in mode_flags(training).items():
            if isinstance(vars(module).get(name), bool):
                setattr(module, name, value)
    model.train() if training else model.eval()


def run_model(model: Any, inputs: jax.Array, variables: nnx.State, training: bool) -> tuple[jax.Array, Tree]:
    """The logits, and the new values of `variables`. Any that the call adds, as `sow` does, are left out."""
    paths = set(nnx.to_flat_state(variables).paths)
    logits = model(inputs, **mode_arguments(model, training))
    return logits, nnx.as_pure(nnx.state(model, lambda path, _: path in paths))


def _with_statistics(opt_state: Tree, statistics: Tree) -> Tree:
    return jax.tree.map(
        lambda node: node._replace(statistics=statistics) if is_state(node) else node, opt_state, is_leaf=is_state
    )
