"""ExGrad (arXiv:2610.30018) as an optax transformation: g = beta_clean g_clean + beta_adv g_adv + beta_awp g_awp."""

import dataclasses
import difflib
import inspect
import math
import warnings
from collections.abc import Callable, Hashable
from typing import Any, get_args

import chex
import jax
import jax.numpy as jnp
import optax

from exgrad_jax.attacks.pgd import PGD, LossOfInputs, check_images
from exgrad_jax.backend import on_all_cores
from exgrad_jax.backend.programs import short_float
from exgrad_jax.method import responses, value_checks
from exgrad_jax.method.awp import awp_perturbation
from exgrad_jax.method.coefficients import Coefficients, first_order, make_domain, maximise
from exgrad_jax.method.no_grads import NoGrads
from exgrad_jax.method.objective import LossFn, Objective, Pass, class_numbers
from exgrad_jax.method.replicas import Replicas
from exgrad_jax.method.state import Diagnostics, ExGradState
from exgrad_jax.method.trees import Tree, combine, inner, is_float, norm

Attack = Callable[[LossOfInputs, jax.Array, jax.Array], jax.Array]


def exgrad_transform(
    learning_rate: optax.ScalarOrSchedule = 0.1,
    *,
    radius: float = 1.0,
    attack: Attack = PGD(),  # noqa: B008 (frozen)
    gamma: float = 0.01,
    kappa: float = 0.1,
    coefficients: Coefficients = (None, None, None),
    match_norm: bool = False,
    response: responses.Response = "auto",
    awp_mask: Any = None,
    model_state: Tree = None,
    axis_name: Hashable | None = None,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Turns an optax loop into adversarial training. It goes first in the chain, and its output is a gradient.

        tx = optax.chain(exgrad_transform(0.1, radius=1.0), optax.sgd(0.1, momentum=0.9))
        updates, state = tx.update(NO_GRADS, state, params, loss_fn=loss_fn, inputs=images, labels=labels)

    `loss_fn(params, inputs, labels)` returns `(loss, logits)` or `(loss, (logits, anything))`, and gives all three
    candidates. The first argument of `update` is `NO_GRADS`, or `loss_fn`'s own clean gradient, which is only checked.
    `update` also takes `attack_loss_fn`, of the same form as `loss_fn`, for the attack to maximise instead. Given
    `adversarial`, images that the caller has already attacked, it runs no attack.

    A step costs 33 forward passes with PGD-10 and probes, 31 with the adjoint, 26 as AWP and 23 as PGD-AT.

    Args:
        learning_rate: The optimizer's rate or schedule. It only sets the probes' step.
        radius: R, the bound on the norm of the coefficients. Ignored when all three are fixed.
        attack: A `PGD`, or any function `(loss_of_inputs, inputs, key) -> adversarial inputs`.
        gamma: AWP's step, as a share of each tensor's norm.
        kappa: The probes step by max(kappa * learning_rate, 1e-4).
        coefficients: (clean, adv, awp), with `None` for those to solve for. (0, 0, 1) is AWP, (0, 1, 0) PGD-AT.
        match_norm: Whether to rescale the output to the norm of g_awp.
        response: How each candidate's effect on the margins is measured. "probe" takes virtual steps, and "adjoint"
            uses derivatives. "auto" is "probe" if `loss_fn` computes in full float32, and "adjoint" otherwise.
        awp_mask: Which tensors AWP moves; see `awp_perturbation`.
        model_state: Initial running statistics. With them, the loss functions are
            `(params, model_state, inputs, labels) -> (loss, (logits, new_model_state))`.
        axis_name: The batch's axis under `pmap` or `shard_map`.
        seed: Seeds the attack's random starts.
    """
    domain = make_domain(radius, coefficients)
    _check_settings(response, attack, learning_rate=learning_rate, gamma=gamma, kappa=kappa)
    replicas = Replicas(axis_name)
    uses_clean, uses_adv, uses_awp = domain.used
    needs_awp = uses_awp or match_norm
    needs_attack = uses_adv or needs_awp

    def init(params: Tree) -> ExGradState:
        del params
        # Every leaf is a buffer of its own, so the state can be donated.
        metrics = (jnp.full(shape, jnp.nan, jnp.float32) for shape in [3, (), (), (), ()])
        return ExGradState(
            steps_taken=jnp.zeros((), jnp.int32),
            attack_key=jax.random.key_data(jax.random.key(seed)),
            last_step=Diagnostics._make([*metrics, value_checks.no_error()]),
            statistics=jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), model_state),
        )

    def update(
        grads: Tree,
        state: ExGradState,
        params: Tree = None,
        *,
        loss_fn: LossFn | None = None,
        inputs: Any = None,
        labels: Any = None,
        attack_loss_fn: LossFn | None = None,
        adversarial: Any = None,
        **for_other_links: Any,
    ) -> tuple[Tree, ExGradState]:
        if params is None or loss_fn is None or inputs is None or labels is None:
            given = {"params": params, "loss_fn": loss_fn, "inputs": inputs, "labels": labels}
            raise TypeError(
                f"exgrad_transform's update is missing {', '.join(k for k, v in given.items() if v is None)}. Call "
                "tx.update(grads, state, params, loss_fn=..., inputs=..., labels=...) yourself: "
                "TrainState.apply_gradients does not pass those on."
            )
        inputs, labels = jnp.asarray(inputs), jnp.asarray(labels)
        has_grads = not isinstance(grads, NoGrads)
        _check_arrays(params, inputs, labels, adversarial)
        _check_grads(grads, params)
        _warn_of_misplaced(for_other_links)
        errors = [value_checks.check_radius(radius, domain.reach, domain.centre)]
        if adversarial is None:
            errors.append(value_checks.check_scale(inputs, getattr(attack, "bounds", None), replicas))
        objective = Objective(loss_fn, state.statistics, labels, replicas)

        g_clean = g_awp = None
        if uses_clean or has_grads:
            g_clean = objective.gradient(params, inputs, as_written=has_grads)

        if not needs_attack:
            adversarial = inputs
        elif adversarial is not None:
            adversarial = _after(g_clean, jax.lax.stop_gradient(jnp.asarray(adversarial)))
        else:
            attacked = objective
            if attack_loss_fn:
                attacked = dataclasses.replace(objective, loss_fn=attack_loss_fn, name="attack_loss_fn")
            key = jax.random.fold_in(jax.random.wrap_key_data(state.attack_key), state.steps_taken)
            adversarial = attack(lambda x: attacked(params, x).loss, _after(g_clean, inputs), replicas.own_key(key))
            adversarial = jax.lax.stop_gradient(adversarial)
            chex.assert_equal_shape([inputs, adversarial], custom_message="the attack must keep the inputs' shape")

        forward, g_adv, backward = objective.linearize(params, adversarial)
        errors.append(value_checks.check_labels(labels, forward.logits.shape[1], replicas))
        program = responses.probe_program(objective, params, adversarial, response) if domain.free else None
        h = responses.adjoint(forward.logits, backward, objective) if domain.free and not program else None
        if has_grads:
            coarse = short_float(jax.make_jaxpr(objective)(params, inputs).jaxpr) is not None
            errors.append(value_checks.check_grads(grads, g_clean, params, coarse=coarse, replicas=replicas))
        if needs_awp:
            moved = optax.apply_updates(params, awp_perturbation(params, g_adv, gamma, awp_mask))
            g_awp = objective.gradient(moved, _after((g_adv, h), adversarial))
        candidates = [g if used else None for g, used in zip((g_clean, g_adv, g_awp), domain.used, strict=True)]

        if not domain.free:
            beta = jnp.asarray(domain.centre)
        elif program:
            rate = learning_rate(state.steps_taken) if callable(learning_rate) else learning_rate
            step = jnp.maximum(kappa * rate, responses.SMALLEST_PROBE_STEP)
            # Every replica solves the same problem; the mean tells shard_map so.
            beta = replicas.mean(maximise(domain, *responses.probe(program, objective, params, candidates, step)))
        else:
            beta = first_order(domain, jnp.stack([0.0 if g is None else -inner(h, g) for g in candidates]))

        error = value_checks.first(errors)
        value_checks.raise_if_known(error)
        valid = error[0] == 0
        beta = jnp.where(valid, beta, jnp.nan)
        updates = combine(beta, candidates)
        if match_norm:
            size = norm(updates)
            updates = combine([norm(g_awp) / jnp.where(size > 0, size, 1)], [updates])

        metrics = _metrics(beta, updates, candidates[0], g_awp, forward if needs_attack else None, objective)
        metrics = [jnp.where(valid, metric, jnp.nan).astype(jnp.float32) for metric in metrics]
        return updates, state._replace(
            steps_taken=optax.safe_increment(state.steps_taken),
            last_step=Diagnostics._make([*metrics, value_checks.first([state.last_step.error, error])]),
            statistics=_advance(state.statistics, replicas.mean(forward.statistics), valid),
        )

    return optax.GradientTransformationExtraArgs(init, on_all_cores(update))  # type: ignore[arg-type]


def _after(results: Tree, images: jax.Array) -> jax.Array:
    """`images`, once `results` are computed. Otherwise XLA interleaves two passes and keeps the activations of both."""
    return jax.lax.optimization_barrier((images, results))[0]


def _metrics(
    beta: jax.Array, updates: Tree, g_clean: Tree, g_awp: Tree, forward: Pass | None, objective: Objective
) -> list[jax.Array]:
    """The fields of `Diagnostics`, in their order."""
    p_clean = norm_ratio = loss = accuracy = jnp.asarray(jnp.nan)
    if g_clean is not None:
        p_clean = inner(updates, g_clean) / inner(g_clean, g_clean)
    if g_awp is not None:
        norm_ratio = norm(updates) / norm(g_awp)
    if forward is not None:
        correct = jnp.argmax(forward.logits, -1) == class_numbers(objective.labels)
        loss, accuracy = forward.loss, objective.replicas.mean(jnp.mean(correct))
    return [beta, p_clean, norm_ratio, loss, accuracy]


def _advance(old: Tree, new: Tree, valid: jax.Array) -> Tree:
    """The new statistics, unless a bad batch would spoil them for good. Counters and keys always advance."""
    finite = [jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(new) if is_float(leaf)]
    keep = jnp.all(jnp.stack([valid, *finite]))
    return jax.tree.map(lambda before, after: jnp.where(keep, after, before) if is_float(after) else after, old, new)


def _check_settings(response: str, attack: Attack, **rates: Any) -> None:
    if response not in get_args(responses.Response):
        raise ValueError(f"response={response!r} must be one of {get_args(responses.Response)}.")
    if not callable(attack) or isinstance(attack, type):
        raise TypeError(f"attack={attack!r} must be an attack, such as PGD(epsilon=8 / 255).")
    for name, value in rates.items():
        if not (callable(value) or isinstance(value, jax.core.Tracer) or 0 <= value < math.inf):
            raise ValueError(f"{name}={value} must be a finite number, zero or more.")


def _check_arrays(params: Tree, inputs: jax.Array, labels: jax.Array, adversarial: Any) -> None:
    check_images(inputs)
    if adversarial is not None:
        if jnp.shape(adversarial) != inputs.shape:
            raise ValueError(f"adversarial has shape {jnp.shape(adversarial)}, but inputs have {inputs.shape}.")
        check_images(adversarial)
    weights = jax.tree.leaves(params)
    holes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    if len(holes) != len(weights):
        raise ValueError("exgrad_transform needs all of params: put optax.masked and optax.partition after it.")
    if not weights or not all(jnp.issubdtype(jnp.result_type(weight), jnp.floating) for weight in weights):
        raise TypeError("params must hold float arrays and nothing else. Keep counters and keys in model_state.")
    if any(jnp.finfo(jnp.result_type(weight)).bits < 32 for weight in weights):
        warnings.warn(
            "params has 16-bit weights, whose rounding distorts AWP's step and loses small updates. Keep the weights "
            "in float32, and cast them inside loss_fn.",
            stacklevel=3,
        )
    if labels.ndim not in (1, 2) or len(labels) != len(inputs) or labels.shape[1:] == (1,):
        raise ValueError(f"labels have shape {labels.shape}, but must be [{len(inputs)}] or [{len(inputs)}, classes].")
    if labels.ndim == 1 and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels have dtype {labels.dtype}, but class numbers must be integers.")


def _check_grads(grads: Tree, params: Tree) -> None:
    if isinstance(grads, NoGrads):
        return
    if not jax.tree.leaves(grads):
        raise TypeError(
            f"grads={grads!r} is refused, since it would hide a wrong order of the chain. Write "
            "tx.update(exgrad_jax.NO_GRADS, ...). nnx.Optimizer.update cannot pass that on, so use nnx_step for it."
        )
    if [jnp.shape(leaf) for leaf in jax.tree.leaves(grads)] != [jnp.shape(leaf) for leaf in jax.tree.leaves(params)]:
        raise ValueError("grads must be NO_GRADS or be shaped like params. With has_aux, jax.grad gives (grads, aux).")


def _warn_of_misplaced(keywords: dict[str, Any]) -> None:
    """Unknown keywords may be for other links of the chain. One that resembles ours is more likely a mistake."""
    ours = ["attack_loss_fn", "adversarial", *inspect.signature(exgrad_transform).parameters]
    for name in keywords:
        for meant in difflib.get_close_matches(name, ours, n=1, cutoff=0.7):
            owner = "update" if meant in ours[:2] else "exgrad_transform"
            warnings.warn(f"exgrad_transform's update ignores {name}=. Did you mean {owner}({meant}=)?", stacklevel=3)
