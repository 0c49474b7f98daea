import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exgrad_jax import autoattack
from exgrad_jax.attacks.attacker import Attacker, Finished
from exgrad_jax.attacks.catalog import AUTOATTACK
from exgrad_jax.attacks.doubts import square_warning
from exgrad_jax.attacks.square import Square
from tests.attacks.toys import FIRST_ROBUST_ROW, ROW_EPSILON, assert_valid, linear_distances, row_data, row_model

pytestmark = pytest.mark.usefixtures("quick_compilation")
both_norms = pytest.mark.parametrize("norm", ["linf", "l2"])


def assert_robust_from(result, first):
    np.testing.assert_array_equal(result.robust, np.arange(40) >= first)


@both_norms
def test_the_row_model_gets_its_exact_robust_accuracy(norm):
    result = autoattack(row_model(), *row_data(), epsilon=ROW_EPSILON[norm], norm=norm)
    assert_robust_from(result, FIRST_ROBUST_ROW[norm])
    assert_valid(result, row_model(), *row_data(), ROW_EPSILON[norm], norm)
    assert list(result.cumulative_accuracy) == ["clean", *AUTOATTACK]
    assert result.standard and not result.warnings


@both_norms
def test_each_targeted_attack_finds_the_exact_answer_of_a_linear_model(norm):
    rng = np.random.default_rng(0)
    images = rng.uniform(-0.3, 1.3, (40, 10, 10, 1)).clip(0, 1).astype(np.float32)  # Many pixels lie on a wall.
    weights = rng.normal(size=(100, 10)).astype(np.float32)

    def model(x):
        return x.reshape(len(x), -1) @ weights

    labels = model(images).argmax(axis=1)
    distances = linear_distances(weights, images, labels, norm)
    epsilon = np.median(distances)
    clear = abs(distances / epsilon - 1) > 0.02
    for attack in ("apgd-t", "fab-t"):
        result = autoattack(model, images, labels, epsilon=epsilon, norm=norm, attacks=[attack])
        np.testing.assert_array_equal(result.robust[clear], distances[clear] > epsilon)
        assert_valid(result, model, images, labels, epsilon, norm)
        assert not result.standard


@pytest.mark.parametrize(("classes", "norm"), [(2, "l2"), (3, "linf"), (4, "linf"), (8, "l2")])
def test_few_classes_use_fewer_targets(classes, norm):
    attacks = AUTOATTACK if classes in (3, 4) else AUTOATTACK[1:3]
    with pytest.warns(UserWarning, match=f" {classes - 1} .*targets"):
        result = autoattack(
            row_model(classes), *row_data(classes), epsilon=ROW_EPSILON[norm], norm=norm, attacks=attacks
        )
    assert_robust_from(result, FIRST_ROBUST_ROW[norm])
    assert result.standard == (classes == 4)


def test_the_targets_are_the_nine_likeliest_of_a_thousand_classes():
    classes = 1000

    def model(x):  # The first pixel raises one class: that ranked 10th if the second is bright, else the 11th.
        ranks = jnp.arange(classes)[None, ::-1]
        return 200 * (x[:, 0, 0] - 0.5) * (ranks == jnp.where(x[:, 1, 0] > 0.5, 9, 10)) - ranks

    images = np.full((2, 2, 1, 1), 0.5)
    images[:, 1, 0, 0] = 1, 0
    result = autoattack(model, images, np.full(2, classes - 1), epsilon=0.1, attacks=["fab-t"])
    assert result.robust.tolist() == [False, True]


def test_dlr_sees_through_scaled_logits_where_cross_entropy_does_not():
    result = autoattack(lambda x: 1000 * row_model()(x), *row_data(), epsilon=0.1, attacks=AUTOATTACK[:2])
    assert result.cumulative_accuracy["apgd-ce"] > 0.8
    assert_robust_from(result, 20)


@both_norms
def test_square_alone_breaks_most_of_what_can_be_broken(norm):
    result = autoattack(row_model(), *row_data(), epsilon=ROW_EPSILON[norm], norm=norm, attacks="square")
    assert 23 <= result.robust.sum() <= 27 and not result.warnings


@pytest.mark.parametrize(("norm", "attack", "first"), [("linf", "fab-t", 20), ("l2", "apgd-t", 13)])
def test_wide_images(norm, attack, first):
    result = autoattack(row_model(), *row_data(width=30), epsilon=ROW_EPSILON[norm], norm=norm, attacks=[attack])
    assert_robust_from(result, first)


def test_a_start_that_already_wins_counts(monkeypatch):
    monkeypatch.setattr(Square, "passes", 1)
    images, labels = (a[:1] for a in row_data())

    def model(x):  # Wrong once every pixel has moved.
        return row_model()(x) - 100 * jnp.eye(10)[:1] * abs(x - images).min(axis=(1, 2))

    result = autoattack(model, images, labels, epsilon=0.4, attacks=["square"])
    assert not result.robust.any()
    assert_valid(result, model, images, labels, 0.4, "linf")


def test_the_figure_is_the_worst_case_of_each_image(monkeypatch):
    breaks, asked = {"apgd-ce": [0, 1], "fab-t": [1, 2]}, []

    def run(self, attack, indices):
        asked.append(indices.tolist())
        yield Finished(indices, np.isin(indices, breaks[attack]), self.images[indices])

    monkeypatch.setattr(Attacker, "run", run)
    result = autoattack(row_model(), *(a[:4] for a in row_data()), epsilon=0.1, attacks=["fab-t", "apgd-ce"])
    assert asked == [[0, 1, 2, 3], [2, 3]]
    assert result.cumulative_accuracy == {"clean": 1.0, "apgd-ce": 0.5, "fab-t": 0.25}
    assert result.robust_accuracy == 0.25


def test_misclassified_images_are_not_attacked():
    images, labels = row_data()
    result = autoattack(row_model(), images, (labels + 1) % 10, epsilon=0.1)
    assert set(result.cumulative_accuracy.values()) == {0.0}
    np.testing.assert_array_equal(result.adversarial, images)


@pytest.mark.parametrize(
    ("block", "sign"),
    [(jax.lax.stop_gradient, "zero gradient .* 3. of"), (lambda x: x + jnp.sqrt(x - x), "NaN or infinite gradient")],
)
def test_blocked_gradients_leave_valid_images_and_warnings(block, sign):
    with pytest.warns(UserWarning) as issued:
        result = autoattack(lambda x: row_model()(block(x)), *row_data(), epsilon=0.1)
    assert [str(warning.message) for warning in issued] == result.warnings
    assert any(re.search(sign, warning) for warning in result.warnings)
    assert "Square" in result.warnings[-1]
    assert 22 <= result.robust.sum() <= 28
    assert_valid(result, row_model(), *row_data(), 0.1, "linf")


def test_square_may_take_a_fifth_of_a_point_without_a_warning():
    assert square_warning(20, 10_000) is None
    assert "21 of 10000" in square_warning(21, 10_000)


@pytest.mark.parametrize(("pixel", "message"), [(1.5, "must lie in"), (0.0, "for clean image 39")])
def test_a_bad_last_image_is_refused_before_any_attack(pixel, message, monkeypatch):
    monkeypatch.delattr(Attacker, "run")
    images, labels = row_data()
    images[39, 0, 0] = pixel
    with pytest.raises(ValueError, match=message):
        autoattack(lambda x: row_model()(jnp.log(x)), images, labels, epsilon=0.1, batch_size=4)


@pytest.mark.parametrize("attacks", [[], ["apgd"], "pgd"])
def test_unknown_attacks_are_refused(attacks):
    with pytest.raises(ValueError, match="Choose from apgd-ce"):
        autoattack(row_model(), *row_data(), epsilon=0.1, attacks=attacks)
