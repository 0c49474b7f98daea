import collections
import os
import signal

import numpy as np
import pytest

from exgrad_jax import autoattack, evaluate, load_dataset, load_model
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.backend.interrupts import Stopped
from exgrad_jax.cli import main
from exgrad_jax.evaluation.images import EvaluationSet, open_dataset
from exgrad_jax.evaluation.store import VerdictStore, standard_error
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.results import PAPER_COLUMNS
from tests import toys
from tests.training import runs

pytestmark = pytest.mark.slow


@pytest.fixture
def attacked(monkeypatch):
    """The images that each attack has finished."""
    finished, run = collections.defaultdict(list), Attacker.run

    def counting(self, attack, indices):
        for done in run(self, attack, indices):
            finished[attack] += done.indices.tolist()
            yield done

    monkeypatch.setattr(Attacker, "run", counting)
    return finished


def test_the_five_columns_are_those_of_the_attacks_alone_and_no_work_is_repeated(copy, attacked, capsys):
    main(["evaluate", str(copy), f"--model={runs.MODEL}"])
    results, work = Run(copy).results(), {name: list(indices) for name, indices in attacked.items()}
    assert {results["images"][name] for name in PAPER_COLUMNS} == {24}
    assert len(work["apgd-t"]) < 24 * results["clean"] / 100  # training has audited some
    assert all(len(set(indices)) == len(indices) for indices in work.values())
    assert "Cumulative" in capsys.readouterr().out

    test, logits_fn = open_dataset(Run(copy).config()).test, load_model(copy, model=runs.MODEL)
    images = test.pixels / np.float32(255)
    alone = {name: autoattack(logits_fn, images, test.labels, epsilon=0.1, attacks=[name]) for name in work}
    assert (results["apgd_ce"], results["apgd_t"]) == pytest.approx(
        [100 * alone[n].robust_accuracy for n in list(work)[:2]]
    )
    robust = np.all([result.robust for result in alone.values()], 0)
    assert 0 < results["autoattack"] == pytest.approx(100 * robust.mean())
    assert set(work["fab-t"]) < set(np.flatnonzero(alone["apgd-ce"].robust & alone["apgd-t"].robust))

    entry = evaluate(copy, model=runs.MODEL, save_adversarial=True)
    by_class = [100 * robust[test.labels == label].mean() for label in range(4)]
    assert [row["autoattack"] for row in entry["by_class"]] == pytest.approx(by_class)
    with np.load(next(copy.glob("evaluations/*adversarial*"))) as saved:
        assert np.abs(saved["adversarial"] - images).max() <= 0.1 + 1e-6
        np.testing.assert_array_equal(np.argmax(logits_fn(saved["adversarial"]), 1) == test.labels, robust)


def test_an_interrupted_evaluation_goes_on_where_it_stopped(copy, attacked, monkeypatch):
    settings = {"model": runs.MODEL, "attacks": ["apgd-t"], "batch_size": 2, "seed": 1}
    run = Attacker.run

    def interrupted(self, attack, indices):
        yield from run(self, attack, indices[:6])
        os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Attacker, "run", interrupted)
        evaluate(copy, **settings)
    assert len(attacked["apgd-t"]) == 6
    entry = evaluate(copy, **settings)
    assert len(set(attacked["apgd-t"])) == len(attacked["apgd-t"]) == round(24 * entry["clean"] / 100)


def test_other_threats_data_and_smaller_sets_are_recorded_beside_the_headline(copy, unbroken, tmp_path):
    np.savez(tmp_path / "other.npz", **toys.stripes(seed=1))
    for flag in ("--epsilon=8/255", "--epsilon=0.031", "--test-size=5", f"--data={tmp_path / 'other.npz'}"):
        main(["evaluate", str(copy), f"--model={runs.MODEL}", "--attacks=clean,pgd", flag])
    results, before = Run(copy).results(), unbroken.results()
    new = results.pop("evaluations")[len(before.pop("evaluations")) :]
    assert results == before
    assert [(entry["epsilon"], entry["images"]) for entry in new] == [(8 / 255, 24), (0.031, 24), (0.1, 5), (0.1, 24)]
    assert {(entry["norm"], entry["seed"], entry["checkpoint"]) for entry in new} == {("linf", 0, before["checkpoint"])}
    assert new[0]["pgd"] > before["pgd"]


def test_changed_or_unsuitable_data_is_refused(copy, tmp_path):
    np.savez(tmp_path / "changed.npz", **toys.stripes(seed=1))
    runs.edit_json(copy / "config.json", data=str(tmp_path / "changed.npz"))
    with pytest.raises(ValueError, match="have changed since the run"):
        evaluate(copy, model=runs.MODEL)
    with pytest.raises(ValueError, match="the model has no class '4'"):
        evaluate(copy, model=runs.MODEL, data=toys.stripes(classes=5))


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--attacks=fgsm", "must name some of"), ("--epsilon=8", "8/255"), ("--test-size=99", "from 1 to 24")],
)
def test_a_wrong_flag_is_named(copy, flag, message):
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", str(copy), f"--model={runs.MODEL}", flag])


def test_the_headline_is_the_worst_case_of_each_image_and_unknown_until_all_are_tried():
    store, images = VerdictStore(None, np.array([0, 0, 1, 1])), np.arange(4)
    store.table |= {"clean": np.int8([1, 1, 1, 1]), "apgd-ce": np.int8([0, 0, 1, 1]), "apgd-t": np.int8([1, 0, 0, 1])}
    assert store.summary(images, ["a", "b"])["autoattack"] is None
    store.table["fab-t"][3] = store.table["square"][3] = 1
    summary = store.summary(images, ["a", "b"])
    assert [summary[name] for name in ("apgd_ce", "apgd_t", "fab_t", "autoattack")] == [50, 50, None, 25]
    assert summary["cumulative"] == {"apgd_ce": 50, "apgd_t": 25, "fab_t": 25, "square": 25}


def test_the_sampling_error_is_the_binomial_one():
    assert standard_error(np.arange(10_000) < 2000) == pytest.approx(0.4, abs=1e-3)


@pytest.mark.parametrize("accuracies", [(0.95, 0.5), (0.6, 0.6), (0.3, 0.9)], ids=str)
@pytest.mark.parametrize("size", [30, 200])
def test_a_samples_error_covers_the_accuracy_of_a_set_with_unequal_classes(accuracies, size):
    """Each seed is a model that is right at random, with one chance for the large class and one for the others."""
    labels = np.random.RandomState(0).permutation(np.repeat(np.arange(5), [4500, 125, 125, 125, 125]))
    images = np.zeros((len(labels), 1, 1), np.uint8)
    test = EvaluationSet.of(load_dataset({"x_train": images, "y_train": labels, "x_test": images, "y_test": labels}))
    chances, gaps = np.where(test.split.labels == 0, *accuracies), []
    for seed in range(1000):
        right = np.random.RandomState(seed).rand(len(labels)) < chances
        gaps.append(100 * (right[test.sample(size)].mean() - right.mean()) / standard_error(right[test.sample(size)]))
    one, two = (np.mean(np.abs(gaps) <= errors) for errors in (1, 2))
    print(f"within one error: {one:.1%}, within two: {two:.1%}")
    assert 0.62 < one < 0.82 and two > 0.92


def test_tensorboard_has_each_epoch_once(unbroken):
    from tensorboardX.proto.event_pb2 import Event

    stream, losses = next(unbroken.path.glob("tensorboard/*tfevents*")).read_bytes(), []
    while stream:
        length = int.from_bytes(stream[:8], "little")
        event, stream = Event.FromString(stream[12 : 12 + length]), stream[16 + length :]
        losses += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "loss"]
    np.testing.assert_allclose(losses, [(line["epoch"], line["loss"]) for line in unbroken.metrics()], rtol=1e-6)
