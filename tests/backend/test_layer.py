import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.backend import Window, as_written, chunks, convolve, processor
from exgrad_jax.backend.programs import equations, is_slow_in_cpu_loop

pytestmark = pytest.mark.cpu
ONE = ((1, 1), (1, 1))


def by_taps(images, kernel, window):
    """The output, a cotangent and both gradients in float64, one tap of the kernel at a time."""
    padded = np.pad(images.astype(float), [(0, 0), *window.padding, (0, 0)])
    (height, width), (down, across) = np.subtract(padded.shape[1:3], kernel.shape[:2]) + 1, window.strides
    seen = {(i, j): np.s_[:, i : i + height : down, j : j + width : across] for i, j in np.ndindex(kernel.shape[:2])}
    out = sum(padded[pixels] @ kernel[tap] for tap, pixels in seen.items())
    cotangent = np.random.RandomState(1).normal(size=out.shape).astype(np.float32)
    to_images, to_kernel = np.zeros_like(padded), np.zeros(kernel.shape)
    for tap, pixels in seen.items():
        to_images[pixels] += cotangent @ kernel[tap].T
        to_kernel[tap] = np.einsum("nhwc,nhwo->co", padded[pixels], cotangent)
    (top, _), (left, _) = window.padding
    return cotangent, (out, to_images[:, top : top + images.shape[1], left : left + images.shape[2]], to_kernel)


def drawn(seed):
    random = np.random.RandomState(seed)
    kernel = (*random.randint(1, 6, 2), random.choice([2, 6]), 3)
    strides = tuple(random.randint(1, 4, 2).tolist()) if seed % 3 else (1, 1)
    return random.randint(5, 10, 2), kernel, Window(strides, tuple(map(tuple, random.randint(0, 4, (2, 2)).tolist())))


@pytest.mark.parametrize(
    ("size", "kernel", "window"),
    [
        ((8, 8), (3, 3, 32, 32), Window((1, 1), ONE)),
        ((7, 13), (3, 3, 32, 40), Window((1, 1), ((0, 0), (3, 1)))),
        ((8, 7), (3, 3, 3, 4), Window((2, 2), ONE)),
        ((8, 7), (3, 3, 128, 128), Window((2, 2), ONE)),
        ((1, 2), (3, 3, 2, 2), Window((2, 2), ONE)),
        ((1, 1), (3, 3, 6, 5), Window((1, 1), ONE)),
        ((2, 2), (3, 3, 6, 5), Window((1, 1), ONE)),
        ((2, 3), (7, 7, 6, 5), Window((1, 2), ((3, 3), (3, 5)))),
        ((6, 5), (1, 1, 8, 4), Window((2, 2), ((0, 0), (0, 0)))),
        ((8, 8), (7, 7, 32, 33), Window((1, 1), ((3, 3), (3, 3)))),
        ((21, 10), (5, 6, 33, 32), Window((1, 1), ((0, 0), (7, 2)))),
        ((5, 19), (5, 7, 32, 32), Window((1, 1), ((0, 0), (0, 1)))),
        *map(drawn, range(12)),
    ],
)
def test_output_and_gradients_match_the_definition(size, kernel, window):
    random = np.random.RandomState(0)
    images, kernel = (random.normal(size=shape).astype(np.float32) for shape in ((2, *size, kernel[2]), kernel))
    cotangent, expected = by_taps(images, kernel, window)

    for found, wanted in zip(passes(window, cotangent)(images, kernel), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * wanted.std())


def passes(window, cotangent, dtype=jnp.float32):
    def run(images, kernel):
        out, backward = jax.vjp(lambda x, k: convolve(x.astype(dtype), k.astype(dtype), window), images, kernel)
        return out.astype(jnp.float32), *backward(jnp.asarray(cotangent, dtype))

    return jax.jit(run)


@pytest.mark.parametrize(("size", "stride", "border"), [(3, 1, 1), (3, 2, 1), (7, 1, 3), (4, 3, 0), (1, 1, 0)])
def test_a_depthwise_layer_is_a_full_one_with_a_diagonal_kernel(size, stride, border):
    random, window = np.random.RandomState(0), Window((stride, stride), ((border, border), (border, 0)))
    images, kernel = (random.normal(size=shape).astype(np.float32) for shape in ((2, 9, 8, 5), (size, size, 1, 5)))
    cotangent, (out, to_images, to_kernel) = by_taps(images, kernel * np.eye(5), window)
    expected = out, to_images, np.diagonal(to_kernel, 0, 2, 3)[:, :, None]
    for found, wanted in zip(passes(window, cotangent)(images, kernel), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * wanted.std())


@pytest.mark.parametrize("has_instructions", [False, True])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_bfloat16_errs_by_about_a_percent_and_is_multiplied_as_such_only_where_that_is_fast(
    monkeypatch, has_instructions, size, stride
):
    monkeypatch.setattr(processor, "cpu_has_bfloat16", lambda: has_instructions)
    random, window = np.random.RandomState(0), Window((stride, stride), ONE)
    shapes = (2 + has_instructions, 8, 8, 64), (size, size, 64, 64)  # new shapes, or JAX would reuse its traces
    images, kernel = (random.normal(size=shape).astype(np.float32) for shape in shapes)
    cotangent, expected = by_taps(images, kernel, window)
    run = passes(window, cotangent, jnp.bfloat16)
    for found, wanted in zip(run(images, kernel), expected, strict=True):
        assert 1e-3 < np.std(found - wanted) / wanted.std() < 0.015
    products = [e for e in equations(run.trace(images, kernel).jaxpr.jaxpr) if e.primitive.name == "dot_general"]
    assert sum(e.invars[0].aval.dtype == jnp.bfloat16 for e in products) == 2 * has_instructions
    assert {e.outvars[0].aval.dtype.name for e in products} == {"float32"}


@pytest.mark.parametrize("size", [3, 7])
def test_the_winograd_and_fourier_forms_are_for_the_cpu(size):
    def operations():
        program = jax.make_jaxpr(lambda x: convolve(x, jnp.ones((size, size, 32, 32)), Window((1, 1), ONE)))
        return {equation.primitive.name for equation in equations(program(jnp.ones((2, 8, 8, 32))).jaxpr)}

    assert "conv_general_dilated" not in operations()
    with as_written(True):
        assert "dot_general" not in operations()


@pytest.mark.parametrize(("size", "channels"), [(3, 32), (3, 256), (5, 32)])
def test_the_highest_precision_rounds_no_worse_than_the_direct_form(size, channels, optimised):
    random, window = np.random.RandomState(0), Window((1, 1), ((size // 2,) * 2,) * 2)
    images = np.maximum(random.normal(size=(2, 9, 8, channels)), 0).astype(np.float32)
    kernel = random.normal(size=(size, size, channels, channels)).astype(np.float32)
    exact = by_taps(images, kernel, window)[1][0]
    # A running sum in float32, since the order of XLA's own, and so its rounding, depends on the processor.
    padded = np.pad(images, ((0, 0), *window.padding, (0, 0)))
    taps = np.ndindex(size, size, channels)
    direct = sum(padded[:, i : i + 9, j : j + 8, c, None] * kernel[i, j, c] for i, j, c in taps)
    with jax.default_matmul_precision("highest"):
        ours = convolve(images, kernel, window)
    assert np.std(ours - exact) < 1.2 * np.std(direct - exact)
    if size == 3:  # where the usual form is a coarser one
        assert np.std(convolve(images, kernel, window) - exact) > 1.2 * np.std(direct - exact)


@pytest.mark.parametrize(("size", "channels", "stride"), [(3, 3, 1), (3, 8, 2), (3, 32, 1), (5, 32, 1)])
def test_a_batch_in_chunks_gives_the_same(monkeypatch, size, channels, stride):
    monkeypatch.setattr(chunks, "chunk_size", lambda *_: 5)  # which leaves a remainder
    random, window = np.random.RandomState(0), Window((stride, stride), ONE)
    images = random.normal(size=(12, 17, 15, channels)).astype(np.float32)  # a shape that no other test has traced
    kernel = random.normal(size=(size, size, channels, 32)).astype(np.float32)
    cotangent, expected = by_taps(images, kernel, window)

    assert "stablehlo.while" in passes(window, cotangent).lower(images, kernel).as_text()
    for found, wanted in zip(passes(window, cotangent)(images, kernel), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * wanted.std())


@pytest.mark.parametrize(("channels", "stride"), [(3, 1), (3, 2), (8, 1), (32, 1), (32, 2)])
def test_input_gradients_stay_fast_in_a_cpu_loop(channels, stride):
    window = Window((stride, stride), ONE)
    gradient = jax.grad(lambda x: convolve(x, jnp.ones((3, 3, channels, 32)), window).sum())
    assert not is_slow_in_cpu_loop(jax.make_jaxpr(gradient)(jnp.ones((2, 8, 8, channels))).jaxpr)


@pytest.mark.parametrize(("size", "inputs"), [(1, 32), (3, 32), (5, 32), (3, 1)])
def test_every_form_has_its_gradient_under_a_users_shard_map(size, inputs):
    random, window = np.random.RandomState(0), Window((1, 1), ONE)
    images, kernel = (random.normal(size=s).astype(np.float32) for s in ((2, 8, 8, 32), (size, size, inputs, 32)))

    def gradient(images, kernel, axes=()):
        def loss(kernel):
            return jax.lax.psum(
                jnp.sin(convolve(images, jax.lax.pcast(kernel, axes, to="varying"), window)).sum(), axes
            )

        return jax.grad(loss)(kernel)

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    split = jax.shard_map(
        lambda *a: gradient(*a, "data"), mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P()
    )
    with as_written(True):
        expected = jax.jit(gradient)(images, kernel)
    np.testing.assert_allclose(jax.jit(split)(images, kernel), expected, atol=1e-3 * expected.std())
