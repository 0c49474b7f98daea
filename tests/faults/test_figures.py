"""Each image keeps its label, and each figure is of the images that it seems to be of."""

import numpy as np
import pytest

from exgrad_jax import evaluate, train
from tests.faults import bars

pytestmark = pytest.mark.slow

CLEAN = {"model": bars.Linear(), "attacks": ["clean"]}


def test_a_run_on_arrays_knows_the_same_images_in_numbered_folders(run, tmp_path):
    assert evaluate(run, data=bars.write_folders(tmp_path / "folders", bars.arrays()), **CLEAN)["clean"] == 100


def test_a_run_on_numbered_folders_knows_the_same_images_as_arrays(tmp_path):
    folders = bars.write_folders(tmp_path / "folders", bars.arrays())
    run = train(bars.config(tmp_path / "run"), model=bars.Linear(), data=folders)
    assert evaluate(run, data=bars.arrays(), **CLEAN)["clean"] == 100


def test_classes_in_another_order_are_matched_by_name(run):
    data = bars.arrays()
    backwards = data | {name: 11 - data[name] for name in ("y_train", "y_test")} | {"classes": np.arange(12)[::-1]}
    assert evaluate(run, data=backwards, **CLEAN)["clean"] == 100


def test_a_sample_of_unequal_classes_estimates_the_whole_sets_accuracy(tmp_path):
    # Every image of the rare classes shows class 0, so the model is right on exactly 90%.
    labels = np.repeat([0, 1, 2, 3], [540, 20, 20, 20])
    data = bars.arrays(classes=4) | {"x_test": bars.draw(0 * labels, seed=1), "y_test": labels}
    results = bars.results(train(bars.config(tmp_path), model=bars.Linear(4), data=data))
    assert results["images"]["quick"] < results["images"]["pgd"] == 600
    assert results["pgd"] == 90 == pytest.approx(results["quick"], abs=10)


def test_a_set_that_holds_only_test_images_is_scored_whole(run, tmp_path):
    labels = np.arange(500) % 12
    images = bars.draw(labels, seed=2)
    np.savez(tmp_path / "test.npz", x_test=images, y_test=labels)
    for data in (bars.write_folder(tmp_path / "folder", images, labels), tmp_path / "test.npz"):
        entry = evaluate(run, data=data, **CLEAN)
        assert (entry["images"], entry["clean"]) == (500, 100)


def test_test_images_that_were_trained_on_are_counted(tmp_path, capsys):
    data = bars.arrays()
    data["x_test"][:7] = data["x_train"][:7]
    run = train(bars.config(tmp_path), model=bars.Linear(), data=data)
    assert "7 of the 48 test images are also among the training" in capsys.readouterr().out.split("epoch 1/")[0]
    whole = max(bars.results(run)["evaluations"], key=lambda entry: entry["images"])
    assert whole["also_in_training"] == 7
    others = {"x_test": data["x_train"][:30], "y_test": data["y_train"][:30]}
    assert evaluate(run, data=others, **CLEAN)["also_in_training"] == 30
