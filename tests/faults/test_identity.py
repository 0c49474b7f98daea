"""A stored result is never taken for that of another model, other data or another attack."""

import importlib
import json
import sys

import jax
import numpy as np
import pytest

from exgrad_jax import evaluate, load_model, train
from tests.faults import bars

pytestmark = pytest.mark.slow

NETS = """
import numpy as np
from tests.faults.bars import Linear, UpsideDown

def Net(classes, image_shape, key):
    layer = {{"kernel": np.full((144, classes), {weight}, np.float32), "bias": np.zeros(classes, np.float32)}}
    return {module}(classes), {{"params": {{"Dense_0": layer}}}}
"""


def test_another_model_with_the_same_weights_is_refused(run):
    before = bars.results(run)
    with pytest.raises(ValueError, match="not the model that the run trained"):
        evaluate(run, model=bars.UpsideDown(), data=bars.arrays(), attacks=["apgd-t"])
    with pytest.raises(ValueError, match="not the model that the run trained"):
        load_model(run, model=bars.UpsideDown())
    assert bars.results(run) == before


def test_a_model_with_other_gradients_gets_no_stored_verdict_but_can_be_loaded(run):
    class Masked(bars.Linear):
        def prepared(self, images):
            return jax.lax.stop_gradient(super().prepared(images))

    with pytest.raises(ValueError, match="gives other gradients"):
        evaluate(run, model=Masked(), data=bars.arrays(), attacks=["pgd"])
    assert load_model(run, model=Masked())(bars.draw([7])[..., None] / 255).argmax() == 7


def test_the_same_model_is_known_under_another_name_and_with_other_rounding(run):
    class Reordered(bars.Linear):
        def prepared(self, images):
            return 4 * images - 1.4

    assert evaluate(run, model=Reordered(), data=bars.arrays(), attacks=["clean"])["clean"] == 100


@pytest.mark.parametrize("edit", [{"module": "UpsideDown"}, {"weight": 0.02}], ids=["forward pass", "weights"])
def test_an_edited_model_is_another_run(tmp_path, monkeypatch, edit):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def train_after(edit, **settings):
        (tmp_path / "nets.py").write_text(NETS.format(**{"module": "Linear", "weight": 0.01} | edit))
        sys.modules.pop("nets", None)
        importlib.invalidate_caches()
        return train(bars.config(**{"out": None, "model": "nets:Net"} | settings), data=bars.arrays())

    first, second = train_after({}), train_after(edit)
    assert first.path != second.path
    assert [train_after(text).path for text in ({}, edit)] == [first.path, second.path]
    with pytest.raises(ValueError, match="holds another run"):
        train_after(edit, out=first.path)
    assert list(bars.report_rows(["runs"], tmp_path / "report").values()) == [1, 1]


def test_fine_tuning_two_checkpoints_gives_two_rows_and_seeds_of_one_are_pooled(tmp_path):
    module = bars.Linear()
    for number, (checkpoint, seed) in enumerate([(0, 0), (1, 0), (0, 1)]):
        variables = module.init(jax.random.key(checkpoint), np.zeros((1, 12, 12, 1)))
        variables = jax.tree.map(lambda leaf: leaf + np.linspace(0, 0.01, leaf.size).reshape(leaf.shape), variables)
        train(bars.config(tmp_path / f"runs/{number}", seed=seed), model=(module, variables), data=bars.arrays())
    assert sorted(bars.report_rows([tmp_path / "runs"], tmp_path / "report").values()) == [1, 2]


def test_streamed_files_are_known_by_their_content(tmp_path):
    data = bars.arrays()
    folder = bars.write_folders(tmp_path / "bars", data, "bmp")
    run = train(bars.config(tmp_path / "run", image_size=12), model=bars.Linear(), data=folder)
    noise = np.random.RandomState(0).randint(256, size=data["x_test"].shape, dtype=np.uint8)
    other = bars.write_folders(tmp_path / "noise", data | {"x_test": noise}, "bmp")
    assert evaluate(run, model=bars.Linear(), data=other, attacks=["clean"])["clean"] < 30
    assert bars.results(run)["clean"] == 100

    bars.write_folder(folder / "test", noise, data["y_test"], "bmp")
    with pytest.raises(ValueError, match="have changed since the run"):
        evaluate(run, model=bars.Linear(), attacks=["clean"])


def test_the_verdicts_of_another_version_of_an_attack_are_not_reused(run):
    (path,) = run.path.glob("evaluations/epoch-*.npz")
    with np.load(path) as file:
        stored = dict(file)
    np.savez(path, **stored | {"pgd": 0 * stored["pgd"], "versions": json.dumps({"pgd": 0})})
    assert evaluate(run, model=bars.Linear(), data=bars.arrays(), attacks=["pgd"])["pgd"] == 100
