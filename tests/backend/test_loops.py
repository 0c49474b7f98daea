import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax import PGD
from exgrad_jax.backend import hoisted, hoisted_jit, repeat, without_custom_gradients
from exgrad_jax.backend.programs import equations


def test_only_what_depends_on_the_images_stays_in_the_loop():
    def attack(weights, images):
        return PGD(start="none")(lambda x: jnp.sum(jnp.sin(x) * jnp.tanh(weights)), images, jax.random.key(0))

    program = jax.make_jaxpr(attack)(jnp.ones(3), jnp.zeros((2, 3)))
    (loop,) = (equation for equation in equations(program.jaxpr) if equation.primitive.name == "scan")
    inside = {equation.primitive.name for equation in equations(loop.params["jaxpr"].jaxpr)}
    assert "cos" in inside and "tanh" not in inside


def test_a_result_that_ignores_the_images_and_a_side_effect_are_kept():
    calls, weights = [], jnp.arange(3.0)

    def function(x):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.exp(weights)

    rest = hoisted(function, jnp.zeros(3))
    for _ in range(2):
        np.testing.assert_allclose(rest(jnp.ones(3)), np.exp([0, 1, 2]), rtol=1e-6)
    jax.effects_barrier()
    assert len(calls) == 2


def test_what_a_pass_derives_from_its_weights_is_kept_even_from_inside_a_custom_gradient():
    layer, weights = jax.custom_vjp(lambda x, w: x * jnp.tanh(w)), jnp.arange(3.0)
    layer.defvjp(lambda x, w: (layer(x, w), None), lambda _, cotangent: (cotangent, None))
    run = hoisted_jit(without_custom_gradients(lambda x: layer(x, weights) + weights), jax.jit, jnp.zeros(3))
    np.testing.assert_allclose(run(jnp.full(3, 2.0)), 2 * np.tanh([0, 1, 2]) + [0, 1, 2], rtol=1e-6)
    assert "tanh" not in str(jax.make_jaxpr(run)(jnp.zeros(3)))


def test_repeat_takes_any_pytree():
    def step(pair):
        return {"a": pair["b"], "b": pair["a"] + pair["b"]}

    assert repeat(step, {"a": jnp.int32(0), "b": jnp.int32(1)}, 10) == {"a": 55, "b": 89}


@pytest.mark.parametrize(("stride", "flips"), [(1, 0), (2, 1)])
def test_a_strided_layers_gradient_keeps_the_flip_by_which_xla_knows_it(stride, flips):
    kernel, images = (jax.random.normal(jax.random.key(0), shape) for shape in [(2, 3, 3, 3), (1, 3, 6, 6)])
    gradient = jax.grad(lambda x: jnp.sum(jnp.sin(jax.lax.conv(x, kernel, (stride, stride), "SAME"))))
    rest = hoisted(gradient, images)
    assert [equation.primitive.name for equation in jax.make_jaxpr(rest)(images).eqns].count("rev") == flips
    np.testing.assert_allclose(rest(images), gradient(images), atol=1e-5)


def test_a_convolution_without_spatial_axes_is_taken_too():
    rest = hoisted(lambda x: jax.lax.conv(x, jnp.ones((2, 3)), (), "VALID"), jnp.zeros((1, 3)))
    np.testing.assert_array_equal(rest(jnp.arange(3.0)[None]), [[3, 3]])
