"""No work is lost, and no message misleads."""

import io
import logging
import sys

import numpy as np
import pytest
from flax import nnx

from exgrad_jax import evaluate, load_model, train
from exgrad_jax.cli import main
from tests import processes
from tests.faults import bars

pytestmark = pytest.mark.slow

ITS_OWN = {"model": bars.Linear(), "data": bars.arrays()}


def test_a_run_works_under_any_path(tmp_path):
    run = train(bars.config(tmp_path / "thesis [2026]" / "a*b?{c}#1%20 é,=@'"), **ITS_OWN)
    assert evaluate(run, attacks=["clean"], checkpoint="last", **ITS_OWN)["clean"] == 100


def evaluate_many_classes(folder, count):
    """Prints the peak memory in KiB."""
    import resource

    labels = np.arange(int(count))
    data = {"x_test": bars.draw(labels % 12)[:, :2, :2], "y_test": labels}
    evaluate(folder, attacks=["clean"], model=bars.Linear(20_000), data=many_classes() | data)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def many_classes():
    labels = np.arange(20_100) % 20_000
    images = np.random.RandomState(0).randint(256, size=(len(labels), 2, 2), dtype=np.uint8)
    return {"x_train": images, "y_train": labels, "x_test": images[:10] // 2, "y_test": labels[:10]}


def test_an_evaluations_memory_does_not_grow_with_the_test_set(tmp_path):
    config = bars.config(tmp_path, epochs=1, batch_size=512, val_size=10, attack_steps=0)
    train(config, model=bars.Linear(20_000), data=many_classes())
    few, many = (int(processes.call(evaluate_many_classes, tmp_path, n, devices=1).split()[-1]) for n in (1000, 10_000))
    assert many < 1.15 * few


def test_a_class_name_that_the_terminal_cannot_show_loses_nothing(tmp_path, monkeypatch):
    own = {"model": bars.Linear(), "data": bars.arrays() | {"classes": [f"猫{number}" for number in range(12)]}}
    run = train(bars.config(tmp_path), **own)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    evaluate(run, attacks=["pgd"], save_adversarial=True, **own)
    assert list(tmp_path.glob("evaluations/*adversarial*"))


def test_a_bucket_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL, but only local folders work"):
        train(bars.config("gs://bucket/run"), **ITS_OWN)
    assert not list(tmp_path.iterdir())


def test_damaged_metrics_are_named_and_the_advice_mends_them(run, tmp_path):
    path, report = run.path / "metrics.jsonl", ["report", str(run.path), f"--out={tmp_path / 'report'}"]
    before = run.metrics()
    path.write_bytes(path.read_bytes()[:-50] + bytes(50))
    with pytest.raises(SystemExit, match="metrics.jsonl is damaged.*Delete it"):
        main(report)
    path.unlink()
    main(report)
    assert run.metrics() == before


@pytest.mark.parametrize("place", [0.1, 0.5, 0.9])
def test_damaged_verdicts_are_named_and_the_advice_mends_them(run, place):
    (path,) = run.path.glob("evaluations/epoch-*.npz")
    content = bytearray(path.read_bytes())
    start = int(place * len(content))
    content[start : start + 60] = bytes(range(60))
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"{path.name} is damaged.*Delete it"):
        evaluate(run, attacks=["pgd"], **ITS_OWN)
    path.unlink()
    assert evaluate(run, attacks=["pgd"], **ITS_OWN)["pgd"] == 100


class Sowing(nnx.Module):
    def __init__(self, classes, image_shape, key):
        self.head = nnx.Linear(144, classes, rngs=nnx.Rngs(key))

    def __call__(self, images):
        self.sow(nnx.Intermediate, "pixels", images)
        return self.head(4 * (images - 0.35).reshape(len(images), -1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_that_sows_trains(tmp_path):
    assert bars.results(train(bars.config(tmp_path), model=Sowing, data=bars.arrays()))["clean"] == 100


def test_training_a_loaded_model_points_to_init(run, tmp_path):
    with pytest.raises(ValueError, match="--init=RUN"):
        train(bars.config(tmp_path / "again"), model=load_model(run, model=bars.Linear()), data=bars.arrays())


def train_and_load(folder):
    import jax
    from absl import logging as absl_logging

    def global_state():
        levels = logging.root.level, absl_logging.get_absl_logger().level
        return levels, list(logging.root.handlers), list(sys.path), jax.config.values, np.random.get_state()[1].sum()

    before = global_state()
    load_model(train(bars.config(folder, model="tests.faults.bars:linear"), data=bars.arrays()), model=bars.Linear())
    assert global_state() == before


def test_library_calls_change_no_global_state(tmp_path):
    processes.call(train_and_load, tmp_path, devices=1)
