import dataclasses
import shutil

import pytest

from tests.reporting.folders import CIFAR, FIVE, RECIPE, evaluated, write_curve, write_run
from tests.reporting.shown import bold, layout, lines
from tests.training.runs import edit_json


def test_seeds_give_the_mean_and_the_sample_deviation(tmp_path):
    for seed, clean in enumerate((80.0, 82.0, 87.0)):
        write_run(tmp_path / str(seed), {100: (clean, 50.0)}, seed=seed, workers=seed, data=f"/disk{seed}/toy")
    # The squared deviations are 9, 1 and 16, and sqrt(26 / 2) = 3.606.
    assert lines(tmp_path) == [["ExGrad, R=1", "3", "100", "83.00 ± 3.61", "50.00 ± 0.00"]]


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
    shown = {
        cells[3].text: heading + cells[0].text for heading, section in layout(tmp_path).sections for cells, _ in section
    }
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
        ["20", "95.00", "65.00", "55.00", "45.00"],
        ["100", "80.00", "51.00", "–", "–"],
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
    assert lines(tmp_path, table="coefficients") == [["ExGrad, R=1", "1", "500", "0.000", "7.500", "7.50", "4.500"]]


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


def test_a_column_that_nobody_measured_is_left_out_and_quick_is_not_called_autoattack(tmp_path):
    for seed, bound in enumerate((0.301, 0.2)):
        run = write_run(tmp_path / str(seed), {100: FIVE[:2]}, seed=seed)
        evaluated(run, 100, FIVE[:2], quick=45.0, quick_audit={"images": 50, "bound": bound, "escalated": []})
    assert layout(tmp_path).header[3:] == ["clean", "PGD", "quick"]
    assert "only estimates AutoAttack" in layout(tmp_path).caption and "at most 0.31 points" in layout(tmp_path).caption


def test_an_entry_of_an_older_release_lacks_the_newer_columns(tmp_path):
    run = write_run(tmp_path)
    (entry,) = run.results()["evaluations"]
    edit_json(run.path / "results.json", evaluations=[{k: v for k, v in entry.items() if k not in ("quick", "rand")}])
    assert lines(tmp_path) == [["ExGrad, R=1", "1", "100", "80.00", "50.00", "49.00", "47.00", "46.00"]]


def test_bold_marks_the_highest_and_its_ties_among_rows_on_the_same_images(tmp_path):
    write_run(tmp_path / "a", {100: (80.004, 50.0)}, name="a")
    write_run(tmp_path / "b", {100: (79.996, 51.0), 10: (90.0, 70.0, 60.0)}, name="b")
    write_run(tmp_path / "c", {100: (79.99, 99.0)}, name="c", eval_attack_steps=1)
    write_run(tmp_path / "d", {100: (99.0, 99.0)}, name="d", epsilon=1 / 255)
    assert bold(tmp_path) == {("a", "80.00"), ("b", "80.00"), ("b", "51.00")}


def test_neither_the_paper_nor_a_lucky_seed_is_bold(tmp_path):
    common = {"dataset": CIFAR} | RECIPE
    write_run(tmp_path / "a0", {10_000: (70.0, 50.0, 40.0)}, name="a", **common)
    write_run(tmp_path / "a1", {10_000: (60.0, 30.0)}, name="a", seed=1, **common)
    write_run(tmp_path / "b", {10_000: (66.0, 39.0)}, name="b", method="awp", **common)
    assert bold(tmp_path) == {("b", "66.00"), ("a", "40.00")}


def test_balanced_accuracy_ignores_class_sizes_and_each_seed_has_its_own_worst_class(tmp_path):
    for seed, (large, small) in enumerate(((90.0, 30.0), (50.0, 100.0))):
        by_class = [{"class": "a", "images": 90, "clean": large}, {"class": "b", "images": 10, "clean": small}]
        run = write_run(tmp_path / str(seed), finished=False, seed=seed, classes="abc")
        evaluated(run, 100, (0.9 * large + 0.1 * small,), by_class=by_class)
    assert lines(tmp_path, table="balanced")[0][3] == "67.50 ± 10.61"
    assert lines(tmp_path, table="worst-class")[0][3] == "40.00 ± 14.14"
    small, missing = layout(tmp_path, table="worst-class").notes
    assert "under 30" in small and "only 2 of the 3 classes" in missing


def overfitting(path, **settings):
    return write_run(path, curve=lambda epoch: {"val_pgd": (10.0, 20.0, 35.0, 31.0)[epoch - 1]}, **settings)


def evaluate_last(run, images, values, **changes):
    evaluated(run, images, values, own=False, **{"checkpoint": "epoch-0004", "weights": "last"} | changes)


def test_best_against_last_takes_test_evaluations_on_the_same_images(tmp_path):
    for seed, pgd in enumerate((44.0, 48.0)):
        run = overfitting(tmp_path / str(seed), seed=seed, figures={100: FIVE, 10: (1.0, 1.0)})
        evaluate_last(run, 100, (81.0, pgd))
        evaluate_last(run, 50, (2.0, 2.0, 2.0))
    assert [cells[1:] for cells in lines(tmp_path, table="best-last")] == [
        ["clean, test", "2", "100", "80.00 ± 0.00", "81.00 ± 0.00", "-1.00 ± 0.00"],
        ["PGD, test", "2", "100", "50.00 ± 0.00", "46.00 ± 2.83", "4.00 ± 2.83"],
    ]


@pytest.mark.parametrize(
    "other",
    [{"epsilon": 0.001}, {"data": "x"}, {"seed": 1}, {"budget": "cut"}, {"checkpoint": "epoch-0002"}, {"images": 50}],
)
def test_best_against_last_otherwise_takes_the_curve_and_says_so(tmp_path, other):
    evaluate_last(overfitting(tmp_path), **{"images": 100, "values": FIVE} | other)
    assert lines(tmp_path, table="best-last")[1][1:] == ["PGD, validation curve", "1", "50", "35.00", "31.00", "4.00"]
    assert any("overstate the gap" in note for note in layout(tmp_path, table="best-last").notes)


def test_a_seed_whose_best_checkpoint_is_its_last_does_not_stand_for_the_others(tmp_path):
    overfitting(tmp_path / "a")
    evaluated(overfitting(tmp_path / "b", seed=1, finished=False), 100, FIVE, checkpoint="epoch-0004")
    _, pgd = lines(tmp_path, table="best-last")
    assert pgd[1:3] == ["PGD, validation curve", "2"] and pgd[-1] == "2.00 ± 2.83"


def test_the_table_against_epsilon_ranks_each_threat_on_its_own(tmp_path):
    write_curve(write_run(tmp_path / "a", name="a"), 100, {4: 60.0, 16: 10.0})
    write_curve(write_run(tmp_path / "b", name="b"), 100, {4: 55.0, 16: 20.0}, clean=70.0)
    assert lines(tmp_path, table="epsilon")[1] == ["a", "Linf 16/255", "1", "100", "80.00", "10.00"]
    assert bold(tmp_path, table="epsilon") == {("a", "80.00"), ("a", "60.00"), ("b", "20.00")}


def test_transfers_are_pooled_by_the_weights_that_they_were_made_against(tmp_path):
    for seed, (weights, accuracy) in enumerate((("x", 60.0), ("x", 62.0), ("y", 70.0))):
        transfer = {"from": "other", "weights": weights, "accuracy": accuracy, "error": 1.0}
        evaluated(write_run(tmp_path / str(seed), seed=seed), 100, FIVE, transfers=[transfer])
    assert [cells[1:] for cells in lines(tmp_path, table="transfer")] == [
        ["other, weights x", "2", "100", "61.00 ± 1.41"],
        ["other, weights y", "1", "100", "70.00"],
    ]
