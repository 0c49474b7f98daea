"""Inputs on which a step once went wrong silently, or failed with a message that misled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import exgrad_jax
from exgrad_jax import PGD, awp_perturbation, cross_entropy, exgrad_transform, nnx_step
from tests.toys import assert_close, batch, mlp, mlp_loss

X, Y = batch()
PARAMS = mlp()
NO_GRADS = getattr(exgrad_jax, "NO_GRADS", None)  # so that these tests also run on the releases that took None
PGD_AT = exgrad_transform(attack=PGD(steps=1, start="none"), coefficients=(0, 1, 0))
WRONG_ORDERS = {
    "sgd": optax.chain(optax.sgd(0.01), PGD_AT),
    "momentum": optax.chain(optax.sgd(0.01, 0.9), PGD_AT),
    "adam": optax.chain(optax.adam(0.01), PGD_AT),
    "clip": optax.chain(optax.clip(1.0), PGD_AT),
    "clip_by_global_norm": optax.chain(optax.clip_by_global_norm(1.0), PGD_AT),
    "weight decay": optax.chain(optax.add_decayed_weights(5e-4), PGD_AT),
    "MultiSteps": optax.MultiSteps(PGD_AT, 2),
    "apply_if_finite": optax.apply_if_finite(PGD_AT, 2),
    "partition": optax.partition({"all": PGD_AT}, dict.fromkeys(PARAMS, "all")),
    "masked": optax.masked(PGD_AT, dict.fromkeys(PARAMS, True)),
}


@pytest.mark.parametrize("tx", WRONG_ORDERS.values(), ids=WRONG_ORDERS)
def test_a_chain_in_the_wrong_order_fails_while_tracing(tx):
    def step(grads):
        return tx.update(grads, tx.init(PARAMS), PARAMS, loss_fn=mlp_loss, inputs=X, labels=Y)

    with pytest.raises(ValueError, match="first in the chain"):
        jax.jit(step).trace(NO_GRADS)


class Stacked(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(4)(nn.LayerNorm()(x)), None


class Blocks(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm(reduction_axes=(1, 2), feature_axes=(1, 2))(nn.MultiHeadAttention(2)(x))
        x, _ = nn.scan(Stacked, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()(x, None)
        return nn.DenseGeneral((2, 2), bias_init=nn.with_partitioning(nn.initializers.ones, (None, None)))(x)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_awp_leaves_biases_and_norm_scales_of_any_shape(library):
    if library == "linen":
        shapes = jax.eval_shape(Blocks().init, jax.random.key(0), jnp.ones((1, 3, 4)))
    else:
        shapes = nnx.state(nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 4, rngs=nnx.Rngs(0))), nnx.Param)
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), shapes)
    for path, step in jax.tree.leaves_with_path(jax.jit(awp_perturbation)(params, params, 0.1)):
        np.testing.assert_allclose(step, 0.1 * ("kernel" in jax.tree_util.keystr(path)), rtol=1e-5)


class Net(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(16, 5, rngs=nnx.Rngs(1))

    def __call__(self, x, use_running_average=None):
        return self.head(self.norm(x.reshape(len(x), -1), use_running_average))


class Plain(Net):
    def __call__(self, x):
        return super().__call__(x)


def with_optimizer(model, tx=PGD_AT):
    return model, nnx.Optimizer(model, optax.chain(tx, optax.sgd(0.1)), wrt=nnx.Param)


@pytest.mark.parametrize(
    "call",
    [
        lambda self, x, train=False: Net.__call__(self, x, not train),
        lambda self, x, *, is_training: Net.__call__(self, x, not is_training),
        lambda self, x, deterministic=True: Net.__call__(self, x, deterministic),
    ],
    ids=["train", "is_training", "deterministic"],
)
def test_an_nnx_model_with_an_argument_for_its_mode_trains_in_training_mode(call):
    model, expected = type("Flagged", (Net,), {"__call__": call})(), Plain()
    for each in (model, expected):
        nnx.jit(nnx_step)(*with_optimizer(each), X, Y)
    np.testing.assert_allclose(model.norm.mean[...], X.mean(0).ravel() / 2, atol=4 / 255)
    assert_close(nnx.state(model), nnx.state(expected), 1e-6)


@pytest.mark.parametrize(
    ("inputs", "labels", "cause"), [((X - 0.5) / 0.25, Y, "normalise inside"), (X, Y + 1, "labels range from 1 to 5")]
)
def test_printing_the_diagnostics_of_a_jitted_step_names_the_cause(inputs, labels, cause, capsys):
    step, trained = nnx.jit(nnx_step), with_optimizer(Plain())
    assert "failed" not in repr(step(*trained, X, Y))
    print(step(*trained, inputs, labels))
    assert cause in capsys.readouterr().out
    assert cause in repr(step(*trained, X, Y))  # the weights are NaN by now


@pytest.mark.parametrize("option", [{"loss": lambda *a: 2 * cross_entropy(*a)}, {"attack_in_eval_mode": False}])
def test_an_option_of_nnx_step_that_is_not_static_gets_the_working_spelling(option):
    with pytest.raises(TypeError, match=r"nnx.jit\(nnx_step, static_argnames=\('loss', 'attack_in_eval_mode'\)\)"):
        nnx.jit(nnx_step)(*with_optimizer(Plain()), X, Y, **option)
    step = nnx.jit(nnx_step, static_argnames=("loss", "attack_in_eval_mode"))
    assert np.isfinite(step(*with_optimizer(Plain()), X, Y, **option).adversarial_loss)


class Sowing(Net):
    def __call__(self, x):
        self.sow(nnx.Intermediate, "pixels", x)
        return super().__call__(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("called_before", [False, True])
def test_a_model_that_sows_takes_the_same_step(called_before):
    model, expected = Sowing(), Plain()
    for each in (model, expected):
        if called_before:
            each(X[:2])
        nnx.jit(nnx_step)(*with_optimizer(each), X, Y)
    kinds = nnx.Any(nnx.Param, nnx.BatchStat)
    assert_close(nnx.state(model, kinds), nnx.state(expected, kinds), 1e-6)


def relu_with_custom_vjp(x):
    positive = x > 0
    relu = jax.custom_vjp(lambda x: x * positive)
    relu.defvjp(lambda x: (x * positive, None), lambda _, cotangent: (cotangent * positive,))
    return relu(x)


def relu_with_custom_jvp(x):
    positive = x > 0
    relu = jax.custom_jvp(lambda x: x * positive)
    relu.defjvps(lambda tangent, *_: tangent * positive)
    return relu(x)


def relu_with_a_ref(x):
    ref = jax.new_ref(x)
    ref[...] *= x > 0
    return ref[...]


def relu_with_callbacks(x):
    jax.debug.print("{}", x.shape[0], ordered=True)
    mask = jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(x.shape, bool), x > 0, vmap_method="sequential")
    return x * mask


def relu_in_control_flow(x):
    def branch(x, _):
        return jax.lax.cond(x.size > x.max(), jax.checkpoint(jax.nn.relu), jnp.abs, x), None

    return jax.lax.scan(branch, x, length=2)[0]


def step_with(relu):
    def loss_fn(params, inputs, labels):
        layout = ("NHWC", "HWIO", "NHWC")
        maps = jax.lax.conv_general_dilated(inputs - 0.5, params["conv"], (2, 2), "SAME", dimension_numbers=layout)
        return mlp_loss(params, relu(maps), labels)

    params = PARAMS | {"conv": jnp.sin(jnp.arange(36.0)).reshape(3, 3, 1, 4)}
    tx = exgrad_transform(attack=PGD(steps=2))
    return jax.jit(lambda p: tx.update(NO_GRADS, tx.init(p), p, loss_fn=loss_fn, inputs=X, labels=Y)[0])(params)


@pytest.fixture(scope="module")
def step_with_relu():
    return step_with(jax.nn.relu)


@pytest.mark.parametrize(
    "relu", [relu_with_custom_vjp, relu_with_custom_jvp, relu_with_a_ref, relu_with_callbacks, relu_in_control_flow]
)
def test_what_works_under_plain_jit_works_in_a_step(relu, step_with_relu):
    assert_close(step_with(relu), step_with_relu, 1e-3)


@pytest.mark.parametrize("relu", [relu_with_custom_vjp, relu_with_custom_jvp])
def test_pgd_on_such_a_model_works_inside_a_loss_that_is_differentiated(relu):
    def robust_loss(params, relu):
        def loss(inputs):
            return mlp_loss(params, relu(inputs - params["bias"][0] - 0.5), Y)[0]

        return loss(PGD(steps=2)(loss, X, jax.random.key(0)))

    gradient = jax.jit(jax.grad(robust_loss), static_argnums=1)
    assert_close(gradient(PARAMS, relu), gradient(PARAMS, jax.nn.relu), 1e-5)
