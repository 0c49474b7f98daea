import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax.attacks.apgd import checkpoints, first_point, maximise
from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.attacks.threat import Threat

KEY = jax.random.key(0)
X = np.random.default_rng(0).uniform(0, 1, (3, 4, 4, 2)).astype(np.float32)
W = np.random.default_rng(1).normal(size=X.shape).astype(np.float32)
LINF = Threat(0.1)
both_norms = pytest.mark.parametrize("norm", ["linf", "l2"])


def linear(x):
    return jnp.sum(x * W, axis=(1, 2, 3))


def test_checkpoints():
    assert checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert checkpoints(50) == [11, 21, 30, 38, 45]
    assert checkpoints(10) == [2, 3, 4, 5, 6, 7, 8, 9, 10]
    assert checkpoints(0) == []


@pytest.mark.parametrize("steps", [1, 10])
def test_linf_finds_the_worst_case_of_a_linear_score(steps):
    """With one step that is the last point, which only the closing forward pass sees."""
    found = jax.jit(lambda x: maximise(linear, x, KEY, LINF, steps))(X)
    np.testing.assert_allclose(found, np.clip(X + 0.1 * np.sign(W), 0, 1), atol=1e-6)


def test_l2_finds_the_worst_case_of_a_linear_score():
    found = maximise(linear, X, KEY, Threat(0.5, "l2", (-9, 9)), 30)
    np.testing.assert_allclose(found, X + 0.5 * W / np.sqrt(np.sum(W**2, (1, 2, 3), keepdims=True)), atol=1e-3)


def test_each_image_keeps_its_own_best_point():
    """The step from 0.5 goes to 0.6: past the first image's peak, and towards the second's."""
    x, peaks = jnp.full((2, 1), 0.5), jnp.array([0.51, 0.7])
    found = maximise(lambda z: -((z[:, 0] - peaks) ** 2), x, None, LINF, 1, start=x)
    np.testing.assert_allclose(found[:, 0], [0.5, 0.6])


@both_norms
def test_chunks_from_one_start_give_the_same_points(norm):
    def losses(x):
        return jnp.sum(jnp.sin(20 * x * W[:1]), axis=(1, 2, 3))

    threat = Threat(0.1, norm)
    start = first_point(X, KEY, threat)
    np.testing.assert_array_equal(maximise(losses, X, KEY, threat, 0), start)
    parts = [maximise(losses, X[part], None, threat, 5, start=start[part]) for part in (np.s_[:1], np.s_[1:])]
    np.testing.assert_allclose(np.concatenate(parts), maximise(losses, X, KEY, threat, 5), atol=1e-5)


@both_norms
def test_epsilon_may_be_traced_and_zero(norm):
    def attacks(epsilon):
        pgd = PGD(epsilon, norm=norm)
        return pgd(lambda x: linear(x).sum(), X, KEY), maximise(linear, X, KEY, pgd.threat, 5)

    traced = jax.jit(attacks)
    np.testing.assert_array_equal(traced(0.0), [X, X])
    np.testing.assert_allclose(traced(0.1), attacks(0.1), atol=1e-6)


def test_it_costs_a_gradient_for_each_step_and_one_more_forward_pass():
    passes = []

    @jax.custom_vjp
    def counted(x):
        jax.debug.callback(lambda _: passes.append("forward"), x)
        return x

    def backward(_, cotangent):
        jax.debug.callback(lambda _: passes.append("backward"), cotangent)
        return (cotangent,)

    counted.defvjp(lambda x: (counted(x), None), backward)
    maximise(lambda x: linear(counted(x)), X, KEY, LINF, 7).block_until_ready()
    jax.effects_barrier()
    assert (passes.count("forward"), passes.count("backward")) == (8, 7)


def test_the_result_carries_no_gradient():
    gradients = jax.grad(lambda x, s: maximise(lambda z: s * linear(z), x, KEY, Threat(0.1, "l2"), 2).sum(), (0, 1))
    assert not any(gradient.any() for gradient in gradients(jnp.asarray(X), 1.0))


@both_norms
def test_a_nan_gradient_and_a_16_bit_loss_leave_valid_images(norm):
    threat = Threat(0.1, norm)
    found = maximise(lambda x: linear(x + jnp.sqrt(x - x)).astype(jnp.bfloat16), X, KEY, threat, 3)
    assert found.dtype == np.float32 and threat.contains(X, found).all()


def test_a_mean_loss_is_refused():
    with pytest.raises(ValueError, match="one loss for each image"):
        maximise(lambda x: linear(x).mean(), X, KEY, LINF, 3)
