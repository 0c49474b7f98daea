import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.backend import processor, with_fast_convolutions, with_products_in
from exgrad_jax.backend.programs import PRODUCTS, equations
from tests.toys import assert_close

X = np.random.RandomState(0).normal(size=(4, 4)).astype(np.float32)


def square(x):
    return jnp.matmul(x, x, precision="highest")


with_jvp = jax.custom_jvp(square)
with_jvp.defjvps(lambda tangent, _, x: tangent @ x + x @ tangent)
with_vjp = jax.custom_vjp(square)
with_vjp.defvjp(lambda x: (square(x), x), lambda x, cotangent: (cotangent @ x.T + x.T @ cotangent,))

FUNCTIONS = {
    "plain": square,
    "jit": jax.jit(square),
    "vmap": lambda x: jax.vmap(square)(x[None])[0],
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "remat": jax.checkpoint(square),
    "cond": lambda x: jax.lax.cond(x.sum() > 0, square, jnp.sin, x),
    "scan": lambda x: jax.lax.scan(lambda carry, _: (carry @ x, None), x, length=2)[0],
    "nested": jax.jit(lambda x: jax.lax.map(jax.checkpoint(lambda x: with_vjp(x) + with_jvp(x)), x[None])[0]),
}


def product_dtypes(function):
    products = [e for e in equations(jax.make_jaxpr(function)(X).jaxpr) if e.primitive.name in PRODUCTS]
    return {value.aval.dtype.name for product in products for value in (*product.invars, *product.outvars)}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_every_product_and_its_gradient_runs_in_the_dtype(function):
    def loss(x):
        return jnp.square(function(x)).sum()

    lowered = jax.value_and_grad(with_products_in(jnp.bfloat16, loss))
    assert product_dtypes(lowered) == {"bfloat16"}
    for found in (lowered(X), jax.jit(lowered)(X)):
        assert found[0].dtype == found[1].dtype == jnp.float32
        assert_close(found[1], jax.grad(loss)(X), 0.03)


def test_a_while_loop_is_reached_and_resizing_is_left_alone():
    def loop(x):
        return jax.lax.while_loop(lambda x: x.max() < 9, square, x)

    assert product_dtypes(with_products_in(jnp.bfloat16, loop)) == {"bfloat16"}
    assert product_dtypes(with_products_in(jnp.bfloat16, lambda x: jax.image.resize(x, (6, 6), "linear"))) == {
        "float32"
    }


def test_on_a_cpu_the_products_and_their_gradients_take_the_form_that_its_instructions_need(monkeypatch):
    monkeypatch.setattr(processor, "cpu_has_bfloat16", lambda: True)
    x, w = np.random.RandomState(0).normal(size=(2, 2, 16, 16)).astype(np.float32)
    loss = with_products_in(jnp.bfloat16, lambda x, w: jnp.sum(jnp.einsum("bij,bkj->bki", x, w) * np.arange(16)))
    gradient = jax.value_and_grad(with_fast_convolutions(loss), (0, 1))
    _, (to_x, to_w) = gradient(x, w)
    np.testing.assert_allclose(to_x, w.sum(1, keepdims=True) * np.arange(16)[:, None], atol=1, rtol=0.02)
    np.testing.assert_allclose(to_w, np.broadcast_to((np.arange(16) @ x)[:, None], w.shape), atol=1, rtol=0.02)
    assert jax.jit(gradient).lower(x, w).as_text().count("xbf16>) -> tensor<2x16x16xf32>") >= 3
