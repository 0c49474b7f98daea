"""The trainer's step against `tests.reference`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from scipy import special, stats

from exgrad_jax import Config
from exgrad_jax.attacks import apgd
from exgrad_jax.attacks.threat import Threat
from exgrad_jax.backend import chunks
from exgrad_jax.models.building import make_network
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.runs.metrics import STEP_METRICS
from exgrad_jax.training import schedules
from exgrad_jax.training.adversary import Adversary, make_pgd
from exgrad_jax.training.components import assemble
from exgrad_jax.training.cost import passes_per_step
from exgrad_jax.training.step import TrainStep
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
    "mart": {"fixed": (0, 1, 0), "mart": 6},
}
CASES = [({"method": method}, norm, expected) for method, expected in METHODS.items() for norm in (True, False)] + [
    ({"radius": 1.2, "match_norm": True}, True, {"fixed": FREE, "radius": 1.2, "match_norm": True}),
    ({"beta_clean": -0.1}, True, {"fixed": (-0.1, None, None)}),
    ({"method": "tests.hooks:MART"}, True, {"fixed": (0, 1, 0), "mart": 5}),
    ({"method": "tests.hooks:MART_EXGRAD", "radius": 0.9}, True, {"fixed": FREE, "radius": 0.9, "mart": 5}),
    ({"beta_adv": 0}, True, {"fixed": (None, 0, None)}),
    ({"beta_awp": 0}, True, {"fixed": (None, None, 0)}),
]


def in_float64(params):
    return {name: np.asarray(value, float) for name, value in flatten_dict(params, sep="/").items()}


def tiny(norm=True):
    network = make_network(toys.Tiny(norm=norm), 5, (4, 4, 1), None, seed=0)
    return network, network.init()


def fixed_attack(loss, inputs, key):
    return jnp.asarray(ADVERSARIAL)


def trainer(config, network, steps=100, **objects):
    return TrainStep(assemble(config, **objects), network, steps)


def adversary(config, network, weights, **objects):
    return Adversary(assemble(config, **objects), network, weights, jax.random.key(0))


@pytest.mark.parametrize(("settings", "norm", "expected"), CASES, ids=[f"{s}-batchnorm={n}" for s, n, _ in CASES])
def test_one_step_equals_the_float64_calculation(settings, norm, expected):
    network, weights = tiny(norm)
    step = trainer(Config(**settings), network, attack=fixed_attack)
    state, momentum = step.init(weights), jax.tree.map(lambda w: 0.01 + 0 * w, weights.params)
    state = state._replace(opt_state=optax.tree.set(state.opt_state, trace=momentum))
    state, row = jax.jit(step.step)(state, PIXELS, LABELS)
    metrics = dict(zip(STEP_METRICS, row.tolist(), strict=False))

    before = in_float64(weights.params)
    beta, update, p_clean, norm_ratio = reference.step(before, CLEAN, ADVERSARIAL.astype(float), LABELS, **expected)
    assert np.linalg.norm(row[2:5] - beta) <= 1e-3
    # SGD moved the weights by -0.1 (0.9 momentum + update + 5e-4 weights).
    moved = reference.flat(in_float64(state.weights.params)) - reference.flat(before)
    toys.assert_close(moved / -0.1 - 0.9 * 0.01 - 5e-4 * reference.flat(before), update, 1e-3)
    for name, value, computed in (("p_clean", p_clean, beta[0] != 0), ("norm_ratio", norm_ratio, abs(beta[2]) > 1e-9)):
        assert metrics[name] == pytest.approx(value if computed else np.nan, abs=1e-3, nan_ok=True)
    if norm:
        mean = reference.features(before, ADVERSARIAL).mean((0, 1, 2))
        np.testing.assert_allclose(state.weights.statistics["batch_stats"]["norm"]["mean"], 0.1 * mean, atol=1e-6)


def test_parameters_that_an_nnx_model_overwrites_move_as_in_a_plain_loop():
    network = make_network(toys.Clipping(), 5, (4, 4, 1), None, seed=0)
    plain = trainer(Config(method="pgd-at", momentum=0, weight_decay=0), network, attack=fixed_attack)
    state, step = plain.init(network.init()), jax.jit(plain.step)
    for _ in range(3):
        state, _ = step(state, PIXELS, LABELS)
    expected = toys.Clipping().plain_steps(ADVERSARIAL, LABELS, 3).head.kernel[...]
    np.testing.assert_allclose(state.weights.params["head"]["kernel"], expected, atol=1e-6)


@pytest.mark.parametrize("statistics", ["running", "batch"])
def test_the_attack_sees_the_chosen_statistics(statistics):
    (network, weights), images = tiny(), CLEAN.astype(np.float32)
    loss = adversary(Config(attack_statistics=statistics), network, weights).loss(images, LABELS)
    plain = in_float64(weights.params)
    if statistics == "running":  # which start at mean 0 and variance 1
        del plain["norm/scale"]
    expected = -special.log_softmax(reference.forward(plain, CLEAN), 1)[np.arange(16), LABELS].mean()
    assert loss(images) == pytest.approx(expected, abs=1e-4)


def test_trades_attacks_the_divergence_alone_from_a_gaussian_start():
    trades, images = adversary(Config(method="trades"), *tiny()), CLEAN.astype(np.float32)
    assert trades.loss(images, LABELS)(images) == pytest.approx(0, abs=1e-7)
    assert trades.loss(images, LABELS)(ADVERSARIAL) == trades.loss(images, 0 * LABELS)(ADVERSARIAL) > 0
    assert make_pgd(trades.components).start == "gaussian"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"method": "pgd-at"}, {"method": "trades", "norm": "l2", "cutmix": True}, {"attack": "apgd"}], ids=str
)
def test_attacking_in_chunks_changes_nothing(monkeypatch, settings):
    network, weights = tiny()
    step = trainer(Config(attack_steps=3, **settings), network)
    whole, _ = jax.jit(lambda: step.step(step.init(weights), PIXELS, LABELS))()
    monkeypatch.setattr(chunks, "chunk_size", lambda _, images: min(images, 5))
    chunked, _ = jax.jit(lambda: step.step(step.init(weights), PIXELS, LABELS))()
    toys.assert_close(chunked.weights, whole.weights, 1e-5)


def test_the_training_apgd_is_the_evaluations_and_beats_a_short_pgd():
    (network, weights), images, key = tiny(), jnp.float32(CLEAN), jax.random.key(1)
    attacks = [adversary(Config(attack=name, attack_steps=2), network, weights) for name in ("apgd", "pgd")]
    found, by_pgd = (attack(images, LABELS, key) for attack in attacks)

    def losses(x):
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(weights, x)[0], LABELS)

    np.testing.assert_allclose(found, apgd.maximise(losses, images, key, Threat(8 / 255), 2), atol=1e-6)
    assert losses(found).mean() > losses(by_pgd).mean()


@pytest.mark.parametrize(("step_size", "length"), [(None, 0.02), (0.05, 0.05)])
def test_n_fgsm_steps_from_noise_of_twice_epsilon_and_is_not_projected(step_size, length):
    # With two classes and a linear model, the loss of class 0 rises along the slopes, wherever the noise leads.
    slopes = np.random.RandomState(1).normal(size=(8, 8, 1)).astype(np.float32)
    network = Network(None, lambda _, x, *__: (jnp.sum(x * slopes, (1, 2, 3))[:, None] * jnp.array([0, 0.1]), None))
    attack = adversary(Config(attack="n-fgsm", epsilon=0.02, step_size=step_size), network, Weights({}, {}))
    images, labels = jnp.full((64, 8, 8, 1), 0.5), jnp.zeros(64, int)
    noise = attack(images, labels, jax.random.key(0)) - images - length * np.sign(slopes)
    assert stats.kstest(noise.ravel(), stats.uniform(-0.04, 0.08).cdf).pvalue > 0.01
    assert attack(0 * images, labels, jax.random.key(0)).min() == 0
    assert np.abs(attack(images, labels, jax.random.key(0), 0.5) - images).max() == pytest.approx(
        (0.04 + length) / 2, rel=0.01
    )


def test_a_step_with_n_fgsm_costs_five_passes():
    assert passes_per_step(assemble(Config(method="pgd-at", attack="n-fgsm"))) == 2 + 3


def dividing_by_the_gradient(loss, images, key):
    gradient = jax.grad(loss)(images)
    return images + 0.05 * gradient / jnp.abs(gradient).max()


@pytest.mark.parametrize("attack", ["pgd", "apgd", "tests.hooks:fgsm", f"{__name__}:dividing_by_the_gradient"])
def test_the_training_epsilon_rises_between_the_two_shares(attack):
    config, images = Config(attack=attack, epsilon=0.05, epsilon_warmup=(0.2, 0.6)), jnp.float32(CLEAN)
    attacker = adversary(config, *tiny())

    @jax.jit
    def radius(step):
        found = attacker(images, LABELS, jax.random.key(0), schedules.epsilon_share(config, 100, step))
        return jnp.abs(found - images).max()

    assert [radius(step) for step in (0, 20, 30, 60, 99)] == pytest.approx([0, 0, 0.0125, 0.05, 0.05], abs=1e-6)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon", "tests.hooks:lion"])
def test_frozen_weights_get_no_gradient_decay_or_awp_step(optimizer):
    network, weights = tiny()
    step = trainer(Config(method="awp", optimizer=optimizer, freeze="conv", ema=0.9), network, attack=fixed_attack)
    state, _ = jax.jit(step.step)(step.init(weights), PIXELS, LABELS)
    for after in (state.weights, state.average):
        np.testing.assert_array_equal(after.params["conv"]["kernel"], weights.params["conv"]["kernel"])
    assert not np.allclose(state.weights.params["head"]["kernel"], weights.params["head"]["kernel"])

    if optimizer == "sgd":
        before = in_float64(weights.params)

        def loss(own):
            logits = reference.forward(before | own, ADVERSARIAL.astype(float))
            return -special.log_softmax(logits, 1)[np.arange(16), LABELS].mean()

        free = {name: weight for name, weight in before.items() if name != "conv/kernel"}
        up, head = reference.gradient(loss, free)["head/kernel"], free["head/kernel"]
        moved = free | {"head/kernel": head + 0.01 * np.linalg.norm(head) * up / np.linalg.norm(up)}
        expected = -0.1 * (reference.gradient(loss, moved)["head/kernel"] + 5e-4 * head)
        toys.assert_close(state.weights.params["head"]["kernel"] - head, expected, 1e-4)


def test_adamw_has_its_own_rate_and_decoupled_decay():
    network, weights = tiny()
    step = trainer(Config(method="pgd-at", optimizer="adamw"), network, attack=fixed_attack)
    before = in_float64(weights.params)
    gradient = reference.step(before, CLEAN, ADVERSARIAL.astype(float), LABELS, fixed=(0, 1, 0))[1]
    after = in_float64(jax.jit(step.step)(step.init(weights), PIXELS, LABELS)[0].weights.params)
    # Adam's first step is the gradient's sign.
    expected = -1e-3 * (np.sign(gradient) + 0.05 * reference.flat(before))
    toys.assert_close(reference.flat(after) - reference.flat(before), expected, 1e-3)


def make_schedule(steps, **settings):
    return schedules.learning_rate(assemble(Config(**settings)).config, steps)


def test_the_papers_rate_drops_at_epochs_100_and_150():
    schedule = make_schedule(200 * 382)
    steps = [0, 100 * 382 - 1, 100 * 382, 150 * 382 - 1, 150 * 382]
    assert [schedule(step) for step in steps] == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])


@pytest.mark.parametrize("steps", [2, 3, 30])
def test_both_drops_happen_in_a_short_run(steps):
    schedule = make_schedule(steps)
    assert (schedule(0), schedule(steps - 1)) == pytest.approx((0.1, 0.001))
