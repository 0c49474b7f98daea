import collections

import pytest

from exgrad_jax.commands import grid, sweep
from exgrad_jax.reporting import page, published
from exgrad_jax.reporting.runs import FinishedRun
from experiments import paper
from tests.reporting.folders import CIFAR, make_record, read_csv
from tests.reporting.stand_in import StandIn, write_toy

TARGETS = paper.TARGETS.keys() - {"scaled"}


def configs(text):
    return grid.distinct(paper.configs(*sweep.parse(paper.Flags, text.split(), None)))


def keys(text):
    return set(map(grid.run_key, configs(text)))


@pytest.mark.parametrize("flags", ["", "--model=small-cnn --image-size=32", "--select=test-pgd", "--no-test-curves"])
def test_the_targets_share_their_runs(flags):
    runs = {target: keys(f"{target} {flags}") for target in TARGETS}
    assert runs["figure2"] | runs["figure3"] <= runs["table1"]
    assert [len(runs[table] - runs["table1"]) for table in ("table2", "table3")] == [3 * 7, 3 * 3]


def test_only_figure_2s_runs_pay_for_test_curves():
    curved = {(c.data, c.model, c.method, c.radius or 1) for c in configs("table1") if c.test_curves}
    assert curved == {("cifar10", "wrn-28-4", method, 1.0) for method in ("pgd-at", "awp", "exgrad")}


def test_rows_that_an_override_makes_equal_are_one_run():
    assert len(keys("table1")) == 3 * 23
    assert len(keys("table1 --model=small-cnn --seed=0")) == 18
    assert len(keys("figure3 --radius=0.9 --seed 3 4")) == 2


def test_blocks_and_paths():
    chosen = configs("table1 --blocks=cifar100,imagenet100 --cifar100=a --imagenet=b --image-size=64")
    assert {(c.data, c.image_size, c.epsilon) for c in chosen} == {("a", None, None), ("b", 64, 4 / 255)}
    assert {c.select for c in chosen} == {"val-pgd"}
    for text in ("table1 --blocks=mnist", "table2 --blocks=cifar100", "table1 --data=digits"):
        with pytest.raises(ValueError):
            configs(text)


def test_every_row_of_the_targets_is_one_that_the_report_knows_as_the_papers():
    imagenet = {"name": "x", "image_shape": (224, 224, 3), "images": {"train": 127_000, "val": 1000, "test": 5000}}
    data = {"cifar10": CIFAR, "cifar100": CIFAR | {"name": "cifar100"}, "imagenet": imagenet}
    found = set()
    for config in (config for target in TARGETS for config in configs(f"{target} --seed=0")):
        classes = [f"n{number:08d}" for number in range(10 if config.data == "cifar10" else 100)]
        record = make_record(config, data[config.data], classes)
        figures = published.accuracy(FinishedRun(None, record, [], "", {}), record.dataset.images["test"])
        found.add((figures["clean"], figures["pgd"]))
    assert len(found) == 23 + 10


def test_a_target_reports_its_own_runs_even_if_one_fails(tmp_path, monkeypatch):
    stand_in = StandIn(monkeypatch)
    monkeypatch.setattr(page, "_draw", lambda *_: [])
    flags = [f"--cifar10={write_toy(tmp_path)}", f"--out={tmp_path}", "--model=small-cnn", "--epochs=1"]
    paper.main(["figure2", *flags, "--seed=0", "--index=0"])
    assert not (tmp_path / "reports").exists()
    stand_in.faults[1] = FloatingPointError("non-finite")
    with pytest.raises(SystemExit, match="3 of 6 runs failed"):
        paper.main(["figure3", *flags, "--seed=0,1"])
    table = tmp_path / "reports/figure3/accuracy.csv"
    assert [line["method"] for line in read_csv(table, "mean")] == [f"ExGrad, R={r}" for r in ("0.8", "1", "1.2")]
    assert len(read_csv(table, "note")) == 3


def test_the_scaled_study_evaluates_both_checkpoints_of_twenty_small_runs(monkeypatch):
    asked = []
    monkeypatch.setattr(sweep.shell, "set_up_process", lambda: None)
    monkeypatch.setattr(sweep, "sweep", lambda configs, flags, _: asked.extend([configs, flags]))
    paper.main(["scaled", "--epochs=7"])
    runs, flags = asked
    assert (flags.attacks, flags.last) == (("pgd", "quick"), True)
    assert collections.Counter(run.data for run in grid.distinct(runs)) == {"cifar10": 15, "cifar100": 5}
    assert {(c.model, c.train_size, c.epochs, c.test_curves) for c in runs} == {("small-cnn", 2560, 7, False)}
