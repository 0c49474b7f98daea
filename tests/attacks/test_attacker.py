import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax import autoattack
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.catalog import ATTACKS
from exgrad_jax.attacks.checks import model_doubts
from exgrad_jax.attacks.classifier import CompiledModel
from exgrad_jax.attacks.losses import cross_entropy
from exgrad_jax.attacks.threat import Threat
from tests.attacks.toys import assert_valid, row_data, row_model

pytestmark = pytest.mark.usefixtures("quick_compilation")

IMAGES, LABELS = row_data()
LINF = Threat(0.1)


def outcome(attacker, attack, indices):
    """(broken, adversarial) in the order of the sorted `indices`, each of which must be yielded once."""
    seen, broken, adversarial = map(np.concatenate, zip(*attacker.run(attack, indices), strict=True))
    assert sorted(seen) == sorted(indices)
    return broken[np.argsort(seen)], adversarial[np.argsort(seen)]


def exact_precision():
    return jax.default_matmul_precision.value == "highest"


@pytest.mark.slow
def test_a_batchnorm_network_gets_the_same_verdicts_at_any_batch_size(short_square):
    rng = np.random.default_rng(0)
    first, second, mean = (rng.normal(size=shape).astype(np.float32) for shape in [(100, 16), (16, 10), (1, 16)])
    statistics = {"mean": jnp.asarray(mean), "variance": jnp.full((1, 16), 9.0)}

    def model(x):
        hidden = (x.reshape(len(x), -1) - 0.5) @ first
        return jnp.tanh((hidden - statistics["mean"]) / jnp.sqrt(statistics["variance"] + 1e-5)) @ second

    images = rng.random((37, 10, 10, 1), np.float32)
    labels = np.asarray(model(images).argmax(axis=1))
    attacks = ["apgd-t", "square"]
    results = [
        autoattack(model, images, labels, epsilon=0.035, batch_size=size, attacks=attacks) for size in (1, 8, 64)
    ]
    assert 0 < results[0].robust.sum() < 37
    for result in results:
        np.testing.assert_array_equal(result.robust, results[0].robust)
        assert_valid(result, model, images, labels, 0.035, "linf")
    np.testing.assert_array_equal(statistics["mean"], mean)


@pytest.mark.parametrize("attack", ATTACKS)
def test_an_image_gets_the_same_result_in_any_company(attack):
    attacker = Attacker(row_model(), IMAGES, LABELS, LINF)
    broken, adversarial = outcome(attacker, attack, np.arange(40))
    next(attacker.run(attack, np.arange(40)))  # an interrupted run
    for indices in ([14], [30, 12, 3, 9]):
        again = outcome(attacker, attack, np.array(indices))
        np.testing.assert_array_equal(again[0], broken[sorted(indices)])
        np.testing.assert_array_equal(again[1], adversarial[sorted(indices)])


def test_the_seed_and_the_index_change_the_draws():
    copies = IMAGES[:1].repeat(40, axis=0), LABELS[:1].repeat(40)
    found = [outcome(Attacker(row_model(), *copies, LINF, seed=seed), "square", [0, 1])[1] for seed in (0, 1)]
    assert len(np.unique(np.concatenate(found), axis=0)) == 4


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_success_that_fails_the_recheck_does_not_end_the_attack(attack):
    def model(x):  # The attacks see the boundary too soon. FAB stays close to it, so its error is kept small.
        error = 0.0 if exact_precision() else 0.002 if attack == "fab-t" else 1.0
        return row_model()(x) - error * jnp.eye(10)[:1]

    attacker = Attacker(model, IMAGES, LABELS, LINF)
    confirm, calls = attacker.confirm, itertools.count()
    # The first success is refused outright, as one by a hair would be.
    attacker.confirm = lambda *found, clean: confirm(*found, clean) & (next(calls) > 0)
    broken, adversarial = outcome(attacker, attack, [10])
    assert broken[0] and row_model()(adversarial).argmax() != 0
    if attack != "fab-t":
        assert not outcome(attacker, attack, [20])[0][0]  # Broken in the attack's passes alone.


@pytest.mark.parametrize(
    ("attack", "value", "only_in_attack"),
    [("apgd-ce", np.nan, False), ("apgd-t", np.inf, False), ("fab-t", np.nan, True), ("square", np.nan, False)],
)
def test_non_finite_logits_in_the_ball_are_never_robust(attack, value, only_in_attack):
    def model(x):  # NaN or infinity in the label's logit makes `argmax` give the label.
        moved = abs(x - IMAGES[30:31]).max(axis=(1, 2)) > 0.01
        fault = moved & (jnp.arange(10)[None] == 0) & (not (only_in_attack and exact_precision()))
        return jnp.where(fault, value, row_model()(x).at[:, 0].add(-2.0 * (attack == "fab-t")))

    attacker = Attacker(model, IMAGES[30:31].repeat(40, axis=0), np.zeros(40, int), LINF)
    broken, adversarial = outcome(attacker, attack, [0])
    assert broken[0] and np.isfinite(adversarial).all() and attacker.confirm([0], adversarial)[0]


@pytest.mark.parametrize(("norm", "reach"), [("linf", 0.1), ("l2", 0.1 / np.sqrt(10))])
def test_confirm_accepts_only_valid_misclassified_images(norm, reach):
    images = IMAGES.copy()
    images[0, 9, 0] = 0
    candidates = images[:1].repeat(5, axis=0)
    candidates[1:, 1] += reach * np.array([1, 1.001, 0.5, 0.5])[:, None, None]
    candidates[3:, 9, 0, 0] = -1e-4, np.nan
    attacker = Attacker(row_model(), images, LABELS, Threat(0.1, norm))
    assert attacker.confirm(np.zeros(5, int), candidates).tolist() == [False, True, False, False, False]
    assert attacker.confirm([], candidates[:0]).shape == (0,)


def test_each_program_is_compiled_once_and_the_model_traced_twice(caplog, short_square):
    traces, weights = [], jax.device_put(np.eye(10, dtype=np.float32), jax.devices()[0])

    def model(x):
        traces.append(jax.default_matmul_precision.value)
        return row_model()(x) @ weights

    with caplog.at_level(logging.WARNING), jax.log_compiles():
        autoattack(model, IMAGES[:25], LABELS[:25], epsilon=0.1001, batch_size=4)
    compiled = [message.split()[1] for message in caplog.messages if message.startswith("Compiling")]
    assert traces == ["highest", "tensorfloat32"]
    counts = {name: compiled.count(f"jit({name})") for name in ("_forward", "one_pass", "resume", "step")}
    assert counts == {"_forward": 1, "one_pass": 2, "resume": 4, "step": 5}  # FAB has two kinds of pass.


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_weights_are_arguments_and_the_callers_precision_is_kept(wrap):
    weights = jnp.arange(1000.0).reshape(100, 10)
    with jax.default_matmul_precision("highest"):
        model = CompiledModel(
            wrap(lambda x: x.reshape(40, -1) @ weights), jax.ShapeDtypeStruct(IMAGES.shape, np.float32)
        )
    program, labels = model._program((cross_entropy,)), LABELS.astype(np.int32)
    text = program.func.lower(*program.args, IMAGES, labels, labels, np.int32(0)).as_text()
    assert "%arg0: tensor<100x10xf32>" in text
    assert text.count("precision = [HIGHEST, HIGHEST]") == text.count("dot_general") == 2


def test_weights_changed_between_evaluations_are_seen():
    scale = [1.0]

    def model(x):
        return scale[0] * row_model()(x)

    assert Attacker(model, IMAGES, LABELS, LINF).correct.all()
    scale[0] = -1.0
    assert not Attacker(model, IMAGES, LABELS, LINF).correct.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": IMAGES + 1}, "range from 1.5 to 1.895"),
        ({"images": IMAGES * 255}, "range from 127.5 to 228.2"),
        ({"images": IMAGES * np.nan}, "range from nan"),
        ({"images": IMAGES[..., 0]}, r"images\[..., None\]"),
        ({"images": IMAGES[:0], "labels": LABELS[:0]}, "not empty"),
        ({"labels": LABELS + 1}, "range from 1 to 10"),
        ({"labels": LABELS - 1}, "range from -1 to 8"),
        ({"labels": np.eye(10)[LABELS]}, "argmax"),
        ({"logits_fn": row_model(1)}, "two classes or more"),
        ({"logits_fn": lambda x: (row_model()(x), x)}, "one array"),
        ({"logits_fn": lambda x: jnp.log(8.9 - row_model()(x))}, "for clean image 39"),
        ({"threat": Threat(128, "l2")}, "128/255"),
        ({"threat": Threat(0.1, bounds=(-1.0, 1.0))}, "bounds="),
        ({"batch_size": 0}, "batch_size=0"),
    ],
)
def test_bad_input_is_refused_at_once(change, message):
    with pytest.raises(ValueError, match=message):
        Attacker(**{"logits_fn": row_model(), "images": IMAGES, "labels": LABELS, "threat": LINF} | change)


@pytest.mark.parametrize("indices", [[40], [-1], [1, 1], np.ones(40, bool)])
def test_bad_indices_are_refused_before_the_first_yield(indices):
    with pytest.raises(ValueError, match="indices="):
        Attacker(row_model(), IMAGES, LABELS, LINF).run("square", indices)


def test_a_misclassified_image_is_broken_as_it_is():
    broken, adversarial = outcome(Attacker(row_model(), IMAGES, (LABELS + 1) % 10, LINF), "fab-t", [39])
    assert broken[0] and (adversarial == IMAGES[39]).all()


NOISE = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (jax.nn.softmax, "probabilities"),
        (lambda z: z * jax.random.bernoulli(jax.random.key(0), 0.9, z.shape), "randomised"),  # dropout with one key
        (lambda z: z + NOISE.normal(size=(1, 10)), "randomised"),  # noise drawn in Python
        (lambda z: z.at[:, 0].add(20 * NOISE.normal()), "randomised"),  # a scalar, which is written into the program
        (lambda z: z - z.mean(axis=0, keepdims=True), "randomised"),  # BatchNorm in training mode
        (lambda z: z / z.std(), "randomised"),  # the batch changes only the logits' length
    ],
)
def test_a_model_that_is_unfit_for_autoattack_gets_a_warning(spoil, message):
    (warning,) = Attacker(lambda x: spoil(row_model()(x)), IMAGES, LABELS, LINF).warnings
    assert message in warning
    assert model_doubts(lambda x: spoil(row_model()(x)), IMAGES[:8]) == [warning]


def test_a_softmax_in_16_bits_is_noticed():
    (doubt,) = model_doubts(lambda x: jax.nn.softmax(row_model()(x).astype(jnp.bfloat16)), IMAGES[:8])
    assert "probabilities" in doubt


def test_a_16_bit_model_gets_a_warning():
    (warning,) = Attacker(lambda x: row_model()(x.astype(jnp.bfloat16)), IMAGES, LABELS, LINF).warnings
    assert "bfloat16" in warning


def test_doubts_about_a_sound_model_cost_one_compilation(caplog):
    weights = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
    with caplog.at_level(logging.WARNING), jax.log_compiles():
        assert model_doubts(lambda x: jax.nn.relu(row_model()(x)) @ weights, IMAGES[:4]) == []
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1


def test_channels_first_gets_a_warning():
    (warning,) = Attacker(lambda x: x.sum(axis=(1, 3)), IMAGES.transpose(0, 3, 1, 2), LABELS, LINF).warnings
    assert "channels first" in warning
