"""quick, rand, several radii, transfer and budgets, on linear models whose answers are known."""

import collections

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import stats

from exgrad_jax import autoattack, evaluate, load_model, train
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.cli import main
from exgrad_jax.evaluation.images import open_dataset, open_test_set
from exgrad_jax.evaluation.store import image_scores
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.results import own_curve
from tests.attacks.toys import linear_distances
from tests.reporting.folders import read_csv
from tests.training import runs

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(64, 192, (60, 4, 4), np.uint8)
IMAGES = PIXELS.reshape(60, -1) / 255


class Linear(nnx.Module):
    def __init__(self, weights, noise=0.0):
        self.weights, self.noise, self.rngs = nnx.Param(np.float32(weights)), noise, nnx.Rngs(0)

    def __call__(self, images):
        noise = self.noise * jax.random.normal(self.rngs(), images.shape) if self.noise else 0
        return (images + noise).reshape(len(images), -1) @ self.weights[...]


def problem(classes, seed=1):
    weights = np.random.default_rng(seed).normal(size=(16, classes))
    weights -= weights.mean(axis=0)
    labels = np.argmax(IMAGES @ weights, 1)
    return weights, labels, {"x_test": PIXELS, "y_test": labels}


@pytest.fixture
def survived(monkeypatch):
    """The images that have withstood each attack, once for each time."""
    found, run = collections.defaultdict(list), Attacker.run

    def counting(self, attack, indices):
        for done in run(self, attack, indices):
            found[attack] += done.indices[~done.broken].tolist()
            yield done

    monkeypatch.setattr(Attacker, "run", counting)
    return found


@pytest.mark.parametrize(("norm", "radii"), [("linf", [0, 0.01, 0.03, 0.06]), ("l2", [0.03, 0.1, 0.2])])
def test_a_curve_has_the_closed_form_and_no_image_withstands_an_attack_twice(norm, radii, survived, tmp_path):
    weights, labels, data = problem(4)
    settings = {"model": Linear(weights), "data": data, "out": tmp_path, "norm": norm, "epsilon": radii[::-1]}
    points = evaluate(attacks=["pgd", "apgd-t"], **settings)
    distances = linear_distances(weights, IMAGES, labels, norm)
    expected = [100 * np.mean(distances > radius) for radius in radii]
    assert len(set(expected)) == len(radii) and [point["epsilon"] for point in points] == radii
    assert [point["apgd_t"] for point in points] == pytest.approx(expected)
    assert all(0 <= point["pgd"] - point["apgd_t"] < 10 for point in points)
    assert len(survived["apgd-t"]) == len(set(survived["apgd-t"])) == np.sum(distances > min(filter(None, radii)))

    evaluate(attacks=["quick"], **settings)
    stored = own_curve(Run(tmp_path))
    assert [point["quick"] for point in stored] == [point["apgd_t"] for point in stored] == pytest.approx(expected)
    assert Run(tmp_path).results()["apgd_t"] == pytest.approx(expected[-1])


def test_rand_has_the_closed_form_at_each_radius(tmp_path):
    weights, _, data = problem(2)
    normal = weights[:, 1] - weights[:, 0]
    settings = {"model": Linear(weights, 0.1), "data": data, "out": tmp_path, "attacks": "rand", "apgd_steps": 2}
    few = evaluate(model=settings["model"], data=data, out=tmp_path, attacks="pgd", epsilon=0.05, test_size=10)
    points = evaluate(epsilon=[0.02, 0.05], **settings)
    assert np.nanmean(100 * image_scores(Run(tmp_path), few, "clean")) == few["clean"]
    assert evaluate(epsilon=0.05, test_size=10, **settings)["pgd"] is None
    entry = evaluate(epsilon=0.05, save_adversarial=True, **settings)

    test = open_test_set(Run(tmp_path).record(), data).split  # in the order of its samples
    images = test.pixels.reshape(60, -1) / 255

    def accuracy(radius):
        return 100 * stats.norm.cdf((abs(images @ normal) - radius * abs(normal).sum()) / np.linalg.norm(normal) / 0.1)

    figures = [entry["clean"], *(point["rand"] for point in points)]
    assert figures == pytest.approx([accuracy(radius).mean() for radius in (0, 0.02, 0.05)], abs=1.5)
    assert entry["rand"] == points[1]["rand"] and not any("randomised" in one for one in entry["warnings"])
    assert np.abs(100 * image_scores(Run(tmp_path), entry, "rand") - accuracy(0.05)).max() < 20
    with np.load(next(tmp_path.glob("evaluations/*adversarial*"))) as saved:
        corners = images - 0.05 * np.outer(2 * test.labels - 1, np.sign(normal))
        np.testing.assert_allclose(saved["adversarial"].reshape(60, -1), corners, atol=1e-6)


def test_transfer_judges_the_other_models_strongest_points(tmp_path):
    """The source has its classes the other way round. Its best point is a corner, however early it is fooled."""
    (weights, labels, data), other = problem(2), problem(2)[0] + problem(2, seed=2)[0] / 2
    source, common = Linear(other[:, ::-1]), {"data": data, "epsilon": 0.05, "attacks": "clean"}
    evaluate(model=source, out=tmp_path / "source", name="other", model_classes=["1", "0"], **common)
    settings = common | {"model": Linear(weights), "out": tmp_path / "own"}
    with pytest.raises(ValueError, match="--transfer-model=module:factory"):
        evaluate(transfer_from=tmp_path / "source", **settings)
    evaluate(transfer_from=tmp_path / "source", transfer_model=source, **settings)
    with pytest.raises(ValueError, match="this model's own weights"):
        evaluate(transfer_from=tmp_path / "own", transfer_model=settings["model"], **settings)
    corners = IMAGES - 0.05 * np.outer(2 * labels - 1, np.sign(other[:, 1] - other[:, 0]))
    expected = 100 * np.mean(np.argmax(corners @ weights, 1) == labels)
    entry = evaluate(**settings | {"attacks": "apgd-ce"})
    assert [(one["from"], one["accuracy"]) for one in entry["transfers"]] == [("other", pytest.approx(expected))]
    assert entry["apgd_ce"] < expected < 100 and not any("masked" in warning for warning in entry["warnings"])


def test_another_budget_repeats_only_its_own_attack_and_leaves_the_headline(copy, survived, capsys):
    standard = evaluate(copy, model=runs.MODEL, attacks="autoattack", test_size=12)
    before = Run(copy).results()
    survived.clear()
    flags = ["evaluate", f"--model={runs.MODEL}", "--attacks=autoattack", "--test-size=12"]
    main([*flags, "--square-queries=50", "--epsilon", "0.1", str(copy)])
    after = Run(copy).results()
    entry = after["evaluations"].pop()
    assert after == before and list(survived) == ["square"] and "--square-queries=50" in capsys.readouterr().out
    assert entry["budget"] == {"square_queries": 50} and not entry["standard"]
    main(["report", str(copy), f"--out={copy.parent / 'report'}"])
    note = f"AutoAttack with --square-queries=50 gives {entry['autoattack']:.2f} on 12 images."
    assert note in read_csv(copy.parent / "report/accuracy.csv", "mean")[0]["notes"]
    survived.clear()
    assert evaluate(copy, model=runs.MODEL, attacks="autoattack", test_size=12) == standard and not survived
    with pytest.raises(SystemExit, match="--eot-samples has no effect on --attacks=autoattack"):
        main([*flags, "--eot-samples=5", str(copy)])


def test_quick_gives_no_bound_when_no_image_is_left(copy, capsys):
    assert evaluate(copy, model=runs.MODEL, attacks="quick", test_size=10, epsilon=0.9)["quick"] == 0
    said = capsys.readouterr().out
    assert "No image withstood quick" in said and "points lower" not in said


def test_training_ends_with_quick_and_its_images_can_be_saved(copy, capsys):
    results, test = Run(copy).results(), open_dataset(Run(copy).config()).test
    logits_fn, images = load_model(copy, model=runs.MODEL), test.pixels[:10] / np.float32(255)
    robust = autoattack(logits_fn, images, test.labels[:10], epsilon=0.1).robust
    assert (results["quick"], results["images"]["quick"]) == (pytest.approx(100 * robust.mean()), 10)
    assert results["autoattack"] is None
    entry = evaluate(copy, model=runs.MODEL, attacks="quick", test_size=10, save_adversarial=True)
    assert f"at most {entry['quick_audit']['bound']:.2f} points lower" in capsys.readouterr().out
    np.testing.assert_array_equal(image_scores(Run(copy), entry, "quick"), [*robust, *[np.nan] * 14])
    evaluate(copy, model=runs.MODEL, attacks="pgd", pgd_steps=1, test_size=10, save_adversarial=True)
    with np.load(next(copy.glob("evaluations/*adversarial-10-quick.npz"))) as saved:
        np.testing.assert_array_equal(saved["clean"], images)
        np.testing.assert_array_equal(np.argmax(logits_fn(saved["adversarial"]), 1) == test.labels[:10], robust)


def test_val_quick_is_autoattacks_figure_on_the_held_out_images(data, tmp_path):
    run = train(runs.config(data, tmp_path, select="val-quick", epochs=2, val_size=16))
    val, scores = open_dataset(run.config()).val, [line["val_quick"] for line in run.metrics()]
    result = autoattack(load_model(run, model=runs.MODEL), val.pixels / np.float32(255), val.labels, epsilon=0.1)
    assert 0 < max(scores) == pytest.approx(100 * result.robust_accuracy)
    assert run.results()["chosen_by"] == "val-quick"
