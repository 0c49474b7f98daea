"""ExGrad (arXiv:2610.30018) as an optax transformation: g = beta_clean g_clean + beta_adv g_adv + beta_awp g_awp."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, get_args

import chex
import jax
import jax.numpy as jnp
import optax

from exgrad_jax.attacks.pgd import PGD, LossOfInputs, check_images
from exgrad_jax.backend.programs import short_float
from exgrad_jax.method import faults, responses
from exgrad_jax.method.awp import awp_perturbation
from exgrad_jax.method.coefficients import Coefficients, first_order, make_domain, maximise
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
        updates, state = tx.update(None, state, params, loss_fn=loss_fn, inputs=images, labels=labels)

    `loss_fn(params, inputs, labels)` returns `(loss, logits)` or `(loss, (logits, anything))`, and gives all three
    candidates. `update` also takes `attack_loss_fn`, of the same form, for the attack to raise instead. Its first
    argument is `None`, or `loss_fn`'s own clean gradient, which is only checked.

    A step costs 33 forward passes with PGD-10 and probes, 31 with the adjoint, 26 as AWP and 23 as PGD-AT.

    Args:
        learning_rate: The optimizer's rate or schedule. It only sets the probes' step.
        radius: R, the bound on the norm of the coefficients. It binds unless all three are fixed.
        attack: A `PGD`, or any function `(loss_of_inputs, inputs, key) -> adversarial inputs`.
        gamma: AWP's step, as a share of each tensor's norm.
        kappa: The probes step by max(kappa * learning_rate, 1e-4).
        coefficients: (clean, adv, awp), with `None` for those to solve for. (0, 0, 1) is AWP, (0, 1, 0) PGD-AT.
        match_norm: Whether to rescale the output to the norm of g_awp.
        response: "probe" takes virtual steps, "adjoint" differentiates instead, and "auto" probes unless `loss_fn`
            is coarser than float32.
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
        return ExGradState(
            steps_taken=jnp.zeros((), jnp.int32),
            attack_key=jax.random.key_data(jax.random.key(seed)),
            last_step=Diagnostics(*(jnp.full(shape, jnp.nan, jnp.float32) for shape in [3, (), (), (), ()])),
            first_fault=faults.no_fault(),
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
        **ignored: Any,
    ) -> tuple[Tree, ExGradState]:
        if params is None or loss_fn is None or inputs is None or labels is None:
            given = {"params": params, "loss_fn": loss_fn, "inputs": inputs, "labels": labels}
            raise TypeError(
                f"exgrad_transform's update is missing {', '.join(k for k, v in given.items() if v is None)}. Call "
                "tx.update(grads, state, params, loss_fn=..., inputs=..., labels=...) yourself: "
                "TrainState.apply_gradients does not pass those on."
            )
        inputs, labels = jnp.asarray(inputs), jnp.asarray(labels)
        _check_arrays(grads, params, inputs, labels)
        found = [
            faults.check_scale(inputs, getattr(attack, "bounds", None), replicas),
            faults.check_radius(radius, domain.reach, domain.centre),
        ]
        objective = Objective(loss_fn, state.statistics, labels, replicas)

        g_clean = g_awp = None
        if uses_clean or grads is not None:
            g_clean = objective.gradient(params, inputs, as_written=grads is not None)

        adversarial = inputs
        if needs_attack:
            aim = (
                dataclasses.replace(objective, loss_fn=attack_loss_fn, name="attack_loss_fn")
                if attack_loss_fn
                else objective
            )
            key = jax.random.fold_in(jax.random.wrap_key_data(state.attack_key), state.steps_taken)
            adversarial = attack(lambda x: aim(params, x).loss, _after(g_clean, inputs), replicas.own_key(key))
            adversarial = jax.lax.stop_gradient(adversarial)
            chex.assert_equal_shape([inputs, adversarial], custom_message="the attack must keep the inputs' shape")

        seen, g_adv, backward = objective.linearize(params, adversarial)
        found.append(faults.check_labels(labels, seen.logits.shape[1], replicas))
        program = responses.probe_program(objective, params, adversarial, response) if domain.free else None
        h = responses.adjoint(seen.logits, backward, objective) if domain.free and not program else None
        if grads is not None:
            coarse = short_float(jax.make_jaxpr(objective)(params, inputs).jaxpr) is not None
            found.append(faults.check_grads(grads, g_clean, params, coarse=coarse, replicas=replicas))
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

        fault = faults.first(found)
        faults.raise_if_known(fault)
        sound = fault[0] == 0
        beta = jnp.where(sound, beta, jnp.nan)
        updates = combine(beta, candidates)
        if match_norm:
            size = norm(updates)
            updates = combine([norm(g_awp) / jnp.where(size > 0, size, 1)], [updates])

        report = _report(beta, updates, candidates[0], g_awp, seen if needs_attack else None, objective)
        return updates, state._replace(
            steps_taken=optax.safe_increment(state.steps_taken),
            last_step=jax.tree.map(lambda figure: jnp.where(sound, figure, jnp.nan).astype(jnp.float32), report),
            first_fault=faults.first([state.first_fault, fault]),
            statistics=_advance(state.statistics, replicas.mean(seen.statistics), sound),
        )

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _after(results: Tree, images: jax.Array) -> jax.Array:
    """Holds the next pass back, or XLA would interleave two and keep the activations of both."""
    return jax.lax.optimization_barrier((images, results))[0]


def _report(
    beta: jax.Array, updates: Tree, g_clean: Tree, g_awp: Tree, seen: Pass | None, objective: Objective
) -> Diagnostics:
    p_clean = norm_ratio = loss = accuracy = jnp.asarray(jnp.nan)
    if g_clean is not None:
        p_clean = inner(updates, g_clean) / inner(g_clean, g_clean)
    if g_awp is not None:
        norm_ratio = norm(updates) / norm(g_awp)
    if seen is not None:
        right = jnp.argmax(seen.logits, -1) == class_numbers(objective.labels)
        loss, accuracy = seen.loss, objective.replicas.mean(jnp.mean(right))
    return Diagnostics(beta, p_clean, norm_ratio, loss, accuracy)


def _advance(old: Tree, new: Tree, sound: jax.Array) -> Tree:
    """The new statistics, unless a bad batch would spoil them for good. Counters and keys always go on."""
    finite = [jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(new) if is_float(leaf)]
    keep = jnp.all(jnp.stack([sound, *finite]))
    return jax.tree.map(lambda before, after: jnp.where(keep, after, before) if is_float(after) else after, old, new)


def _check_settings(response: str, attack: Attack, **rates: Any) -> None:
    if response not in get_args(responses.Response):
        raise ValueError(f"response={response!r} must be one of {get_args(responses.Response)}.")
    if not callable(attack) or isinstance(attack, type):
        raise TypeError(f"attack={attack!r} must be an attack, such as PGD(epsilon=8 / 255).")
    for name, value in rates.items():
        if not (callable(value) or isinstance(value, jax.core.Tracer) or 0 <= value < math.inf):
            raise ValueError(f"{name}={value} must be a finite number, zero or more.")


def _check_arrays(grads: Tree, params: Tree, inputs: jax.Array, labels: jax.Array) -> None:
    check_images(inputs)
    weights = jax.tree.leaves(params)
    holes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    if len(holes) != len(weights):
        raise ValueError("exgrad_transform needs all of params: put optax.masked and optax.partition after it.")
    if not weights or not all(jnp.issubdtype(jnp.result_type(weight), jnp.floating) for weight in weights):
        raise TypeError("params must hold float arrays and nothing else. Keep counters and keys in model_state.")
    if grads is not None and [jnp.shape(g) for g in jax.tree.leaves(grads)] != [jnp.shape(w) for w in weights]:
        raise ValueError("grads must be None or be shaped like params. With has_aux, jax.grad returns (grads, aux).")
    if labels.ndim not in (1, 2) or len(labels) != len(inputs) or labels.shape[1:] == (1,):
        raise ValueError(f"labels have shape {labels.shape}, but must be [{len(inputs)}] or [{len(inputs)}, classes].")
    if labels.ndim == 1 and not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels have dtype {labels.dtype}, but class numbers must be integers.")
