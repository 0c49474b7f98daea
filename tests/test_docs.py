"""The examples of the README and the docs run as they are written, and what they train learns."""

import csv
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from exgrad_jax.cli import main
from exgrad_jax.commands import shell, tasks
from tests.processes import ROOT
from tests.reporting.folders import read_csv


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def run_commands(tmp_path, monkeypatch):
    """Runs a page's `exgrad` commands in an empty folder, and gives the rows of its report by name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shell, "set_up_process", lambda: None)
    monkeypatch.setattr(tasks, "_release", lambda: None)

    def run(page):
        for line in "".join(examples(page, "bash")).replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line)
            assert program == "exgrad"
            main(arguments)
        return {row["method"]: row for row in reversed(read_csv(Path("report/accuracy.csv"), "mean"))}

    return run


@pytest.mark.slow
def test_the_tutorial_ends_with_a_table_and_a_plot(run_commands):
    exec(*examples("docs/tutorial.md"), {})
    Path("settings.toml").write_text(*examples("docs/tutorial.md", "toml"))
    rows = run_commands("docs/tutorial.md")
    assert rows.keys() == {"PGD-AT", "ExGrad, R=1"}
    assert all(row["seeds"] == "2" and float(row["clean"]) > float(row["quick"]) > 50 for row in rows.values())
    named = re.findall(r"`((?:report|first)/[\w.-]+)`", (ROOT / "docs/tutorial.md").read_text("utf-8"))
    assert len(named) > 3 and all(Path(path).exists() for path in named)


@pytest.mark.slow
def test_the_extending_page_trains_the_same_run_from_python_and_from_flags(run_commands):
    Path("ours.py").write_text("\n".join(examples("docs/extending.md")), "utf-8")
    results = runpy.run_path("ours.py", run_name="__main__")["run"].results()
    rows = run_commands("docs/extending.md")
    assert rows.keys() == {"ALP", "PGD-AT"}
    assert results["pgd"] > 50
    assert f",{results['pgd']}," in Path("report/accuracy.csv").read_text("utf-8")


def test_the_readme_example_learns():
    (example,) = examples("README.md")
    names = {}
    exec(example, names)
    assert names["diagnostics"](names["opt_state"]).adversarial_accuracy > 0.7


@pytest.mark.parametrize("number", range(1, len(examples("docs/transformation.md"))))
def test_each_example_of_the_transformation_takes_a_step(number):
    setup, *rest = examples("docs/transformation.md")
    names = {}
    exec(setup + rest[number - 1], names)
    assert np.sum(names["last"].beta) == pytest.approx(1, abs=1e-4)
    assert np.isfinite(names["last"].adversarial_loss)


@pytest.mark.parametrize(("data", "heading"), [("cifar10", "CIFAR-10"), ("cifar100-subset", "CIFAR-100")])
def test_the_results_page_has_the_means_of_the_stored_runs(data, heading):
    with (ROOT / "experiments/results/scaled.csv").open(newline="") as file:
        runs = [run for run in csv.DictReader(file) if run["data"] == data]
    section = (ROOT / "docs/results.md").read_text("utf-8").partition(f"### {heading}\n")[2]
    rows = re.findall(r"^\| (PGD-AT|AWP|ExGrad)(?:, R = ([\d.]+))? \| (.*) \|$", section, re.MULTILINE)[:5]
    assert len(rows) == 5
    for method, radius, cells in rows:
        own = [
            run for run in runs if (run["method"], float(run["radius"] or 0)) == (method.lower(), float(radius or 0))
        ]
        means = [
            np.mean([float(run[name]) for run in own if run["checkpoint"] == checkpoint])
            for checkpoint in ("best", "last")
            for name in ("clean", "pgd", "quick")
        ]
        assert [float(cell.split()[0]) for cell in cells.split(" | ")] == pytest.approx(means, abs=0.006)
