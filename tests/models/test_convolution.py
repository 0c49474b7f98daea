import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.models.convolution import convolve
from exgrad_jax.programs import equations, is_slow_in_cpu_loop


def by_taps(images, kernel, cotangent, stride):
    """The output and both gradients in float64, one tap of the kernel at a time."""
    _, height, width, _ = images.shape
    padded = np.pad(images.astype(float), [(0, 0), (1, 1), (1, 1), (0, 0)])
    out, to_images, to_kernel = 0, np.zeros_like(padded), np.zeros(kernel.shape)
    for i, j in np.ndindex(3, 3):
        seen = np.s_[:, i : i + height : stride, j : j + width : stride]
        out += padded[seen] @ kernel[i, j]
        to_images[seen] += cotangent @ kernel[i, j].T
        to_kernel[i, j] = np.einsum("nhwc,nhwo->co", padded[seen], cotangent)
    return out, to_images[:, 1:-1, 1:-1], to_kernel


@pytest.mark.parametrize(
    ("height", "width", "channels", "features", "stride"),
    [(8, 8, 32, 32, 1), (7, 13, 32, 40, 1), (6, 5, 3, 4, 1), (4, 4, 8, 4, 1), (8, 7, 3, 4, 2), (1, 2, 2, 2, 2)],
)
def test_output_and_gradients_match_the_definition(height, width, channels, features, stride):
    random = np.random.RandomState(0)
    shapes = (
        (2, height, width, channels),
        (3, 3, channels, features),
        (2, -(-height // stride), -(-width // stride), features),
    )
    images, kernel, cotangent = (random.normal(size=shape).astype(np.float32) for shape in shapes)

    @jax.jit
    def passes(images, kernel):
        out, backward = jax.vjp(lambda x, k: convolve(x, k, stride), images, kernel)
        return out, *backward(cotangent)

    for found, expected in zip(passes(images, kernel), by_taps(images, kernel, cotangent, stride), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * expected.std())


def operations(function, platform):
    program = jax.make_jaxpr(function)(jnp.ones((2, 8, 8, 32)))
    return {equation.primitive.name for equation in equations(program.jaxpr, platform)}


def test_winograd_is_for_the_cpu_and_gives_way_to_the_highest_precision():
    def layer(x):
        return convolve(x, jnp.ones((3, 3, 32, 32)), 1)

    assert "conv_general_dilated" not in operations(layer, "cpu")
    assert "dot_general" not in operations(layer, "cuda")
    with jax.default_matmul_precision("highest"):
        assert "dot_general" not in operations(layer, "cpu")


@pytest.mark.parametrize(("channels", "stride"), [(3, 1), (3, 2), (32, 1), (32, 2)])
def test_input_gradients_stay_fast_in_a_cpu_loop(channels, stride):
    gradient = jax.grad(lambda x: convolve(x, jnp.ones((3, 3, channels, 32)), stride).sum())
    assert not is_slow_in_cpu_loop(jax.make_jaxpr(gradient)(jnp.ones((2, 8, 8, channels))).jaxpr)
