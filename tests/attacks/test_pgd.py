import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exgrad_jax import PGD

KEY = jax.random.key(0)
X = np.random.RandomState(0).uniform(0, 1, (3, 4, 4, 2)).astype(np.float32)
W = np.random.RandomState(1).normal(size=X.shape).astype(np.float32)


def lengths(v):
    return np.linalg.norm(np.reshape(v, (len(v), -1)), axis=1)


def linear(x):
    return jnp.sum(x * W)


@pytest.mark.parametrize("start", ["uniform", "gaussian", "none"])
def test_linf_finds_the_worst_case_of_a_linear_score(start):
    found = PGD(0.1, start=start)(linear, X, KEY)
    np.testing.assert_allclose(found, np.clip(X + 0.1 * np.sign(W), 0, 1), atol=1e-6)


def test_l2_finds_the_worst_case_of_a_linear_score_and_defaults_to_a_half():
    found = PGD(norm="l2", steps=100, bounds=(-9, 9))(linear, X, KEY)
    np.testing.assert_allclose(found, X + 0.5 * W / lengths(W)[:, None, None, None], atol=1e-5)


def test_each_step_takes_the_gradient_at_the_current_point():
    """Steps of 0.03 towards a peak 0.05 away: up, up past it, and back."""
    x = jnp.full((1, 2), 0.5)
    found = PGD(0.1, 0.03, 3, start="none")(lambda z: -jnp.sum((z - 0.55) ** 2), x, KEY)
    np.testing.assert_allclose(found, x + 0.03, atol=1e-6)


@pytest.mark.parametrize(("steps", "size"), [(2, 0.625), (10, 0.25), (20, 0.25)])
def test_default_step_size(steps, size):
    def once(z):  # pulls only at the start
        return jnp.sum(jnp.where(z == 0.5, z, 0))

    np.testing.assert_allclose(PGD(0.1, steps=steps, start="none")(once, jnp.full((1, 1), 0.5), KEY), 0.5 + 0.1 * size)


def test_an_l2_step_has_its_length_however_small_the_gradient():
    x, slopes = jnp.full((4, 4), 0.5), jnp.array([0, 1e-30, 1e-9, 1])[:, None] / 2
    found = PGD(0.5, 0.1, 1, "l2", "none")(lambda z: jnp.sum(slopes * z), x, KEY)
    np.testing.assert_allclose(lengths(found - x), [0, 0.1, 0.1, 0.1], atol=1e-6)


def test_starts_have_their_distributions():
    x = jnp.full((4000, 2), 0.5)
    box = PGD(0.1, steps=0)(jnp.sum, x, KEY) - x
    assert (box.mean(), box.std()) == pytest.approx((0, 0.1 / 3**0.5), abs=2e-3)
    disc = lengths(PGD(0.1, steps=0, norm="l2")(jnp.sum, x, KEY) - x)
    assert np.mean(disc < 0.05) == pytest.approx(0.25, abs=0.03)
    assert (PGD(0.1, steps=0, start="gaussian")(jnp.sum, x, KEY) - x).std() == pytest.approx(0.001, rel=0.05)


@jax.jit
def both_norms(epsilon, x):
    return [PGD(epsilon, norm=norm)(lambda z: jnp.sum(jnp.sin(9 * z * W)), x, KEY) for norm in ("linf", "l2")]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(epsilon=st.floats(0, 0.9), overshoot=st.floats(0, 0.2))
def test_stays_in_the_ball_and_goes_no_farther_out_of_range(epsilon, overshoot):
    x = X * (1 + 2 * overshoot) - overshoot
    linf, l2 = both_norms(epsilon, x)
    assert max(np.abs(linf - x).max(), lengths(l2 - x).max()) <= epsilon + 1e-6
    for found in (linf, l2):
        assert np.all((found >= np.minimum(x, 0)) & (found <= np.maximum(x, 1)))


def test_the_result_carries_no_gradient():
    assert not jax.grad(lambda x: PGD()(linear, x, KEY).sum())(jnp.asarray(X)).any()


@pytest.mark.cpu
def test_a_convolution_that_is_slow_in_a_cpu_loop_is_unrolled_there():
    def attack(x, dilation=(2, 2)):
        def loss(z):
            layout = ("NHWC", "HWIO", "NHWC")
            return jnp.sum(jax.lax.conv_general_dilated(z, W[:, :3, :2], (1, 1), "SAME", None, dilation, layout) ** 2)

        return PGD(start="none")(loss, x, KEY)

    def loops(function, platform):
        return "stablehlo.while" in jax.jit(function).trace(X).lower(lowering_platforms=(platform,)).as_text()

    assert [loops(attack, platform) for platform in ("cpu", "cuda", "tpu")] == [False, True, True]
    assert loops(lambda x: attack(x, dilation=(1, 1)), "cpu")


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda: PGD(epsilon=8), "Did you mean 8/255"),
        (lambda: PGD(step_size=2), "Did you mean 2/255"),
        (lambda: PGD(128, norm="l2")(linear, X, KEY), "Did you mean 128/255"),
        (lambda: PGD(epsilon=-0.1), "zero or more"),
        (lambda: PGD(norm="Linf"), "not a known norm.*'linf'"),
        (lambda: PGD(steps=2.5), "whole number"),
        (lambda: PGD(start="random"), "must be one of"),
        (lambda: PGD(bounds=(1, 0)), "lowest, highest"),
        (lambda: PGD()(linear, X.astype(np.uint8), KEY), "inputs / 255"),
        (lambda: PGD()(linear, X.astype(jnp.bfloat16), KEY), "Pass float32"),
    ],
)
def test_misuse_is_named(attack, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attack()
