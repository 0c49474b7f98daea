"""Sweeps whose runs go side by side, in real processes."""

import contextlib
import os
import signal
from pathlib import Path

import filelock
import numpy as np
import pytest

from exgrad_jax.commands import shell, sweep, tasks
from exgrad_jax.runs.folder import Run
from tests import processes, toys
from tests.training import runs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    np.savez(path := tmp_path_factory.mktemp("data") / "stripes.npz", **toys.stripes())
    return path


def flags(data, out, *more):
    return [*runs.flags(data, out, method="pgd-at", epochs=12)[1:], "--attacks=pgd", "--seed=0,1", *more]


def start(*arguments, **options):
    return processes.start("-m", "exgrad_jax", "sweep", *flags(*arguments), "--parallel=2", **options)


def holder(run):
    """The process that has the run's lock open."""
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if link.readlink() == run / ".lock":
                return int(link.parts[2])
    raise AssertionError(f"nobody holds {run}")


def test_killing_a_run_or_the_sweep_loses_nothing_and_the_results_are_those_in_sequence(data, tmp_path, monkeypatch):
    out = tmp_path / "parallel"
    with start(data, out) as parent:
        assert any(line.startswith("[0] epoch 1/") for line in parent.stdout)
        os.kill(holder(next(out.glob("*seed0*"))), signal.SIGKILL)
        shown = processes.finish(parent, 1)
    first, second = map(Run, sorted(out.iterdir()))
    assert "1 of 2 runs failed" in shown and "SIGKILL" in shown
    assert second.is_finished() and not first.is_finished()

    with start(data, out) as parent:
        done = int(next(line for line in parent.stdout if line.startswith("[0] epoch ")).split()[2].partition("/")[0])
        parent.kill()
    with filelock.FileLock(first.path / ".lock", timeout=60):
        assert len(first.metrics()) >= done and not first.is_finished()
    with (tmp_path / "log").open("w") as log:  # as under nohup or SLURM
        processes.finish(start(data, out, stdout=log))
    assert "[0] Going on from step" in (tmp_path / "log").read_text()

    monkeypatch.setattr(shell, "set_up_process", lambda: None)
    monkeypatch.setattr(tasks, "_release", lambda: None)
    sweep.main(flags(data, tmp_path / "sequence"))
    for run in (first, second):
        expected = Run(tmp_path / "sequence" / run.path.name)
        toys.assert_close(run.checkpoint("last").arrays, expected.checkpoint("last").arrays, 1e-4)
        assert [run.results()[name] for name in ("clean", "pgd")] == [expected.results()[n] for n in ("clean", "pgd")]
