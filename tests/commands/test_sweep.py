import pytest

from exgrad_jax.backend.interrupts import Stopped
from exgrad_jax.commands import grid, shell, sweep
from exgrad_jax.runs.config import Config, flag
from exgrad_jax.runs.folder import Run
from tests.reporting.stand_in import StandIn, write_toy


@pytest.fixture
def stand_in(monkeypatch):
    return StandIn(monkeypatch)


@pytest.fixture
def run_sweep(tmp_path):
    data = write_toy(tmp_path)
    return lambda text: sweep.main([f"--data={data}", f"--out={tmp_path / 'runs'}", *text.split()])


@pytest.mark.parametrize(
    ("text", "axes"),
    [
        ("--seed=0,1 2 --method awp exgrad", {"seed": (0, 1, 2), "method": ("awp", "exgrad")}),
        ("--epsilon 2/255,0.5 --beta-clean -0.1 None", {"epsilon": (2 / 255, 0.5), "beta_clean": (-0.1, None)}),
        ("--augment crop,flip none --data=a,b", {"augment": ("crop,flip", "none"), "data": ("a,b",)}),
        ("--match-norm --no-test-curves", {"match_norm": (True,), "test_curves": (False,)}),
        ("--match-norm false True", {"match_norm": (False, True)}),
        ("--drops 0.5 0.75", {"drops": ((0.5, 0.75),)}),
        ("--drops 0.5,0.75 0.9", {"drops": ((0.5, 0.75), (0.9,))}),
    ],
)
def test_flags_take_several_values(text, axes):
    assert grid.read_axes(["--index", "3", *text.split(), "--list"]) == (axes, ["--index", "3", "--list"])


def test_every_setting_is_a_flag_of_the_sweep():
    defaults = {name: value for name, value in Config().settings().items() if name not in ("out", "drops")}
    axes, rest = grid.read_axes([f"{flag(name)}={value}" for name, value in defaults.items()])
    assert not rest and axes.keys() == defaults.keys() and grid.combinations(Config(), axes) == [Config()]


def test_one_run_is_trained_once_and_a_grown_grid_reuses_it(run_sweep, stand_in, tmp_path):
    run_sweep("--method awp exgrad --radius 0.8 1 --epsilon None 8/255")
    assert [(c.method, c.radius) for c in stand_in.trained] == [("awp", None), ("exgrad", 0.8), ("exgrad", 1)]
    run_sweep("--method exgrad awp --seed 1 0")
    assert [(c.method, c.seed) for c in stand_in.trained[3:]] == [("exgrad", 1), ("awp", 1)]
    assert len(stand_in.evaluated) == len(list((tmp_path / "runs").iterdir())) == 5


def test_only_missing_attacks_are_run(run_sweep, stand_in):
    run_sweep("--attacks=clean,pgd")
    assert not stand_in.evaluated
    run_sweep("")
    assert len(stand_in.trained) == 1 and stand_in.evaluated == [["pgd", "apgd-ce", "apgd-t", "autoattack"]]


def test_the_last_checkpoint_is_evaluated_once_and_only_on_request(run_sweep, stand_in):
    run_sweep("")
    run_sweep("--last")
    run_sweep("--last")
    evaluations = Run(stand_in.trained[0].out).results()["evaluations"]
    assert len(stand_in.evaluated) == 2 and [entry["weights"] for entry in evaluations] == ["w", "last"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("--radius 1 0.1", "radius=0.1"),
        ("--train-size 8 999", "--train-size=999"),
        ("--model small-cnn wrn-11-1", "wrn-11-1"),
        ("--method pgd-at awp --match-norm", "would be ignored"),
        ("--attacks pgd fgsm", "must name some of"),
        ("--seed 0 1 --index 2", "from 0 to 1"),
        ("--index=-1", "from 0 to 0"),
        ("--seed", "needs one value"),
        ("--seed 0 --seed 1", "given twice"),
        ("--distributed=auto", "one host"),
    ],
)
def test_a_bad_combination_is_refused_before_the_first_trains(run_sweep, stand_in, tmp_path, text, said):
    with pytest.raises(SystemExit, match=said):
        run_sweep(text)
    assert not stand_in.trained and not (tmp_path / "runs").exists()


def test_a_diverged_run_is_passed_and_named_at_the_end(run_sweep, stand_in):
    stand_in.faults[1] = FloatingPointError("non-finite")
    with pytest.raises(SystemExit, match=r"1 of 3 runs failed:\n  \[1\] --seed=1 .*-seed1-\w+: non-finite$"):
        run_sweep("--seed 0 1 2")
    assert [config.seed for config in stand_in.trained] == [0, 1, 2]


def test_a_signal_stops_the_sweep_and_it_goes_on_from_there(run_sweep, stand_in, capsys):
    stand_in.faults[1] = Stopped(15, "")
    with pytest.raises(SystemExit, match="143"):
        run_sweep("--seed 0 1 2")
    capsys.readouterr()
    run_sweep("--seed 0 1 2 --list")
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[1:4]] == ["done", "epoch", "to"]
    stand_in.faults.clear()
    run_sweep("--seed 0 1 2")
    assert [config.seed for config in stand_in.trained] == [0, 1, 1, 2]


def test_an_index_names_the_listed_run_whatever_is_done_and_however_the_flags_are_ordered(run_sweep, stand_in, capsys):
    run_sweep("--seed 0 1 --method awp pgd-at --list")
    listed = [line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert len(set(listed)) == 4 and not stand_in.trained
    for index in (0, 2):
        run_sweep(f"--method awp pgd-at --seed 0 1 --index {index}")
    assert [config.out for config in stand_in.trained] == [listed[0], listed[2]]


def test_a_folder_that_holds_another_run_is_not_taken_for_done(run_sweep, stand_in):
    run_sweep("")
    run = Run(stand_in.trained[0].out)
    run.write_record(run.record().with_config(gamma=0.5))
    run_sweep("")
    assert [config.out for config in stand_in.trained] == [str(run.path), f"{run.path}-2"]


@pytest.mark.slow
def test_a_real_sweep_trains_evaluates_and_then_changes_nothing(run_sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(shell, "set_up_process", lambda: None)
    text = "--method=pgd-at --epochs=1 --attack-steps=1 --eval-attack-steps=1 --epsilon=0.5 --attacks=fab-t --last"
    run_sweep(text)
    (run,) = map(Run, (tmp_path / "runs").iterdir())
    assert run.is_finished() and run.results()["evaluations"][-1]["fab_t"] is not None
    written = (run.path / "results.json").stat().st_mtime_ns
    run_sweep(text)
    assert (run.path / "results.json").stat().st_mtime_ns == written
