"""The trainer's step against `tests.reference`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from exgrad_jax import Config
from exgrad_jax.models.network import make_network
from exgrad_jax.training import step as step_module
from exgrad_jax.training.step import FIGURES, make_losses, make_schedule, make_state, make_step, training_attack
from tests import reference, toys

RANDOM = np.random.RandomState(0)
PIXELS, LABELS = RANDOM.randint(20, 235, (16, 4, 4, 1)).astype(np.uint8), RANDOM.randint(5, size=16)
CLEAN = PIXELS / 255
ADVERSARIAL = (CLEAN + RANDOM.choice([-8, 8], PIXELS.shape) / 255).astype(np.float32)
FREE = (None, None, None)
METHODS = {
    "exgrad": {"fixed": FREE},
    "awp": {"fixed": (0, 0, 1)},
    "pgd-at": {"fixed": (0, 1, 0)},
    "trades": {"fixed": (0, 1, 0), "trades": 6},
    "trades-awp": {"fixed": (0, 0, 1), "trades": 6},
    "trades-exgrad": {"fixed": FREE, "trades": 6},
}
CASES = [({"method": method}, norm, expected) for method, expected in METHODS.items() for norm in (True, False)] + [
    ({"radius": 1.2, "match_norm": True}, True, {"fixed": FREE, "radius": 1.2, "match_norm": True}),
    ({"beta_clean": -0.1}, True, {"fixed": (-0.1, None, None)}),
    ({"beta_adv": 0}, True, {"fixed": (None, 0, None)}),
    ({"beta_awp": 0}, True, {"fixed": (None, None, 0)}),
]


def in_float64(params):
    return {name: np.asarray(value, float) for name, value in flatten_dict(params, sep="/").items()}


def tiny(norm=True):
    network = make_network(toys.Tiny(norm=norm), 5, (4, 4, 1), None, seed=0)
    return network, network.init()


@pytest.mark.parametrize(("settings", "norm", "expected"), CASES, ids=[f"{s}-batchnorm={n}" for s, n, _ in CASES])
def test_one_step_equals_the_float64_calculation(monkeypatch, settings, norm, expected):
    monkeypatch.setattr(step_module, "training_attack", lambda _: lambda *_: jnp.asarray(ADVERSARIAL))
    config, (network, weights) = Config(**settings), tiny(norm)
    momentum = jax.tree.map(lambda w: 0.01 + 0 * w, weights.params)
    state = make_state(config, 100, weights, momentum, jnp.int32(0))
    state, row = jax.jit(make_step(config, network, 100, ()))(state, PIXELS, LABELS)
    figures = dict(zip(FIGURES, row.tolist(), strict=True))

    before = in_float64(weights.params)
    beta, update, p_clean, norm_ratio = reference.step(before, CLEAN, ADVERSARIAL.astype(float), LABELS, **expected)
    assert np.linalg.norm(row[2:5] - beta) <= 1e-3
    # SGD moved the weights by -0.1 (0.9 momentum + update + 5e-4 weights).
    moved = reference.flat(in_float64(state.params)) - reference.flat(before)
    toys.assert_close(moved / -0.1 - 0.9 * 0.01 - 5e-4 * reference.flat(before), update, 1e-3)
    for name, value, computed in (("p_clean", p_clean, beta[0] != 0), ("norm_ratio", norm_ratio, abs(beta[2]) > 1e-9)):
        assert figures[name] == pytest.approx(value if computed else np.nan, abs=1e-3, nan_ok=True)
    if norm:
        mean = reference.features(before, ADVERSARIAL).mean((0, 1, 2))
        np.testing.assert_allclose(state.weights.statistics["batch_stats"]["norm"]["mean"], 0.1 * mean, atol=1e-6)


@pytest.mark.parametrize("statistics", ["running", "batch"])
def test_the_attack_sees_the_chosen_statistics(statistics):
    (network, weights), images = tiny(), CLEAN.astype(np.float32)
    losses = make_losses(Config(attack_statistics=statistics), network, weights, images, jax.random.key(0))
    _, (logits, _) = losses["attack_loss_fn"](*weights, images, LABELS)
    plain = in_float64(weights.params)
    if statistics == "running":  # which start at mean 0 and variance 1
        del plain["norm/scale"]
    np.testing.assert_allclose(logits, reference.forward(plain, CLEAN), atol=1e-4)


def test_trades_attacks_the_divergence_alone_from_a_gaussian_start():
    config, (network, weights), images = Config(method="trades"), tiny(), CLEAN.astype(np.float32)
    attack_loss_fn = make_losses(config, network, weights, images, jax.random.key(0))["attack_loss_fn"]
    assert attack_loss_fn(*weights, images, LABELS)[0] == pytest.approx(0, abs=1e-7)
    assert attack_loss_fn(*weights, ADVERSARIAL, LABELS)[0] == attack_loss_fn(*weights, ADVERSARIAL, 0 * LABELS)[0] > 0
    assert training_attack(config).start == "gaussian"


@pytest.mark.parametrize(
    "settings", [{"method": "pgd-at"}, {"method": "trades", "norm": "l2", "cutmix": True}], ids=str
)
def test_attacking_in_chunks_changes_nothing(monkeypatch, settings):
    config, (network, weights) = Config(attack_steps=3, **settings), tiny()
    state = make_state(config, 100, weights, weights.params, jnp.int32(0))
    whole, _ = jax.jit(make_step(config, network, 100, ()))(state, PIXELS, LABELS)
    monkeypatch.setattr(step_module, "chunk_size", lambda *_: 4)
    chunked, _ = jax.jit(make_step(config, network, 100, ()))(state, PIXELS, LABELS)
    toys.assert_close(chunked.params, whole.params, 1e-5)


def test_the_papers_rate_drops_at_epochs_100_and_150():
    schedule = make_schedule(Config(), 200 * 382)
    steps = [0, 100 * 382 - 1, 100 * 382, 150 * 382 - 1, 150 * 382]
    assert [schedule(step) for step in steps] == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])


@pytest.mark.parametrize("steps", [2, 3, 30])
def test_both_drops_happen_in_a_short_run(steps):
    schedule = make_schedule(Config(), steps)
    assert (schedule(0), schedule(steps - 1)) == pytest.approx((0.1, 0.001))
