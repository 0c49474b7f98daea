import dataclasses
import errno
import itertools
import shutil
import signal
import socket
import time

import numpy as np
import pytest
from PIL import Image

from exgrad_jax import evaluate, load_model, train
from exgrad_jax.backend.interrupts import Stopped
from exgrad_jax.cli import main
from exgrad_jax.runs import checkpoints
from exgrad_jax.runs.checkpoints import Checkpoint, Checkpoints
from exgrad_jax.runs.folder import Run
from exgrad_jax.training import introduction, schedules
from exgrad_jax.training.setup import prepare
from tests import processes, toys
from tests.training import runs

pytestmark = pytest.mark.slow


def stop_after(monkeypatch, config, steps, number=signal.SIGTERM):
    with monkeypatch.context() as patch, pytest.raises(Stopped, match=f"Step {steps} is saved") as stop:
        runs.signal_after(patch, steps, number)
        train(config)
    assert stop.value.exit_status == 128 + number


def test_each_signal_saves_and_the_run_ends_identical_even_with_its_data_moved(data, unbroken, tmp_path, monkeypatch):
    out = tmp_path / "run"
    for steps, number in ((3, signal.SIGINT), (2 * runs.STEPS, signal.SIGTERM), (13, signal.SIGUSR1)):
        stop_after(monkeypatch, runs.config(data, out), steps, number)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 4, "sec')
    elsewhere = shutil.copy(data, tmp_path / "elsewhere.npz")
    runs.assert_identical(train(runs.config(elsewhere, out)), unbroken)
    assert Run(out).config().data == str(elsewhere)


def test_an_early_best_survives_a_resume_and_a_damaged_checkpoint(data, unbroken, tmp_path, monkeypatch, capsys):
    runs.script_scores(monkeypatch, val=[50.0, 40.0, 45.0, 49.0])
    stop_after(monkeypatch, runs.config(data, tmp_path), 2 * runs.STEPS + 1)
    newest = tmp_path / "checkpoints" / "epoch-0002-step-000001"
    for path in (path for path in newest.rglob("*") if path.is_file()):
        path.write_bytes(path.read_bytes()[:-9])
    monkeypatch.setattr(introduction, "_SURELY_SHORT", 0)
    monkeypatch.setattr(introduction, "rough_seconds", lambda flops: 16 * 3600)  # an hour a step
    run = train(runs.config(data, tmp_path))
    shown = capsys.readouterr().out
    assert f"{newest} is damaged" in shown and "Going on from step 8 " in shown
    assert "the rest of the run will take roughly 8 hours" in shown
    assert (newest.parent / f"damaged-1-{newest.name}").is_dir()
    assert run.results()["checkpoint"] == "epoch-0001"
    assert [line["loss"] for line in run.metrics()] == [line["loss"] for line in unbroken.metrics()]


def test_a_failed_last_save_is_an_error_and_the_one_before_still_loads(data, unbroken, tmp_path, monkeypatch):
    usage = shutil.disk_usage

    def filling(path):
        return usage(path)._replace(free=0) if (tmp_path / "checkpoints" / "epoch-0003").exists() else usage(path)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=f"{tmp_path}.*No space left"):
        patch.setattr(shutil, "disk_usage", filling)
        main(runs.flags(data, tmp_path))
    assert np.isfinite(load_model(tmp_path, checkpoint="last", model=runs.MODEL)(np.zeros((1, 6, 6, 1)))).all()
    runs.assert_identical(train(runs.config(data, tmp_path)), unbroken)


def test_divergence_names_the_step_and_keeps_the_good_checkpoints(data, tmp_path, monkeypatch):
    monkeypatch.setattr(schedules, "learning_rate", lambda *_: lambda count: 0.1 / (count != 9))
    with pytest.raises(SystemExit, match="non-finite at step 10, in epoch 3"):
        main(runs.flags(data, tmp_path, method="pgd-at", checkpoint_minutes=0))
    last, _ = Run(tmp_path).checkpoints().recover()
    assert last.name == "epoch-0002-step-000001"
    assert np.isfinite(load_model(tmp_path, model=runs.MODEL)(np.zeros((1, 6, 6, 1)))).all()


def test_a_users_nnx_model_with_dropout_resumes_exactly(data, tmp_path, monkeypatch):
    whole, broken = (runs.config(data, tmp_path / n, model="tests.toys:Dropping", epochs=2) for n in ("a", "b"))
    stop_after(monkeypatch, broken, 6)
    runs.assert_identical(train(broken), train(whole))
    assert evaluate(whole.out, model=whole.model, attacks="apgd-ce")["apgd_ce"] <= Run(whole.out).results()["pgd"]
    with pytest.raises(ValueError, match="never imports code by itself.*--model=tests.toys:Dropping"):
        load_model(whole.out)
    with pytest.raises(ValueError, match="not the model that the run trained"):
        load_model(whole.out, model=runs.MODEL)


def test_a_run_on_streamed_files_resumes_exactly_with_other_workers(tmp_path, monkeypatch):
    arrays = toys.stripes(train=52)
    for number, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        (folder := tmp_path / "files" / f"class {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).resize((10 + number % 7, 12)).save(folder / f"{number}.jpg")
    settings = {"image_size": 6, "augment": "resized-crop,flip", "epochs": 3, "method": "pgd-at"}
    whole, broken = (runs.config(tmp_path / "files", tmp_path / name, **settings) for name in "ab")
    stop_after(monkeypatch, broken, 3)
    runs.assert_identical(train(dataclasses.replace(broken, workers=0)), train(whole))


def test_nothing_is_written_through_a_link(copy, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.rmtree(copy / "evaluations")
    (copy / "evaluations").symlink_to(elsewhere)
    with pytest.raises(ValueError, match="is a link"):
        evaluate(copy, model=runs.MODEL)
    assert not list(elsewhere.iterdir())


def test_a_finished_run_says_so_and_changes_nothing(data, copy, capsys):
    before = runs.snapshot(copy)
    main(runs.flags(data, copy, epsilon="1/10", radius=1, workers=1))
    assert "is finished" in capsys.readouterr().out
    assert runs.snapshot(copy) == before


def test_another_experiment_is_refused_with_the_difference(data, copy, tmp_path):
    before = runs.snapshot(copy)
    with pytest.raises(ValueError, match="--radius is 1.0 there and 0.8 here; --seed is 0 there and 1 here"):
        train(runs.config(data, copy, radius=0.8, seed=1))
    with pytest.raises(ValueError, match=r"the train, val, test images differ \(.*stripes.npz there"):
        train(runs.config(data, copy), data=toys.stripes(seed=1))
    assert runs.snapshot(copy) == before
    (copy / "config.json").unlink()
    with pytest.raises(ValueError, match="holds checkpoints but no config.json"):
        train(runs.config(data, copy))


def test_a_resumed_run_keeps_its_precision(data, copy):
    runs.edit_json(copy / "config.json", precision="mixed")
    assert prepare(runs.config(data, copy, precision="auto")).config.precision == "mixed"


def test_a_newer_format_is_refused(copy):
    runs.edit_json(copy / "config.json", format_version=99)
    with pytest.raises(ValueError, match="format version 99.*Upgrade"):
        load_model(copy)


def test_without_file_locks_a_live_holder_is_respected_and_a_dead_one_expires(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr("exgrad_jax.runs.folder._LEASE_SECONDS", 1)
    with Run(tmp_path).locked():
        marker = (tmp_path / ".lease").read_text()
        with pytest.raises(OSError, match="Another process"), Run(tmp_path).locked():
            pass
    (tmp_path / ".lease").write_text(marker.replace(socket.gethostname(), "another-host"))
    with Run(tmp_path).locked():
        assert "another-host" not in (tmp_path / ".lease").read_text()


def test_a_live_process_holds_the_folder_and_a_dead_one_does_not(data, tmp_path):
    imports = "import time; from exgrad_jax.runs.folder import Run"
    code = f"{imports}\nwith Run({str(tmp_path)!r}).locked(): print(); time.sleep(99)"
    with processes.start("-c", code) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(OSError, match="Another process is using"):
                train(runs.config(data, tmp_path))
        finally:
            holder.kill()
    with Run(tmp_path).locked():
        assert (tmp_path / ".lock").exists()


def test_kills_at_seeded_moments_change_nothing(data, unbroken, tmp_path):
    arguments = ["-m", "exgrad_jax", *runs.flags(data, tmp_path, checkpoint_minutes=0)]
    for epoch, delay in zip((1, 4), np.random.RandomState(0).uniform(0, 0.2, 2), strict=True):
        with processes.start(*arguments) as process:
            assert any(line.startswith(f"epoch {epoch}/") for line in process.stdout)
            time.sleep(delay)  # with a save after every step, this is mostly within one
            process.kill()
    runs.assert_identical(train(runs.config(data, tmp_path)), unbroken)


def test_a_nan_score_never_displaces_the_best_and_checkpoints_stay_few(tmp_path):
    store, history = Checkpoints(tmp_path), []
    for epoch, score in enumerate([0.1, 0.5, float("nan"), 0.3, 0.2], 1):
        history = [*history, {"epoch": epoch, "val_pgd": score, "val_clean": 1.0}]
        store.save(Checkpoint({"params.w": np.float32([epoch])}, history, [], 0.0), "val-pgd")
    store.wait()
    newest, _ = store.recover()
    assert (newest.name, store.best(newest.history, "val-pgd")) == ("epoch-0005", "epoch-0002")
    assert store.names() == ["epoch-0002", "epoch-0004", "epoch-0005"]


def test_a_checkpoint_that_cannot_be_read_back_stops_the_run_at_once(data, tmp_path, monkeypatch):
    digests = itertools.count()
    monkeypatch.setattr(checkpoints, "digest", lambda *_: str(next(digests)))
    with pytest.raises(OSError, match="could not be written and read back.*its content has changed"):
        train(runs.config(data, tmp_path, epochs=500))
    assert len(Run(tmp_path).metrics()) <= 2
