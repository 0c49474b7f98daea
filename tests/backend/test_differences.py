"""Differences in TF32, which a CPU imitates by rounding the operands of each coarse product to ten bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from exgrad_jax import NO_GRADS, Config, cross_entropy, diagnostics, exgrad_transform
from exgrad_jax.backend import as_written, processor
from exgrad_jax.backend.differences import anchored, can_anchor
from exgrad_jax.backend.interpreter import rewritten
from exgrad_jax.backend.programs import is_coarse_product, product_flops
from exgrad_jax.training.components import assemble
from exgrad_jax.training.cost import passes_per_step
from tests import reference, toys


def in_tf32(function):
    def rule(primitive, types, params):
        if is_coarse_product(primitive, params):
            return lambda *operands: primitive.bind(*(lax.reduce_precision(x, 8, 10) for x in operands), **params)
        return None

    @functools.wraps(function)
    def run(*arguments):
        with as_written(True):
            program, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
        rounded = rewritten(
            functools.partial(jax.core.eval_jaxpr, program.jaxpr, program.consts), rule, everywhere=True
        )
        return jax.tree.unflatten(jax.tree.structure(outputs), rounded(*jax.tree.leaves(arguments)))

    return jax.jit(run)


@pytest.mark.parametrize("size", [1e-1, 1e-4])
@pytest.mark.parametrize("seed", range(3))
def test_a_difference_is_that_of_float64_whatever_its_size(seed, size):
    random = np.random.default_rng(seed)
    images = toys.batch(seed=seed)[0]
    shapes = {"conv/kernel": (3, 3, 1, 8), "head/kernel": (128, 5), "head/bias": (5,)}
    start = [random.normal(0, 0.3, shape).astype(np.float32) for shape in shapes.values()]
    moved = [(weight + random.normal(0, 0.3 * size, weight.shape)).astype(np.float32) for weight in start]

    def logits(kernel, head, bias):
        maps = lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.jit(jnp.matmul)(jnp.tanh(maps).reshape(len(maps), -1), head) + bias

    def difference(start, moved):
        return jnp.diff(anchored(logits, *map(jnp.stack, zip(start, moved, strict=True))), axis=0)[0]

    after, before = (reference.forward(dict(zip(shapes, w, strict=True)), images.astype(float)) for w in (moved, start))
    toys.assert_close(in_tf32(difference)(start, moved), after - before, 0.01)
    plain = in_tf32(lambda start, moved: logits(*moved) - logits(*start))(start, moved)
    assert (np.std(plain - (after - before)) > 0.3 * np.std(after - before)) == (size < 1e-3)


def test_what_does_not_move_is_computed_once():
    inputs, frozen = heads = jnp.ones((2, 4, 4))
    program = jax.make_jaxpr(lambda heads: anchored(lambda head: jnp.tanh(inputs @ frozen) @ head, heads))(heads)
    assert product_flops(program.jaxpr) == 3 * 2 * 4**3


@pytest.mark.parametrize(
    ("function", "can"),
    [
        (lambda x: lax.cond(x.sum() > 0, jax.remat(jnp.matmul), jnp.add, x, jax.nn.relu(x)), True),
        (lambda x: jax.scipy.sparse.linalg.cg(lambda v: x @ v, x[0])[0], False),
        (lambda x: jax.pure_callback(np.sin, x, x @ x), False),
    ],
    ids=["in a branch", "in a solver", "a callback"],
)
def test_a_program_is_anchored_only_if_all_of_it_can_be(function, can):
    assert can_anchor(jax.make_jaxpr(function)(jnp.eye(2))) == can


class Attending(nn.Module):
    """Products of two moved activations, a depthwise layer, and one product that the user wants exact."""

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(8, (3, 3), feature_group_count=8)(nn.tanh(nn.Conv(8, (3, 3))(images))).reshape(len(images), -1, 8)
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        return nn.Dense(5, precision="highest")(x.reshape(len(x), -1))


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        stack = self.param("stack", nn.initializers.normal(0.4), (2, 16, 16))
        x, _ = lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), images.reshape(len(images), -1), stack)
        return nn.Dense(5)(x)


@pytest.mark.slow
@pytest.mark.parametrize("model", [toys.Tiny(), Attending(), nn.remat(Attending, static_argnums=2)(), Scanned()])
def test_the_smallest_probes_in_tf32_choose_the_coefficients_of_float64(model, monkeypatch):
    (images, labels), transform = toys.batch(), exgrad_transform(learning_rate=0.001)
    adversarial = images + np.random.default_rng(0).choice([-0.03, 0.03], images.shape).astype(np.float32)
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), images, True)
    params = variables["params"]

    def loss_fn(params, images, labels):
        logits, _ = model.apply(variables | {"params": params}, images, True, mutable=True)
        return cross_entropy(logits, labels), logits

    def beta(params, images, adversarial):
        batch = {"inputs": images, "adversarial": adversarial, "labels": np.int32(labels)}
        return diagnostics(transform.update(NO_GRADS, transform.init(params), params, loss_fn=loss_fn, **batch)[1]).beta

    with jax.enable_x64(), as_written(True):
        expected = jax.jit(beta)(*jax.tree.map(lambda leaf: np.asarray(leaf, float), (params, images, adversarial)))
    monkeypatch.setattr(processor, "has_fast_tf32", lambda: True)
    # Probes in float32 miss by up to 0.016 on such batches, and plain ones in TF32 by about 0.5.
    np.testing.assert_allclose(in_tf32(beta)(params, images, adversarial), expected, atol=0.02)


def test_the_work_of_a_step_is_counted_alike_on_every_gpu(monkeypatch):
    monkeypatch.setattr(processor, "compute_capability", lambda: "9.0")
    assert processor.has_fast_tf32()
    assert passes_per_step(assemble(Config(precision="mixed"))) == 33
