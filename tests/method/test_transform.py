import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from exgrad_jax import NO_GRADS, PGD, diagnostics, exgrad_transform, model_state
from tests.toys import assert_close, batch, mlp, mlp_loss

X, Y = batch()
PARAMS = mlp()
STEADY = PGD(steps=3, start="none")


def update(tx, params=PARAMS, inputs=X, labels=Y, loss_fn=mlp_loss, **more):
    step = jax.jit(functools.partial(tx.update, loss_fn=loss_fn, **more))
    return step(NO_GRADS, tx.init(params), params, inputs=inputs, labels=labels)


def beta(tx, **changes):
    return np.asarray(diagnostics(update(tx, **changes)[1]).beta)


@pytest.fixture(scope="module")
def plain():
    return update(exgrad_transform(attack=STEADY))


def test_pgd_at_is_the_gradient_on_the_attacked_images():
    adversarial = STEADY(lambda x: mlp_loss(PARAMS, x, Y)[0], X, jax.random.key(0))
    (loss, logits), expected = jax.value_and_grad(mlp_loss, has_aux=True)(PARAMS, adversarial, Y)
    updates, state = update(exgrad_transform(attack=STEADY, coefficients=(0, 1, 0)))
    assert_close(updates, expected, 1e-5)
    last = diagnostics(state)
    assert (last.adversarial_loss, last.adversarial_accuracy) == pytest.approx(
        (loss.item(), (logits.argmax(1) == Y).mean().item())
    )
    assert np.isnan([last.p_clean, last.norm_ratio]).all()


@pytest.mark.parametrize("nothing", [{"gamma": 0.0}, {"awp_mask": False}])
def test_awp_that_moves_nothing_is_pgd_at(nothing):
    awp = update(exgrad_transform(coefficients=(0, 0, 1), **nothing))[0]
    assert_close(awp, update(exgrad_transform(coefficients=(0, 1, 0)))[0], 1e-6)


def test_the_clean_gradient_alone_needs_no_attack():
    updates, state = update(exgrad_transform(coefficients=(1, 0, 0), attack=lambda *_: 1 / 0))
    assert_close(updates, jax.grad(mlp_loss, has_aux=True)(PARAMS, X, Y)[0], 1e-6)
    assert np.isnan(diagnostics(state).adversarial_loss)


def test_the_attack_maximises_attack_loss_fn():
    def brightness(params, inputs, labels):
        return inputs.mean(), mlp_loss(params, inputs, labels)[1]

    updates, _ = update(exgrad_transform(coefficients=(0, 1, 0)), attack_loss_fn=brightness)
    assert_close(updates, jax.grad(mlp_loss, has_aux=True)(PARAMS, X + 8 / 255, Y)[0], 1e-5)


def test_images_that_are_already_attacked_give_the_same_step_with_no_attack(plain):
    adversarial = STEADY(lambda x: mlp_loss(PARAMS, x, Y)[0], X, jax.random.key(0))
    updates, state = update(exgrad_transform(attack=lambda *_: 1 / 0), adversarial=adversarial)
    assert_close(updates, plain[0], 1e-3)
    assert_close(diagnostics(state), diagnostics(plain[1]), 1e-3)


def test_only_the_clean_candidate_gets_the_very_inputs():
    tx, clean, calls = exgrad_transform(coefficients=(-0.3, 0.6, 0.7)), jnp.asarray(X), []

    def loss_fn(params, inputs, labels):
        calls.append(inputs is clean)
        return mlp_loss(params, inputs, labels)

    batch = {"inputs": clean, "labels": Y, "adversarial": clean}
    jax.eval_shape(lambda: tx.update(NO_GRADS, tx.init(PARAMS), PARAMS, loss_fn=loss_fn, **batch))
    assert calls == [True, False, False]


def test_none_may_stand_for_a_frozen_weight():
    def loss_fn(params, inputs, labels):
        return mlp_loss(params | {"hidden": PARAMS["hidden"]}, inputs, labels)

    rest = {name: PARAMS[name] for name in ("bias", "head")}
    updates, _ = update(exgrad_transform(), rest | {"hidden": None}, loss_fn=loss_fn)
    assert updates["hidden"] is None
    assert_close(updates, update(exgrad_transform(), rest, loss_fn=loss_fn)[0], 1e-6)


def test_named_chain_passes_no_grads_on(plain):
    tx = optax.named_chain(("exgrad", exgrad_transform(attack=STEADY)), ("sgd", optax.sgd(1.0)))
    assert_close(update(tx)[0], jax.tree.map(jnp.negative, plain[0]), 1e-5)


def test_a_penalty_in_the_loss_keeps_its_weight():
    def penalised(params, inputs, labels):
        loss, logits = mlp_loss(params, inputs, labels)
        return loss + 3 * params["spare"].sum(), (logits, "anything")

    updates, _ = update(exgrad_transform(), PARAMS | {"spare": jnp.ones(2)}, loss_fn=penalised)
    np.testing.assert_allclose(updates["spare"], 3, rtol=1e-5)


def test_rows_of_probabilities_stand_for_their_largest_entry(plain):
    assert_close(update(exgrad_transform(attack=STEADY), labels=np.eye(5, dtype=np.float32)[Y])[0], plain[0], 1e-4)


@pytest.mark.parametrize("fixed", [(None, None, None), (-0.1, None, None), (None, None, 0.0)])
def test_the_adjoint_is_the_limit_of_small_probes(fixed):
    with jax.enable_x64():
        wide = {"params": jax.tree.map(jnp.float64, PARAMS), "inputs": X.astype(float), "labels": np.int32(Y)}
        found = [beta(exgrad_transform(0.0, coefficients=fixed, response=r), **wide) for r in ("probe", "adjoint")]
    np.testing.assert_allclose(*found, atol=1e-3)


def test_a_schedule_sets_the_probes_step():
    tx = exgrad_transform(lambda count: jnp.where(count == 0, 0.1, 30.0), attack=STEADY)
    step = jax.jit(lambda state: tx.update(NO_GRADS, state, PARAMS, loss_fn=mlp_loss, inputs=X, labels=Y)[1])
    first, second = (diagnostics(state).beta for state in (step(tx.init(PARAMS)), step(step(tx.init(PARAMS)))))
    np.testing.assert_allclose(second, beta(exgrad_transform(3.0, kappa=1.0, attack=STEADY)), atol=1e-3)
    assert np.linalg.norm(first - second) > 0.05


def in_bfloat16(params, inputs, labels):
    loss, logits = mlp_loss(jax.tree.map(jnp.bfloat16, params), jnp.bfloat16(inputs), labels)
    return loss, logits.astype(jnp.float32)


def with_coarse_products(params, inputs, labels):
    with jax.default_matmul_precision("bfloat16"):
        return jax.jit(mlp_loss)(params, inputs, labels)


@pytest.mark.parametrize(("loss_fn", "cause"), [(in_bfloat16, "bfloat16 value"), (with_coarse_products, "product")])
def test_a_coarse_loss_gets_the_adjoint_and_is_refused_probes(loss_fn, cause):
    auto, adjoint = (beta(exgrad_transform(response=r), loss_fn=loss_fn) for r in ("auto", "adjoint"))
    np.testing.assert_array_equal(auto, adjoint)
    with pytest.raises(ValueError, match=f"response='probe' needs float32.*{cause}"):
        update(exgrad_transform(response="probe"), loss_fn=loss_fn)


@pytest.mark.parametrize("response", ["probe", "adjoint"])
def test_with_two_classes_an_image_on_the_boundary_does_not_decide_beta(response):
    params, (inputs, labels) = mlp(classes=2), batch(count=65, classes=2)
    gaps = np.diff(mlp_loss(params, inputs, labels)[1])[:, 0]
    low, high = inputs[gaps.argmin()], inputs[gaps.argmax()]
    for _ in range(14):  # bisects to an image whose logits almost tie
        inputs[0] = (low + high) / 2
        low, high = (
            (inputs[0].copy(), high) if np.diff(mlp_loss(params, inputs, labels)[1])[0] < 0 else (low, inputs[0].copy())
        )
    shift = np.random.RandomState(1).choice([-0.03, 0.03], inputs.shape).astype(np.float32)

    def solved(first):  # the attack lands on `inputs`
        tx = exgrad_transform(attack=lambda *_: inputs[first:], response=response)
        return beta(tx, params=params, inputs=(inputs + shift)[first:], labels=labels[first:])

    assert np.linalg.norm(solved(0) - solved(1)) < 0.1


def test_zero_gradients_give_a_zero_update():
    updates, state = update(exgrad_transform(match_norm=True), jax.tree.map(jnp.zeros_like, PARAMS))
    chex.assert_trees_all_equal(updates, jax.tree.map(jnp.zeros_like, PARAMS))
    np.testing.assert_allclose(diagnostics(state).beta, 1 / 3, atol=1e-6)


@pytest.mark.parametrize(
    "after",
    [
        optax.sgd(0.1, 0.9),
        optax.adamw(optax.cosine_decay_schedule(0.01, 10)),
        optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(0.1)),
        optax.apply_if_finite(optax.MultiSteps(optax.sgd(0.1), 2), 3),
    ],
    ids=["sgd", "adamw", "clipping", "multisteps"],
)
def test_the_rest_of_a_chain_gets_it_as_a_gradient(plain, after):
    tx = optax.chain(exgrad_transform(attack=STEADY), after)

    @jax.jit
    def step(state):
        grads, _ = jax.grad(mlp_loss, has_aux=True)(PARAMS, X, Y)
        return tx.update(grads, state, PARAMS, loss_fn=mlp_loss, inputs=X, labels=Y, for_another=1)

    updates, state = step(step(tx.init(PARAMS))[1])
    expected, _ = after.update(plain[0], after.update(plain[0], after.init(PARAMS), PARAMS)[1], PARAMS)
    assert_close(updates, expected, 1e-3)
    np.testing.assert_allclose(diagnostics(state).beta, diagnostics(plain[1]).beta, atol=1e-3)


def counting_loss(params, statistics, inputs, labels):
    loss, logits = mlp_loss(params, inputs, labels)
    return loss, (logits, {"calls": statistics["calls"] + 1, "mean": inputs.mean() / (labels[0] != 4)})


def test_scan_donation_and_eager_calls_agree_and_the_state_keeps_its_type():
    tx = optax.chain(exgrad_transform(model_state={"calls": 0, "mean": 0.0}), optax.sgd(0.1, 0.9))

    def step(carry, _=None):
        updates, state = tx.update(NO_GRADS, carry[1], carry[0], loss_fn=counting_loss, inputs=X, labels=Y % 4)
        return (optax.apply_updates(carry[0], updates), state), None

    def fresh():
        return jax.tree.map(jnp.copy, PARAMS), tx.init(PARAMS)

    chex.clear_trace_counter()
    donating = jax.jit(chex.assert_max_traces(step, 1), donate_argnums=0)
    donated = donating(donating(fresh())[0])[0]
    chex.assert_trees_all_equal_shapes_and_dtypes(donated, fresh())
    assert_close(jax.lax.scan(step, fresh(), length=2)[0][0], donated[0], 1e-5)
    assert_close(step(donating(fresh())[0])[0][0], donated[0], 1e-5)


@pytest.mark.parametrize("steps", [1, 10])
def test_statistics_advance_once_on_the_adversarial_images_unless_they_are_not_finite(steps):
    def brighten(loss, inputs, key):
        return PGD(0.05, steps=steps, start="none")(lambda x: x.sum() + 0 * loss(x), inputs, key)

    tx = exgrad_transform(attack=brighten, coefficients=(-0.3, 0.6, 0.7), model_state={"calls": 0, "mean": 7.0})
    statistics = model_state(update(tx, labels=Y % 4, loss_fn=counting_loss)[1])
    assert statistics == pytest.approx({"calls": 1, "mean": X.mean() + 0.05}, abs=1e-5)
    assert model_state(update(tx, labels=0 * Y + 4, loss_fn=counting_loss)[1])["mean"] == 7


def test_each_step_and_seed_draws_its_own_start():
    def two_steps(seed):
        tx = exgrad_transform(attack=PGD(steps=0), coefficients=(0, 1, 0), seed=seed)
        step = jax.jit(lambda state: tx.update(NO_GRADS, state, PARAMS, loss_fn=mlp_loss, inputs=X, labels=Y)[1])
        return [float(diagnostics(s).adversarial_loss) for s in (step(tx.init(PARAMS)), step(step(tx.init(PARAMS))))]

    assert len({*two_steps(0), *two_steps(1)}) == 4


def test_an_ensemble_can_be_vmapped(plain):
    tx = exgrad_transform(attack=STEADY)

    def member(params, gain):  # the loss closes over a batched value
        loss_fn = lambda p, x, y: mlp_loss(p | {"head": p["head"] * gain}, x, y)  # noqa: E731
        return tx.update(NO_GRADS, tx.init(params), params, loss_fn=loss_fn, inputs=X, labels=Y)[0]

    both = jax.jit(jax.vmap(member))(jax.tree.map(lambda *w: jnp.stack(w), mlp(seed=1), PARAMS), jnp.array([2.0, 1]))
    assert_close(jax.tree.map(lambda w: w[1], both), plain[0], 1e-3)


def test_hyperparameters_can_be_injected():
    def injected(radius):
        return optax.inject_hyperparams(exgrad_transform, static_args=("attack",))(radius=radius, attack=STEADY)

    assert np.linalg.norm(beta(injected(0.8))) == pytest.approx(0.8, abs=1e-4)
    tx = injected(lambda count: 1.0 - count)
    step = jax.jit(lambda state: tx.update(NO_GRADS, state, PARAMS, loss_fn=mlp_loss, inputs=X, labels=Y)[1])
    with pytest.raises(ValueError, match="radius=0 is too small"):
        diagnostics(step(step(tx.init(PARAMS))))


def test_the_library_loads_nothing_heavy():
    code = "from exgrad_jax import exgrad_transform, autoattack, PGD; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "optax" in loaded
    assert not {"flax", "orbax", "tensorflow_datasets", "sklearn", "matplotlib", "tyro"} & set(loaded)
