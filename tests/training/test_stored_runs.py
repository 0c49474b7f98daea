"""A folder of each released format must open, evaluate, export and resume. The fixtures are never regenerated.

format-1 is WRN-10-1 on 100 digits, stopped one step into its second epoch and then evaluated. `format-1.json` holds
what the release that wrote it computed: the logits of a fixed image, and the second epoch of the unbroken run.
format-2 is the same with --ema, --activation=silu, --cutmix, --label-smoothing and the cosine schedule.
format-3 is `toys.tiny` with the method, optimizer and attack of `hooks`, --ema, --freeze and --epsilon-warmup.
"""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from exgrad_jax import evaluate, load_model, train
from exgrad_jax.cli import main
from exgrad_jax.runs.folder import Run
from exgrad_jax.training.setup import prepare
from tests.training import runs
from tests.training.runs import FIXTURES

IMAGE = np.linspace(0, 1, 64, dtype=np.float32).reshape(1, 8, 8, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_stored_run_opens_whole(name, tmp_path):
    run = Run(shutil.copytree(FIXTURES / name, tmp_path / name))
    expected, (stored,) = json.loads((FIXTURES / f"{name}.json").read_text()), run.results()["evaluations"]
    model = runs.MODEL if name == "format-3" else None
    np.testing.assert_allclose(load_model(run, checkpoint="last", model=model)(IMAGE), expected["logits"], atol=1e-4)
    stored |= dict.fromkeys(["quick", "rand", "budget"])
    assert evaluate(run, checkpoint="last", attacks="pgd", model=model) == stored

    if model is None:
        main(["export", str(run.path), "--checkpoint=last"])
        assert (run.path / "export" / "model.safetensors").stat().st_size > 4 * 77_000
        (run.path / "export" / "model.py").write_text("# my changes")
        with pytest.raises(SystemExit, match="exists with other content"):
            main(["export", str(run.path), "--checkpoint=last"])

    first_epoch = run.metrics()[0]
    train(dataclasses.replace(run.config(), out=run.path))
    assert run.is_finished() and run.metrics()[0] == first_epoch
    assert run.metrics()[1]["loss"] == pytest.approx(expected["second_loss"], abs=1e-3)
    assert stored in run.results()["evaluations"]


def test_the_same_command_finds_a_folder_that_an_earlier_release_named(tmp_path):
    run = Run(shutil.copytree(FIXTURES / "format-1", tmp_path / "digits-wrn-10-1-pgd-at-seed0-9bdbf0e4"))
    assert prepare(dataclasses.replace(run.config(), out=None), tmp_path).run.path == run.path
