import dataclasses
import json
import logging
import re

import jax
import numpy as np
import pytest
from flax import nnx

from exgrad_jax import Config, load_model, train
from exgrad_jax.backend import devices
from exgrad_jax.cli import main
from exgrad_jax.console import Console
from exgrad_jax.data.dataset import Split
from exgrad_jax.runs import metrics
from exgrad_jax.training import cost
from exgrad_jax.training.feed import feed
from exgrad_jax.training.introduction import introduce, warn_if_long
from exgrad_jax.training.setup import prepare
from experiments import cifar10
from tests import toys
from tests.training import runs


def test_a_run_learns_and_records_each_epoch(unbroken):
    lines = [json.loads(line) for line in (unbroken.path / "metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4]
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.1, 0.1, 0.01, 0.001])
    assert lines[-1]["loss"] < 0.7 * lines[0]["loss"]
    assert all(line["beta_clean_min"] <= line["beta_clean"] <= line["beta_clean_max"] for line in lines)
    assert (unbroken.path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_results_are_those_of_the_stored_model_and_pgd_does_not_stand_alone(unbroken):
    arrays, results = toys.stripes(), unbroken.results()
    logits = load_model(unbroken, model=runs.MODEL)(arrays["x_test"] / np.float32(255))
    assert results["clean"] == pytest.approx(100 * np.mean(np.argmax(logits, 1) == arrays["y_test"]))
    assert results["clean"] > 75 and results["pgd"] < results["clean"]
    assert [results["images"][name] for name in ("clean", "pgd", "quick", "autoattack")] == [24, 24, 10, None]
    (few,) = (entry for entry in results["evaluations"] if entry["images"] == 10)
    assert None not in (few["clean"], few["pgd"], few["quick"])


def test_the_papers_recipe_ends_with_quick_on_every_test_image():
    assert cost.quick_images(cifar10.PRESET, 49_000, 10, 10_000) == 10_000
    # A tenth of two epochs is 323,400 passes. 400 survivors take 301 each, and an audit of 20 takes 9,720 each.
    assert cost.quick_images(dataclasses.replace(cifar10.PRESET, epochs=2), 49_000, 10, 10_000) == 801


@pytest.mark.slow
def test_the_step_compiles_once_and_validation_chooses_the_epoch(data, tmp_path, monkeypatch, caplog, capsys):
    runs.script_scores(monkeypatch, val=[10.0, 60.0, 20.0], test=[10.0, 20.0, 70.0])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        run = train(runs.config(data, tmp_path, epochs=3, test_curves=True, method="awp"))
    assert sum("Finished XLA compilation of jit(step)" in message for message in caplog.messages) == 1
    assert sum("Finished XLA compilation of jit(shuffle)" in message for message in caplog.messages) == 1
    assert (run.results()["checkpoint"], run.results()["chosen_by"]) == ("epoch-0002", "val-pgd")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["epoch-0002", "epoch-0003"]
    assert metrics.best_epoch(run.metrics(), "test-pgd") == 3
    assert [line["learning_rate"] for line in run.metrics()] == pytest.approx([0.1, 0.01, 0.001])
    assert run.metrics()[0]["p_clean"] is None
    shown = capsys.readouterr().out
    assert [line.split()[0] for line in shown.splitlines()[:3]] == ["device", "model", "data"]
    assert "collapsed from 60.0% to 20.0% in epoch 3" in shown
    assert "chosen by PGD accuracy on held-out images" in shown
    assert f"exgrad evaluate {tmp_path} --model={runs.MODEL}" in shown


@pytest.mark.slow
def test_fewer_images_than_a_batch_train_from_python(tmp_path):
    config = Config(out=tmp_path, epochs=2, method="pgd-at", select="val-margin", norm="l2")
    run = train(config, model=toys.Tiny(classes=4), data=toys.stripes(train=20, test=4))
    assert run.record().images_per_step == run.record().dataset.images["train"] < 20
    assert run.config().epsilon == 0.5
    assert all(line["val_margin"] <= line["val_clean"] for line in run.metrics())


def test_an_epoch_has_no_image_twice_and_its_own_order():
    numbers = np.arange(22, dtype=np.int32)
    split = Split(numbers.astype(np.uint8).reshape(22, 1, 1, 1), numbers)
    with feed(Config(), split, None, 4, 0, devices.Devices()) as batches:
        images, labels = np.moveaxis([[np.ravel(part) for part in next(batches)] for _ in range(10)], 1, 0)
    np.testing.assert_array_equal(images, labels)
    first, second = labels.reshape(2, 20)
    assert len(set(first)) == len(set(second)) == 20
    assert first.tolist() != second.tolist()


def test_a_cpu_is_told_how_long_the_preset_takes_and_of_an_idle_gpu(tmp_path, monkeypatch, capsys):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho NVIDIA H100\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(devices, "_usual_rate", lambda: 0.75e11)
    images, labels = np.zeros((3000, 32, 32, 3), np.uint8), np.arange(3000) % 10
    arrays = {"x_train": images, "y_train": labels, "x_test": images[:10], "y_test": labels[:10]}
    setup = prepare(dataclasses.replace(cifar10.PRESET, out=tmp_path / "run"), data=arrays)
    introduce(setup, Console())
    warn_if_long(setup, 0, Console())
    shown = capsys.readouterr().out
    assert "roughly 3 days" in shown  # 200 epochs x 2,688 images x 33 passes x 1.69 GFLOP, at 100 GFLOP/s
    assert "--model=small-cnn --epochs=2" in shown
    assert "NVIDIA H100, but JAX is not using it" in shown
    warn_if_long(setup, setup.total_steps - 21, Console())  # the last epoch takes 25 minutes
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"radius": 0.5}, "at least 1/sqrt(3)"),
        ({"epsilon": 8}, "Did you mean 8/255?"),
        ({"epsilon": 128, "norm": "l2"}, "Did you mean 128/255?"),
        ({"beta_clean": -0.6}, "outside the domain"),
        ({"beta_clean": 0, "method": "awp"}, "--beta-clean=0.0 would be ignored"),
        ({"precision": "bfloat16", "response": "probe"}, "needs float32"),
        ({"epochs": 0}, "--epochs=0 must be a whole number, 1 or more"),
        ({"weight_decay": -1}, "zero or more"),
        ({"augment": "flips"}, "'flips' is unknown"),
        ({"model": "wrn-27-4"}, "6n + 4"),
        ({"model": "nowhere:net"}, "cannot be imported"),
        ({"data": "absent.npz"}, "does not exist"),
        ({"test_size": 25}, "from 1 to 24"),
        ({"distributed": "node1"}, "HOST:PORT,COUNT,INDEX"),
    ],
    ids=str,
)
def test_a_wrong_flag_gets_one_line_and_leaves_nothing(data, tmp_path, change, message):
    with pytest.raises(SystemExit) as stop:
        main(runs.flags(**{"data": data, "out": tmp_path / "runs" / "new"} | change))
    assert message in stop.value.code and "\n" not in stop.value.code
    assert not list(tmp_path.iterdir())


def test_a_model_that_the_step_refuses_leaves_nothing(data, tmp_path):
    class Half(toys.Tiny):
        def __call__(self, images, train):
            return super().__call__(images.astype("bfloat16"), train)

    with pytest.raises(ValueError, match="needs float32"):
        train(runs.config(data, tmp_path / "runs" / "new", response="probe"), model=Half(classes=4))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words", ["Error allocating device buffer: 2.00G", "Error loading program: 12.5G at the bottom"]
)
def test_a_tpu_that_runs_out_of_memory_is_understood(words):
    with pytest.raises(MemoryError, match="Use less"), devices.memory_advice("Use less."):
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {words}")


def test_running_out_of_memory_names_the_flags_that_help(data, tmp_path, monkeypatch):
    monkeypatch.setattr("exgrad_jax.training.train._train", lambda *_: jax.numpy.ones(2**48).block_until_ready())
    with pytest.raises(SystemExit, match="ran out of memory. Try a smaller --batch-size"):
        main(runs.flags(data, tmp_path / "run"))


class Unsteady(nnx.Module):
    """An image's logits change with noise, or with the rest of its batch."""

    def __init__(self, noisy):
        self.noisy, self.rngs, self.head = noisy, nnx.Rngs(0), nnx.Linear(36, 4, rngs=nnx.Rngs(1))

    def __call__(self, images):
        shift = 0.1 * jax.random.normal(self.rngs(), images.shape) if self.noisy else images.mean(0)
        return self.head((images - shift).reshape(len(images), -1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model looks randomised")
@pytest.mark.parametrize("noisy", [True, False])
def test_rand_is_suggested_only_for_a_model_that_draws_random_numbers(data, tmp_path, capsys, noisy):
    train(runs.config(data, tmp_path, model=None, epochs=1, method="pgd-at"), model=Unsteady(noisy))
    (advice,) = re.findall("For AutoAttack on all.*", capsys.readouterr().out)
    assert ("--attacks=rand" in advice) == noisy
