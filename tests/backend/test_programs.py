import jax
import jax.numpy as jnp
import pytest

from exgrad_jax.backend import as_written, repeat, with_fast_convolutions
from exgrad_jax.backend.programs import product_flops

MATRIX = jnp.ones((4, 4))
ONE_PRODUCT = 2 * 4**3


def flops(function, *arguments):
    return product_flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def square(x):
    return x @ x


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda x: jax.jit(lambda x: (square(x), square(square(x + 1))))(x)[0], 1),
        (lambda x: repeat(lambda x: repeat(square, x, 3), x, 5), 15),
        (lambda x: jax.lax.switch(x.argmax(), [square, lambda x: square(square(x)), jnp.sin], x), 2),
        (lambda x: jax.lax.platform_dependent(x, cpu=lambda x: square(square(x)), default=square), 1),
    ],
    ids=["dead code", "nested loops", "branches", "platforms"],
)
def test_only_the_products_that_run_are_counted(function, products):
    assert flops(function, MATRIX) == products * ONE_PRODUCT


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (2, 4)])
@pytest.mark.parametrize("rewrite", [lambda f: f, with_fast_convolutions], ids=["as written", "rewritten"])
def test_each_gradient_of_a_convolution_costs_as_much_as_the_convolution(stride, groups, rewrite):
    @rewrite
    def loss(images, kernel):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
        return jnp.sin(jax.lax.conv_general_dilated(images, kernel, (stride, stride), "SAME", **options)).sum()

    arrays = jnp.ones((2, 8, 8, 32)), jnp.ones((3, 3, 32 // groups, 64))
    forward = 2 * (2 * (8 // stride) ** 2 * 64) * (9 * 32 // groups)
    with as_written(stride == 1):  # Winograd's form would multiply less
        counts = [flops(function, *arrays) for function in (loss, jax.grad(loss), jax.grad(loss, (0, 1)))]
    assert counts == [forward, 2 * forward, 3 * forward]
