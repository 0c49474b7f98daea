import jax
import numpy as np
import optax
import pytest

from exgrad_jax import NO_GRADS, PGD, diagnostics, exgrad_transform
from tests.toys import batch, mlp, mlp_loss

X, Y = batch()
PARAMS = mlp()
QUICK = {"attack": PGD(steps=1), "coefficients": (-0.3, 0.6, 0.7)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"radius": 0.5}, r"at least 1/sqrt\(3\)"),
        ({"radius": float("nan")}, "must be finite"),
        ({"coefficients": (-0.5, None, None)}, "outside the domain.*at least 1.1726"),
        ({"coefficients": (0.5, 0.5, 0.5)}, "sum to 1.5"),
        ({"coefficients": (0, 1)}, "three finite numbers"),
        ({"response": "probes"}, "must be one of"),
        ({"gamma": -0.01}, "gamma=-0.01"),
        ({"attack": PGD}, "must be an attack"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        exgrad_transform(**settings)


def test_the_radius_is_ignored_with_a_fixed_triplet():
    tx = exgrad_transform(radius=0.1, coefficients=(-1, 1, 1))
    _, state = jax.jit(lambda: tx.update(NO_GRADS, tx.init(PARAMS), PARAMS, loss_fn=mlp_loss, inputs=X, labels=Y))()
    assert diagnostics(state).beta.tolist() == [-1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_fn": None}, "missing loss_fn"),
        ({"params": None}, "missing params"),
        ({"loss_fn": lambda *a: mlp_loss(*a)[0]}, r"loss_fn must return \(loss, logits\)"),
        ({"loss_fn": lambda *a: (mlp_loss(*a)[0], {"accuracy": 1.0})}, r"loss_fn must return \(loss, logits\)"),
        ({"attack_loss_fn": lambda *a: mlp_loss(*a)[0]}, "attack_loss_fn must return"),
        ({"loss_fn": lambda *a: (mlp_loss(*a)[1][:, 0], mlp_loss(*a)[1])}, "Return the batch's mean"),
        ({"loss_fn": lambda *a: (mlp_loss(*a)[0], mlp_loss(*a)[1][:, :1])}, "at least two classes"),
        ({"labels": Y[:, None]}, r"labels have shape \(16, 1\)"),
        ({"labels": Y * 1.0}, "must be integers"),
        ({"inputs": (X * 255).astype(np.uint8)}, "inputs / 255"),
        ({"grads": None}, r"tx.update\(exgrad_jax.NO_GRADS"),
        ({"adversarial": X[:3]}, r"adversarial has shape \(3, 4, 4, 1\)"),
        ({"grads": (PARAMS, X)}, "has_aux"),
        ({"params": PARAMS | {"bias": optax.MaskedNode()}}, "optax.masked"),
    ],
)
def test_bad_calls_are_refused_while_tracing(changes, message):
    tx = exgrad_transform()
    call = {"grads": NO_GRADS, "params": PARAMS, "loss_fn": mlp_loss, "inputs": X, "labels": Y} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: tx.update(state=tx.init(PARAMS), **call))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack_loss": mlp_loss}, r"ignores attack_loss=. Did you mean update\(attack_loss_fn=\)"),
        ({"radius": 1.2}, r"Did you mean exgrad_transform\(radius=\)"),
        ({"params": jax.tree.map(jax.numpy.bfloat16, PARAMS)}, "16-bit weights"),
    ],
)
def test_doubtful_calls_get_a_warning(changes, message):
    tx = exgrad_transform(**QUICK)
    call = {"params": PARAMS, "loss_fn": mlp_loss, "inputs": X, "labels": Y} | changes
    with pytest.warns(UserWarning, match=message):
        jax.eval_shape(lambda: tx.update(NO_GRADS, tx.init(PARAMS), **call))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_keywords_of_other_links_get_no_warning():
    tx, others = exgrad_transform(**QUICK), dict.fromkeys(["value", "grad", "value_fn", "grad_fn", "loss", "obj_fn"])
    call = {"loss_fn": mlp_loss, "inputs": X, "labels": Y} | others
    jax.eval_shape(lambda: tx.update(NO_GRADS, tx.init(PARAMS), PARAMS, **call))


def test_no_grads_has_no_leaves_and_cannot_be_mapped():
    assert jax.tree.leaves(NO_GRADS) == []
    with pytest.raises(ValueError, match="first in the chain"):
        jax.tree.map(lambda leaf: leaf, NO_GRADS)


def stepper(tx, scale=1.0):
    def step(state, inputs, labels):
        grads = jax.grad(lambda p: scale * mlp_loss(p, inputs, labels)[0])(PARAMS)
        return tx.update(grads, state, PARAMS, loss_fn=mlp_loss, inputs=inputs, labels=labels)

    return step


def is_nan(tree):
    return all(np.isnan(leaf).all() for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (X * 255, Y, r"inputs range from 26.* to 229.*bounds \[0, 1\]"),
        ((X - 0.5) / 0.25, Y, "inputs range from -1.58"),
        (X * np.nan, Y, "inputs range from nan"),
        (X, Y + 1, "labels range from 1 to 5, but the logits have 5 classes"),
        (X, Y - 1, "labels range from -1"),
        (X, np.ones((16, 5), np.float32), "must be probabilities"),
    ],
)
def test_bad_values_raise_or_make_the_update_nan_and_are_remembered(inputs, labels, message):
    tx = exgrad_transform(**QUICK)
    with pytest.raises(ValueError, match=message):
        stepper(tx)(tx.init(PARAMS), inputs, labels)
    step = jax.jit(stepper(tx))
    updates, state = step(tx.init(PARAMS), inputs, labels)
    assert is_nan(updates)
    with pytest.raises(ValueError, match=message):
        diagnostics(step(state, X, Y)[1])


def test_a_slight_overshoot_is_allowed():
    tx = exgrad_transform(**QUICK)
    assert np.isfinite(diagnostics(jax.jit(stepper(tx))(tx.init(PARAMS), X * 1.5 - 0.25, Y)[1]).adversarial_loss)


@pytest.mark.parametrize(
    ("wrap", "scale"),
    [
        (lambda tx: optax.chain(optax.clip_by_global_norm(0.1), tx), 1),
        (lambda tx: optax.chain(optax.add_decayed_weights(1e-4), tx), 1),
        (lambda tx: optax.chain(optax.sgd(0.01), tx), 1),
        (lambda tx: optax.chain(optax.adam(0.01), tx), 1),
        (lambda tx: optax.MultiSteps(tx, 2), 1),
        (lambda tx: tx, 1024),
    ],
    ids=["clipping first", "weight decay first", "sgd first", "adam first", "multisteps around", "loss scaling"],
)
def test_a_foreign_gradient_fails_loudly(wrap, scale):
    tx = wrap(exgrad_transform(**QUICK))
    step = jax.jit(stepper(tx, scale))
    updates, state = step(step(tx.init(PARAMS), X, Y)[1], *batch(seed=1))
    assert is_nan(updates)
    with pytest.raises(ValueError, match="not loss_fn's own gradient.*first in the chain"):
        diagnostics(state)


def test_reading_a_state_without_the_transformation_is_named():
    with pytest.raises(ValueError, match="0 exgrad_transforms"):
        diagnostics(optax.adam(0.1).init(PARAMS))
