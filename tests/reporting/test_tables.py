import dataclasses
import shutil

import pytest

from exgrad_jax.reporting import formats
from exgrad_jax.reporting.blocks import arrange
from exgrad_jax.reporting.runs import read_runs
from exgrad_jax.reporting.tables import make_tables
from tests.reporting.folders import CIFAR, FIVE, RECIPE, evaluated, write_run
from tests.training.runs import edit_json


def layout(*paths, table=0):
    settings, left_out = read_runs(paths)
    return formats.lay_out(make_tables(arrange(settings))[table], left_out)


def lines(*paths, table=0):
    return [cells for _, section in layout(*paths, table=table).sections for cells, _ in section]


def test_seeds_give_the_mean_and_the_sample_deviation(tmp_path):
    for seed, clean in enumerate((80.0, 82.0, 87.0)):
        write_run(tmp_path / str(seed), {100: (clean, 50.0)}, seed=seed, workers=seed, data=f"/disk{seed}/toy")
    # The squared deviations are 9, 1 and 16, and sqrt(26 / 2) = 3.606.
    assert lines(tmp_path) == [["ExGrad, R=1", "3", "100", "83.00 ± 3.61", "50.00 ± 0.00", "–", "–", "–"]]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"radius": 1.0000001}, "R=1.0000001"),
        ({"learning_rate": 0.05}, "learning-rate=0.05"),
        ({"drops": (0.9,)}, "drops=0.9"),
        ({"step_size": 0.01}, "step-size=0.01"),
        ({"precision": "mixed"}, "precision=mixed"),
        ({"beta_clean": 0}, "beta_clean=0"),
        ({"match_norm": True}, "norm-matched"),
        ({"test_curves": True}, "with test curves"),
        ({"epsilon": 4 / 255}, "4/255"),
        ({"model": "wrn-10-1"}, "wrn-10-1"),
        ({"select": "val-margin"}, "margin-loss"),
        ({"dataset": {"fingerprint": {"train": "d" * 16, "val": "b" * 16, "test": "c" * 16}}}, "train images dddd"),
        ({"dataset": {"fingerprint": {"train": "a" * 16, "val": "b" * 16, "test": "d" * 16}}}, "test images dddd"),
    ],
)
def test_runs_that_differ_beyond_the_seed_stay_apart_and_say_how(tmp_path, change, said):
    write_run(tmp_path / "a", {100: (80.0, 50.0)})
    write_run(tmp_path / "b", {100: (70.0, 40.0)}, seed=1, **change)
    shown = {cells[3]: heading + cells[0] for heading, section in layout(tmp_path).sections for cells, _ in section}
    assert shown.keys() == {"80.00", "70.00"}
    assert said in shown["70.00"] and said not in shown["80.00"]


def test_own_models_of_one_name_and_other_shapes_stay_apart(tmp_path):
    for seed, shapes in enumerate(("aaaa", "bbbb")):
        run = write_run(tmp_path / shapes, model="nets:net", seed=seed)
        run.write_record(dataclasses.replace(run.record(), model_shapes=shapes))
    assert [cells[:2] for cells in lines(tmp_path)] == [
        [f"ExGrad, R=1, model shapes {s}", "1"] for s in ("aaaa", "bbbb")
    ]


def test_the_test_size_is_in_its_column_and_not_in_a_rows_name(tmp_path):
    write_run(tmp_path / "a", radius=0.8, test_size=100)
    write_run(tmp_path / "b", test_size=100, test_curves=True)
    assert [cells[:3] for cells in lines(tmp_path)] == [["ExGrad, R=0.8", "1", "100"], ["ExGrad, R=1", "1", "100"]]


def test_a_stored_setting_that_the_method_ignores_splits_nothing(tmp_path):
    for seed, radius in enumerate((0.8, 1.2)):
        run = write_run(tmp_path / str(seed), method="awp", seed=seed)
        edit_json(run.path / "config.json", format_version=2, radius=radius)
    assert [cells[:2] for cells in lines(tmp_path)] == [["AWP", "2"]]


def test_a_copy_counts_once_and_the_better_evaluated_one_is_kept(tmp_path):
    run = write_run(tmp_path / "a", {100: FIVE[:2]})
    copy = type(run)(shutil.copytree(run.path, tmp_path / "b"))
    evaluated(copy, 100, FIVE)
    assert lines(run, tmp_path, tmp_path / "b/../a") == [
        ["ExGrad, R=1", "1", "100", "80.00", "50.00", "49.00", "47.00", "46.00"]
    ]
    assert layout(tmp_path).notes == [f"{run.path} is left out: it has the settings and the seed of {copy.path}."]


def test_an_unfinished_run_is_left_out_with_a_word(tmp_path):
    write_run(tmp_path / "a")
    late = write_run(tmp_path / "b", seed=1, finished=False)
    assert [cells[1] for cells in lines(tmp_path)] == ["1"]
    assert f"{late.path} is left out: it is unfinished" in layout(tmp_path).notes[0]


def test_a_row_has_one_set_of_images_and_apgd_comes_first(tmp_path):
    write_run(tmp_path, {10: (90.0, 60.0, 50.0, 40.0), 20: (95.0, 65.0, 55.0, 45.0), 100: (80.0, 51.0)})
    assert [cells[2:] for cells in lines(tmp_path)] == [
        ["20", "95.00", "65.00", "55.00", "45.00", "–"],
        ["100", "80.00", "51.00", "–", "–", "–"],
    ]


def test_a_row_has_the_same_seeds_in_every_column(tmp_path):
    write_run(tmp_path / "a", {100: FIVE})
    write_run(tmp_path / "b", {100: (70.0, 40.0)}, seed=1)
    assert [cells[1:] for cells in lines(tmp_path)] == [
        ["1", "100", "80.00", "50.00", "49.00", "47.00", "46.00"],
        ["2", "100", "75.00 ± 7.07", "45.00 ± 7.07", "–", "–", "–"],
    ]


def test_the_one_seed_that_apgd_broke_entirely_does_not_lead(tmp_path):
    write_run(tmp_path / "a", {10: (50.0, 0.0, 0.0, 0.0, 0.0)})
    write_run(tmp_path / "b", {10: (50.0, 20.0, 20.0, 20.0)}, seed=1)
    assert [(cells[1], cells[-2]) for cells in lines(tmp_path)] == [("2", "10.00 ± 14.14"), ("1", "0.00")]


@pytest.mark.parametrize("other", [{"epsilon": 0.001}, {"weights": "last"}, {"data": "shifted"}])
def test_evaluations_of_another_threat_checkpoint_or_test_set_are_not_the_runs(tmp_path, other):
    evaluated(write_run(tmp_path, {50: FIVE[:2]}), 100, (99.0,) * 5, own=False, **other)
    assert [cells[2:5] for cells in lines(tmp_path)] == [["50", "80.00", "50.00"]]


def test_warnings_mark_their_row(tmp_path):
    write_run(tmp_path / "awp", method="awp")
    write_run(tmp_path / "a")
    evaluated(write_run(tmp_path / "b", seed=1), 100, FIVE, warnings=["Masked gradients."], standard=False)
    assert [cells[0] for cells in lines(tmp_path)] == ["AWP", "ExGrad, R=1 [1] [2]"]
    first, second = layout(tmp_path).notes
    assert first == "[1] Seed 1: Masked gradients." and "not standard AutoAttack" in second


def test_coefficients_are_means_of_the_last_quarter(tmp_path):
    def curve(epoch):
        return {"p_clean": float(epoch), "p_clean_below_zero": epoch / 100, "norm_ratio": float(epoch)}

    write_run(tmp_path, epochs=8, curve=curve)
    assert lines(tmp_path, table=1) == [["ExGrad, R=1", "1", "500", "0.000", "7.500", "7.50", "4.500"]]


@pytest.mark.parametrize(
    ("change", "figures"),
    [
        ({}, ["81.19", "58.95", "57.64", "50.72", "50.71"]),
        ({"select": "test-pgd", "step_size": 2 / 255, "seed": 7}, ["81.19", "58.95", "57.64", "50.72", "50.71"]),
        ({"model": "wrn-34-10", "method": "awp"}, ["86.13", "58.52", "57.63", "53.49", "53.51"]),
        ({"beta_adv": 0}, ["82.75", "56.39", "–", "–", "–"]),
    ],
)
def test_the_papers_recipe_gets_the_papers_numbers(tmp_path, change, figures):
    write_run(tmp_path, {10_000: FIVE}, dataset=CIFAR, **RECIPE | change)
    ours, theirs = lines(tmp_path)
    assert ours[3] == "80.00" and "paper" not in ours[0]
    assert theirs[3:] == figures and "the paper's" in theirs[0]


@pytest.mark.parametrize(
    "change",
    [
        {"epochs": 20},
        {"augment": "crop"},
        {"radius": 0.9},
        {"gamma": 0.005},
        {"epsilon": 4 / 255},
        {"response": "adjoint"},
        {"precision": "bfloat16"},
        {"figures": {1000: FIVE}},
        {"dataset": CIFAR | {"name": "toy"}},
        {"dataset": CIFAR | {"images": {"train": 5000, "val": 1000, "test": 10_000}}},
    ],
)
def test_another_recipe_does_not(tmp_path, change):
    write_run(tmp_path, **{"figures": {10_000: FIVE}, "dataset": CIFAR} | RECIPE | change)
    assert len(lines(tmp_path)) == 1
