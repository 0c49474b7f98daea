import numpy as np
import pytest

from exgrad_jax.commands.report import main
from exgrad_jax.reporting import page
from tests.reporting.folders import evaluated, read_csv, write_last, write_scored
from tests.reporting.shown import layout, lines


def first(count):
    return np.arange(100) < count


def differences(path, baseline):
    return lines(path, table="differences", baseline=baseline)


def notes(path, baseline):
    return " ".join(layout(path, table="differences", baseline=baseline).notes)


def test_the_command_writes_each_rows_difference_with_its_error(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_draw", lambda *_: [])
    write_scored(tmp_path / "runs/a", first(60), name="Ours")
    write_scored(tmp_path / "runs/b", first(50), method="pgd-at")
    main([str(tmp_path / "runs"), "--baseline=PGD-AT", f"--out={tmp_path / 'out'}"])
    (row,) = read_csv(tmp_path / "out/differences.csv", "mean")
    # Ten gaps of 1 among 100 have a sum of squares of 9, which gets 2 more. Student's t for 99 is 1.984.
    error = 100 * (11 / 99 / 100) ** 0.5
    figures = [float(row[name]) for name in ("pgd", "pgd_error", "pgd_margin")]
    assert figures == pytest.approx([10, error, 1.984 * error], rel=1e-3)
    assert (row["method"], row["baseline"]) == ("Ours", "PGD-AT") and "spread over seeds is left out" in row["notes"]


def test_a_difference_takes_the_images_that_both_rows_have(tmp_path):
    write_scored(tmp_path / "a", first(15), 20, name="a")
    write_scored(tmp_path / "b", first(30), 40, name="b")
    found = [(cells[2], cells[4].split()[0], cells[5].split()[0]) for cells in differences(tmp_path, "b")]
    assert found == [("20", "-25.00", "-25.00"), ("100", "-15.00", "–")]


def test_luck_that_the_same_seeds_share_cancels_and_other_seeds_all_count(tmp_path):
    for name, seeds in {"base": (0, 1, 2), "same": (0, 1, 2), "other": (3, 4, 5), "fewer": (0, 1)}.items():
        for seed, count in zip(seeds, (20, 50, 80), strict=False):
            write_scored(tmp_path / f"{name}{seed}", first(count), name=name, seed=seed)
    rows = {cells[0]: (cells[1], *map(float, cells[4].split(" ± "))) for cells in differences(tmp_path, "base")}
    assert rows["same"][:2] == rows["other"][:2] == ("3 / 3", 0) and rows["fewer"][:2] == ("2 / 3", -15)
    assert rows["same"][2] < 3 and rows["other"][2] > 100
    assert not notes(tmp_path, "base")


def test_an_outside_model_is_a_baseline_for_other_blocks_with_its_images_and_threat(tmp_path):
    write_scored(tmp_path / "theirs", first(50), name="theirs", method="pgd-at", outside=True)
    for seed in (0, 1):
        write_scored(tmp_path / f"ours{seed}", first(60), name="ours", seed=seed)
    write_scored(tmp_path / "weak", first(90), name="weak", epsilon=1 / 255)
    other = {"fingerprint": {"train": "a" * 16, "val": "b" * 16, "test": "d" * 16}, "name": "shifted"}
    write_scored(tmp_path / "shifted", first(90), name="shifted", dataset=other)
    ((name, seeds, _, _, pgd),) = differences(tmp_path, "theirs")
    assert (name, seeds) == ("ours", "2 / 1") and pgd.startswith("+10.00")
    assert notes(tmp_path, "theirs").count("has no differences") == 2


def test_each_block_takes_its_own_row_of_that_name(tmp_path):
    for model, count in (("wrn-10-1", 40), ("wrn-16-1", 55)):
        write_scored(tmp_path / f"{model}a", first(count), method="awp", model=model)
        write_scored(tmp_path / f"{model}b", first(60), model=model)
    assert [cells[4].split()[0] for cells in differences(tmp_path, "awp")] == ["+20.00", "+5.00"]
    by_folder = differences(tmp_path, str(tmp_path / "wrn-10-1a"))
    assert [cells[4].split()[0] for cells in by_folder] == ["+20.00", "+15.00", "+20.00"]


@pytest.mark.parametrize(("name", "said"), [("ExGrad", "fits several rows"), ("MART", "names no row")])
def test_an_unknown_or_ambiguous_name_lists_the_names_and_writes_nothing(tmp_path, name, said):
    for radius in (0.8, 1.2):
        write_scored(tmp_path / f"runs/{radius}", first(50), radius=radius)
    with pytest.raises(SystemExit, match=rf'(?s){said}.*"ExGrad, R=0.8".*"ExGrad, R=1.2"'):
        main([str(tmp_path / "runs"), f"--baseline={name}", f"--out={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", ["missing", "stale"])
def test_verdicts_that_do_not_give_a_rows_figures_give_no_difference(tmp_path, fault):
    runs = [write_scored(tmp_path / name, first(50), name=name) for name in "abc"]
    if fault == "missing":
        (runs[2].path / "evaluations/verdicts.npz").unlink()
    else:
        evaluated(runs[2], 100, (100.0, 70.0))
    assert [cells[0][0] for cells in differences(tmp_path, "a")] == ["b"]
    assert f"{runs[2].path} lacks the verdicts" in notes(tmp_path, "a")


def test_last_checkpoints_are_compared_with_the_same_baselines_last_checkpoint(tmp_path):
    for name, best, last in (("AWP", 50, 30), ("AWP, longer", 55, 20), ("Ours", 60, 55), ("Early", 70, None)):
        run = write_scored(tmp_path / name, first(best), name=name)
        if last:
            write_last(run, first(last))
    rows = lines(tmp_path, table="differences-last", baseline="AWP")
    assert [(cells[0], cells[4].split()[0]) for cells in rows] == [
        ("AWP, longer [1]", "-10.00"),
        ("Ours [1]", "+25.00"),
    ]
    assert [cells[4].split()[0] for cells in differences(tmp_path, "AWP")] == ["+5.00", "+20.00", "+10.00"]
    with pytest.raises(ValueError, match="not enough values"):  # there is no such table
        layout(tmp_path, table="differences-last", baseline="Early")


def test_a_baseline_without_its_last_evaluation_is_named_as_the_cause(tmp_path):
    for epsilon, names in ((0.1, ("AWP", "Ours")), (0.2, ("Ours",))):
        for name in ("AWP", "Ours"):
            run = write_scored(tmp_path / f"{name}{epsilon}", first(50), name=name, epsilon=epsilon)
            if name in names:
                write_last(run, first(30))
    said = " ".join(layout(tmp_path, table="differences-last", baseline="AWP").notes)
    assert "last checkpoint has not been evaluated" in said and "other test images" not in said
