import functools
import sys

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from exgrad_jax.backend.programs import PRODUCTS, equations
from exgrad_jax.models.building import make_network, model_name
from tests import toys
from tests.method.test_faults import Net, Plain, Sowing, relu_with_custom_vjp

X, _ = toys.batch()
KEY = jax.random.key(0)


def network(model):
    return make_network(model, 5, X.shape[1:], ((0.5,), (0.25,)), seed=0)


def linen(call, **fields):
    """A Linen module with this `__call__`, and these fields."""
    members = {"__call__": nn.compact(call), "__annotations__": dict.fromkeys(fields, bool), **fields}
    return type("Custom", (nn.Module,), members)()


def nnx_net(call, **attributes):
    model = type("Custom", (Net,), {"__call__": call})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def head(x):
    return nn.Dense(5)(x.reshape(len(x), -1))


def normalised(x, use_running_average):
    return head(nn.BatchNorm(use_running_average, momentum=0.5, name="norm")(x.reshape(len(x), -1)))


def paths(tree):
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)]


def test_an_nnx_model_drops_out_by_the_key_and_only_in_training():
    made = network("tests.toys:Dropping")
    weights = made.init()
    first, again, other = (made.apply(weights, X, jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other)
    logits, statistics = made.apply(weights, X)
    np.testing.assert_allclose(logits[:2], made.apply(weights, X[:2])[0], atol=1e-6)
    toys.assert_close(statistics, weights.statistics, 0)


MODES = {
    "nnx train": nnx_net(lambda self, x, train=False: Net.__call__(self, x, not train)),
    "nnx training": nnx_net(lambda self, x, training=True: Net.__call__(self, x, not training)),
    "nnx use_running_average": nnx_net(lambda self, x, use_running_average: Net.__call__(self, x, use_running_average)),
    "nnx attribute": nnx_net(lambda self, x: Net.__call__(self, x, not self.training), training=False),
    "linen is_training": linen(lambda self, x, is_training=False: normalised(x, not is_training)),
    "linen deterministic": linen(lambda self, x, *, deterministic: normalised(x, deterministic)),
    "linen keywords": linen(lambda self, x, **options: normalised(x, not options["train"])),
    "linen field": linen(lambda self, x: normalised(x, not self.train), train=False),
}


@pytest.mark.parametrize("model", MODES.values(), ids=MODES)
def test_a_model_enters_each_mode_whatever_it_calls_it(model):
    made = network(model)
    weights = made.init()
    mean, _ = jax.tree.leaves(made.apply(weights, X, KEY)[1])
    np.testing.assert_allclose(mean, X.mean(0).ravel() / 2, rtol=1e-5)
    np.testing.assert_allclose(made.apply(weights, X)[0][:2], made.apply(weights, X[:2])[0], atol=1e-6)


@pytest.mark.parametrize(
    "model", [linen(lambda self, x: head(x)), nn.Sequential([nn.Conv(2, 1), lambda x: x.mean((1, 2)), nn.Dense(5)])]
)
def test_a_linen_model_needs_no_mode(model):
    made = network(model)
    np.testing.assert_array_equal(made.apply(made.init(), X, KEY)[0], made.apply(made.init(), X)[0])


def sowing(self, x, train):
    self.sow("intermediates", "pixels", x)
    self.sow("losses", "mean", x.mean())
    self.sow("latest", "pixels", x, reduce_fn=lambda _, new: new)
    self.variable("cache", "pixels", jnp.zeros_like, x).value = x
    return normalised(self.perturb("pixels", x), not train)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["linen", "linen with variables", "nnx", "nnx after a call"])
def test_sown_values_and_caches_are_not_statistics(kind):
    model = linen(sowing) if "linen" in kind else Sowing()
    if kind == "linen with variables":
        model = model, model.init(KEY, X[:3], False, mutable=True)
    if kind == "nnx after a call":
        model(X[:3])
    made = network(model)
    for statistics in (made.init().statistics, made.apply(made.init(), X, KEY)[1], made.apply(made.init(), X)[1]):
        assert [path.removeprefix("batch_stats/") for path in paths(statistics)] == ["norm/mean", "norm/var"]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
@pytest.mark.parametrize("container", [dict, flax.core.freeze])
def test_pretrained_variables_become_float32_and_keep_their_values(dtype, container):
    variables = jax.tree.map(lambda leaf: np.asarray(leaf).astype(dtype), toys.Tiny().init(KEY, X, False))
    made = network((toys.Tiny(), container(variables)))
    weights = made.init()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(weights)} == {"float32"}
    toys.assert_close(weights.params, jax.tree.map(np.float32, variables["params"]), 0)
    assert jax.tree.structure(made.apply(weights, X, KEY)[1]) == jax.tree.structure(weights.statistics)


def test_layers_made_in_16_bits_get_float32_weights_and_logits():
    options = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    boxed = nn.with_partitioning(nn.initializers.ones, (None, None))
    for model in (
        linen(lambda self, x: nn.Dense(5, kernel_init=boxed, **options)(x.reshape(len(x), -1))),
        nnx.Sequential(lambda x: x.reshape(len(x), -1), nnx.Linear(16, 5, **options, rngs=nnx.Rngs(0))),
    ):
        made = network(model)
        assert {leaf.dtype.name for leaf in jax.tree.leaves((made.init(), made.apply(made.init(), X)))} == {"float32"}


def stubborn(self, x, train):
    x = nn.Conv(4, (3, 3))((x - jnp.array([0.5])) / jnp.array([0.25]))
    x = relu_with_custom_vjp(nn.BatchNorm(not train)(x))
    return head(nn.remat(nn.Conv)(4, (3, 3), dtype=jnp.float32)(x))


@pytest.mark.parametrize("key", [None, KEY])
def test_in_bfloat16_every_product_of_a_users_model_is(key):
    made = network(linen(stubborn))
    weights = made.init()

    def gradient(dtype):
        return jax.grad(lambda x: jnp.sin(made.apply(weights, x, key, dtype)[0]).sum())

    program = jax.make_jaxpr(gradient(jnp.bfloat16))(X)
    products = [equation for equation in equations(program.jaxpr) if equation.primitive.name in PRODUCTS]
    assert {value.aval.dtype.name for product in products for value in product.invars} == {"bfloat16"}
    toys.assert_close(jax.jit(gradient(jnp.bfloat16))(X), jax.jit(gradient(None))(X), 0.1)


def test_pixels_are_normalised_before_they_are_rounded():
    made = network(linen(lambda self, x: head((x - 0.75) * 1000)))
    images = 0.75 + X / 1000  # bfloat16 would round them all to 0.75
    toys.assert_close(made.apply(made.init(), images, dtype=jnp.bfloat16)[0], made.apply(made.init(), images)[0], 0.02)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("wrn-27-4", r"6n \+ 4"),
        ("resnet", "is unknown"),
        ("tests.toys:absent", "cannot be imported"),
        (lambda *_: 3, "is a int. A model is an NNX module"),
        (toys.Tiny(classes=3), r"needs logits of shape \(2, 5\)"),
        (lambda images: images, r"--init=RUN, or Config\(init=RUN\)"),
        (jax.jit(lambda images: images), "--init=RUN"),
        (Plain, r"with \(classes, image_shape, key\)"),
        (nnx.Linear, r"with \(classes, image_shape, key\)"),
        (toys.Tiny, "Tiny is a Linen class, but an instance is needed"),
        ((toys.Tiny(), {"head": {}}), "have no 'params'"),
        ((toys.Tiny(), {"params": {}}), "fails in evaluation mode.*kernel"),
        (linen(lambda self, x, mask: head(x)), "mask.*images alone"),
        (linen(lambda self, x: head(nn.Dropout(0.5, deterministic=False)(x))), "must not be random"),
        (linen(lambda self, x: normalised(x, False)), "use_running_average=not train"),
    ],
)
def test_a_wrong_model_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        network(model)


def test_a_model_is_named_after_its_class_or_factory():
    models = [toys.Tiny(), (toys.Tiny(), {}), Plain(), toys.Dropping, functools.partial(toys.tiny), "nets:Net"]
    assert list(map(model_name, models)) == ["Tiny", "Tiny", "Plain", "Dropping", "tiny", "Net"]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="an earlier Python cannot define such a model")
def test_a_model_may_be_annotated_with_types_that_only_a_type_checker_imports():
    class Annotated(nnx.Module):
        def __init__(self, classes: Count, image_shape, key):  # noqa: F821
            self.head = nnx.Linear(16, classes, rngs=nnx.Rngs(key))

        def __call__(self, images: Images, train: bool):  # noqa: F821
            return self.head(images.reshape(len(images), -1)) * 0 + train

    network = make_network(Annotated, 3, (4, 4, 1), None, seed=0)
    logits = [
        network.apply(network.init(), np.ones((1, 4, 4, 1), np.float32), key)[0] for key in (None, jax.random.key(0))
    ]
    assert [row[0, 0] for row in logits] == [0, 1]


@pytest.mark.parametrize("stream", ["dropout", "noise"])
@pytest.mark.parametrize("draws_from_params", [False, True])
def test_linen_gets_a_new_mask_at_each_turn_of_a_scan_with_shared_weights(stream, draws_from_params):
    class Turn(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return x, nn.Dropout(0.5, deterministic=not train, rng_collection=stream)(nn.Dense(5)(x))

    def call(self, x, train):
        x = x + jax.random.normal(self.make_rng("params"), x.shape) if train and draws_from_params else x
        rules = {"variable_broadcast": "params", "split_rngs": {"params": False, stream: True}}
        return nn.scan(Turn, **rules, in_axes=nn.broadcast, length=4)()(x.reshape(len(x), -1), train)[1].sum(0)

    made = network(linen(call))
    logits, _ = made.apply(made.init(), jnp.repeat(X, 20, 0), KEY)
    # A logit is zero only if all four masks drop it. One repeated mask would drop half.
    assert np.mean(logits == 0) == pytest.approx(1 / 16, abs=0.03)


def test_linen_dropout_that_waits_for_its_stream_is_on_in_training():
    def call(self, x):
        return nn.Dropout(0.5, deterministic=not self.has_rng("dropout"))(nn.Dense(5)(x.reshape(len(x), -1)))

    made = network(linen(call))
    assert (made.apply(made.init(), X, KEY)[0] == 0).any() and made.apply(made.init(), X)[0].all()


def test_fresh_weights_are_those_that_the_module_draws():
    found = make_network(toys.Tiny(), 5, X.shape[1:], None, seed=3).fresh_weights().params
    toys.assert_close(found, toys.Tiny().init(jax.random.key(3), X, False)["params"], 1e-6)
