"""One whole ExGrad step on a Flax NNX model."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from exgrad_jax.method.losses import cross_entropy
from exgrad_jax.method.state import Diagnostics, diagnostics, find_state, is_state
from exgrad_jax.method.trees import Tree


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

    The candidates and probes run `model(inputs)` in the mode that the model is in, all with the same dropout masks.
    BatchNorm statistics and random streams advance once, and stay in the model.

    Args:
        loss: From `(logits, labels)` to the batch's mean loss.
        attack_in_eval_mode: Whether the attack sees running statistics and no dropout.
        **extra_args: Passed to the chain's `update`.
    """
    graph, *parts = nnx.split(model, optimizer.wrt, nnx.Param, ...)
    params, frozen, statistics = nnx.as_pure(parts)

    def make_loss_fn(evaluating: bool) -> Callable[..., Any]:
        def loss_fn(params: Tree, statistics: Tree, inputs: jax.Array, labels: jax.Array) -> Any:
            network = nnx.merge(graph, params, frozen, statistics, copy=True)
            if evaluating:
                network.eval()
            logits = network(inputs)  # type: ignore[operator]
            return loss(logits, labels), (logits, nnx.as_pure(nnx.split(network, optimizer.wrt, nnx.Param, ...)[-1]))

        return loss_fn

    # The model owns the statistics. They visit the transformation's state only for the length of this update.
    opt_state = nnx.as_pure(optimizer.opt_state)
    if find_state(opt_state).statistics is not None:
        raise ValueError("nnx_step keeps the statistics in the model. Make exgrad_transform without model_state.")
    updates, opt_state = optax.with_extra_args_support(optimizer.tx).update(
        None,  # type: ignore[arg-type]
        _with_statistics(opt_state, statistics),
        params,
        loss_fn=make_loss_fn(evaluating=False),
        attack_loss_fn=make_loss_fn(evaluating=attack_in_eval_mode),
        inputs=inputs,
        labels=labels,
        **extra_args,
    )
    nnx.update(model, optax.apply_updates(params, updates), find_state(opt_state).statistics)
    nnx.update(optimizer.opt_state, nnx.state(_with_statistics(opt_state, None)))
    optimizer.step[...] += 1
    return diagnostics(opt_state)


def _with_statistics(opt_state: Tree, statistics: Tree) -> Tree:
    return jax.tree.map(
        lambda node: node._replace(statistics=statistics) if is_state(node) else node, opt_state, is_leaf=is_state
    )
