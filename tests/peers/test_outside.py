"""Opening a model that was trained elsewhere, and opening a run's weights again with others frozen."""

from unittest import mock

import jax
import numpy as np
import pytest
import torch
from torch import nn

from exgrad_jax import Config
from exgrad_jax.backend.devices import Devices
from exgrad_jax.console import Console
from exgrad_jax.data import arrays
from exgrad_jax.evaluation import outside
from exgrad_jax.evaluation.trained import open_trained
from exgrad_jax.training.introduction import introduce
from exgrad_jax.training.setup import prepare
from tests.data import samples
from tests.peers.modules import Function


def module(frozen=None, activation=nn.ReLU):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    made = nn.Sequential(*layers, nn.Linear(4, 3))
    if frozen is not None:
        made[frozen].requires_grad_(False)
    return made


def opened(model, data, out, image_size=None):
    return outside.Outside.open(model, data, None, None, Devices(), out=out, image_size=image_size)


def store(found):
    with found.run.locked():
        found.store()
    return found


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return store(opened(module(frozen=0), samples.arrays(), tmp_path_factory.mktemp("stored") / "run"))


def test_the_data_is_loaded_once_and_the_model_is_fingerprinted_once(tmp_path):
    np.savez(tmp_path / "data.npz", **samples.arrays())
    with (
        mock.patch.object(arrays, "read_npz", wraps=arrays.read_npz) as read,
        mock.patch.object(outside, "fingerprints", wraps=outside.fingerprints) as measure,
    ):
        found = store(opened(module(), tmp_path / "data.npz", tmp_path / "run"))
    assert (read.call_count, measure.call_count) == (1, 1)
    assert found.run.checkpoint("best").fingerprints.keys() == {"logits", "gradients"}


@pytest.mark.parametrize("kind", ["files", "arrays"])
def test_the_same_images_have_one_hash_at_any_size_and_other_images_have_another(tmp_path, kind):
    def data(start):
        if kind == "arrays":
            return {"x_test": samples.numbered(3, start), "y_test": np.arange(3)}
        samples.write_classes(tmp_path / f"from{start}", {"ant": 1, "bee": 1, "cat": 1}, start)
        return tmp_path / f"from{start}"

    model, first = Function(lambda x: x.mean((2, 3))), data(0)
    whole, resized, other = (
        opened(model, images, tmp_path / "run", size).record.dataset.content
        for images, size in ((first, None), (first, 6), (data(1), None))
    )
    assert whole == resized != other


def test_a_module_with_other_weights_frozen_is_the_same_model(stored):
    trained = open_trained(stored.run, model=module(frozen=5))
    # Other hosts receive the weights in the structure of their own network.
    assert jax.tree.structure(trained.weights) == jax.tree.structure(trained.network.init())
    np.testing.assert_array_equal(trained.weights.statistics["5.bias"], module()[5].bias.detach())
    assert trained.digest == stored.trained.digest  # so its verdicts still count


def test_training_starts_from_it_and_counts_both_kinds_of_frozen_weight(stored, tmp_path, capsys):
    blank = module(frozen=5)
    nn.init.zeros_(blank[0].weight), nn.init.zeros_(blank[5].weight)
    setup = prepare(Config(init=stored.run.path, freeze=r"^1\.bias", out=tmp_path), model=blank, data=samples.arrays())
    np.testing.assert_array_equal(setup.initial_weights.params["0.weight"], module()[0].weight.detach())
    np.testing.assert_array_equal(setup.initial_weights.statistics["5.weight"], module()[5].weight.detach())
    introduce(setup, Console())
    header = "".join(capsys.readouterr())
    assert f"{16 + 8 + 15} parameters" in header and "frozen  3 of 6 tensors, in 5, 1" in header


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, "evaluated a model that is not built in"),
        (module(activation=nn.Tanh), "not the model that the run evaluated"),
        (nn.Sequential(module()), "holds the evaluation of"),
    ],
)
def test_a_refusal_does_not_say_that_the_model_was_trained_here(stored, model, message):
    with pytest.raises(ValueError, match=message) as refusal:
        open_trained(stored.run, model=model)
    assert "train" not in str(refusal.value).replace(str(stored.run.path), "")
