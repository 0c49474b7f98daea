import dataclasses
import shutil

import numpy as np
import pytest

from exgrad_jax import Config
from exgrad_jax.reporting.paired import Difference
from experiments import paper
from experiments.scaled import claims, page, rows, study, summaries
from experiments.scaled.summaries import Summary
from tests import toys
from tests.reporting.folders import make_record
from tests.training.runs import SETTINGS


def runs(**labels):
    return {
        label: {seed: Summary(label, "", {}, [], {"pgd": np.array(right, bool)}) for seed, right in enumerate(seeds)}
        for label, seeds in labels.items()
    }


def test_a_difference_is_paired_on_the_shared_images_and_seeds():
    found = runs(a=[[1, 1, 1, 0, 1, 1], [0, 0, 0, 0]], b=[[1, 0, 0, 0]])
    compared = claims.compare(found, "a", "b", "pgd")
    assert (compared.accuracies, compared.gap.points, compared.seeds, compared.images) == ((75, 25), 50, 1, 4)
    assert claims.compare(found, "a", "b", "autoattack") is claims.compare(found, "a", "c", "pgd") is None


def test_a_seed_with_fewer_images_is_left_out():
    compared = claims.compare(runs(a=[[1, 1], [1, 0, 0, 0], [1, 1, 0, 0]], b=[[0] * 4] * 3), "a", "b", "pgd")
    assert (compared.gap.points, compared.seeds, compared.images) == (37.5, 2, 4)


@pytest.mark.parametrize(
    ("points", "least", "seeds", "verdict"),
    [
        (3.1, 0, 3, "holds"),
        (-3.1, 0, 3, "does not hold"),
        (2.9, 0, 3, "within noise"),
        (3.1, 1.5, 3, "within noise"),
        (3.1, 0, 1, "needs more seeds"),
        (2.9, 0, 1, "within noise"),
    ],
)
def test_the_interval_decides(points, least, seeds, verdict):
    gap = Difference(points, error=1, margin=3)
    assert claims.Comparison((30 + points, 30), gap, seeds, 100).verdict(least) == verdict


def test_every_row_asks_for_both_apgds_itself():
    for row in rows.rows(rows.SCALE):
        assert ({"apgd_ce", "apgd_t"} <= row.lacking({}, 10_000).keys()) != row.is_trial


def test_a_summary_keeps_every_verdict(tmp_path):
    right = np.random.RandomState(0).rand(101) < 0.5
    Summary("β", "", make_record(Config()), [], {"pgd": right}).write(tmp_path / "run.json")
    assert summaries.read(tmp_path / "run.json").right["pgd"].tolist() == right.tolist()


def test_the_fast_rows_stay_within_their_work_and_trials_off_the_test_set():
    planned = rows.rows(dataclasses.replace(rows.SCALE, epochs=100))
    fast = {row.label: row.config for row in planned if row.label in rows.FAST}
    half, equal = (config.epochs * rows.passes_per_step(config) for config in fast.values())
    assert 1600 < half <= 1650 and 3250 < equal <= 3300
    assert fast["fast, equal work"].attack_steps == Config(recipe="fast").attack_steps
    assert {row.config.select for row in planned if row.is_trial} == {"val-margin"}


@pytest.mark.slow
def test_a_run_whose_folder_is_gone_keeps_the_attacks_that_its_summary_had(tmp_path, monkeypatch):
    np.savez(data := tmp_path / "stripes.npz", **toys.stripes())
    scale = Config(**SETTINGS | {"data": str(data), "model": "small-cnn", "method": "pgd-at", "epochs": 1})
    row = rows.Row("PGD-AT", scale, attacks={"apgd_ce": 16, "apgd_t": 20})
    monkeypatch.setattr(rows, "rows", lambda _: [row])
    monkeypatch.setattr(study.tasks, "_release", lambda: None)

    def images_after(*columns):
        study.study(scale, tmp_path / "runs", tmp_path, columns, 0, False)
        return {name: len(page.read(tmp_path)[0].right.get(name, ())) for name in row.attacks}

    first = images_after("apgd_ce")
    assert first["apgd_ce"] == 16 > first["apgd_t"]
    assert "1 of those still lack an attack" in (tmp_path / "results.md").read_text("utf-8")
    shutil.rmtree(tmp_path / "runs")
    assert images_after("apgd_t") == row.attacks
    shutil.rmtree(tmp_path / "runs")
    assert images_after("apgd_ce", "apgd_t") == row.attacks and not (tmp_path / "runs").exists()


def test_a_folder_keeps_to_one_scale(tmp_path):
    page.keep_to_scale(tmp_path, dataclasses.replace(rows.SCALE, epochs=1, data="here"))
    page.keep_to_scale(tmp_path, dataclasses.replace(rows.SCALE, epochs=1, data="there", workers=3))
    with pytest.raises(ValueError, match="another scale, --epochs=1"):
        page.keep_to_scale(tmp_path, dataclasses.replace(rows.SCALE, epochs=20))


@pytest.mark.parametrize("word", ["--radius=0.9", "--method=awp", "--beta-adv=0", "--seed=1"])
def test_a_flag_that_would_mislabel_rows_is_refused(tmp_path, monkeypatch, word):
    monkeypatch.setattr(paper.shell, "set_up_process", lambda: None)
    with pytest.raises(SystemExit, match=f"rows set {word.split('=')[0]} themselves"):
        paper.main(["scaled", f"--cifar10={tmp_path}", f"--out={tmp_path}", word])


def test_the_page_is_what_the_summaries_give():
    assert (page.DOCS / "results.md").read_text("utf-8") == page.text(page.read(page.DOCS))
