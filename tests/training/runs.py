"""A run that trains in a moment, and ways to stop and compare such runs."""

import json
import os
import signal

import numpy as np

from exgrad_jax import Config
from exgrad_jax.runs.config import flag
from exgrad_jax.runs.folder import Run
from exgrad_jax.training.loop import Loop
from tests.processes import ROOT

MODEL = "tests.toys:tiny"
SETTINGS = {"model": MODEL, "epochs": 4, "batch_size": 16, "attack_steps": 2, "epsilon": 0.1, "augment": "flip"}
SETTINGS["precision"] = "float32"  # "auto" depends on the processor
FIXTURES = ROOT / "tests" / "fixtures"
STEPS = 4  # in an epoch of `toys.stripes`


def _settings(data, out, changes):
    """A change to None leaves the setting out."""
    settings = SETTINGS | {"data": str(data), "out": out} | changes
    return {name: value for name, value in settings.items() if value is not None}


def config(data, out, **changes):
    return Config(**_settings(data, out, changes))


def flags(data, out, **changes):
    settings = _settings(data, out, changes)
    texts = {name: ",".join(map(str, own)) if isinstance(own, tuple) else own for name, own in settings.items()}
    return ["train", *(f"{flag(name)}={text}".removesuffix("=True") for name, text in texts.items())]


def signal_after(monkeypatch, step, number=signal.SIGTERM):
    """Sends this process a signal while it is in that step."""
    read = Loop._read

    def reading(self, row):
        read(self, row)
        if self.steps_taken == step:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(Loop, "_read", reading)


def script_scores(monkeypatch, **scores):
    def score(self, part, split, losses):
        return {f"{part}_{name}": scores[part][len(self.history)] for name in ("clean", *losses)}

    monkeypatch.setattr(Loop, "_score", score)


def untimed(run):
    return [line | {"seconds": 0} for line in Run(run).metrics()]


def assert_identical(run, expected):
    assert untimed(run) == untimed(expected)
    assert Run(run).results() == Run(expected).results()
    for which in ("best", "last"):
        np.testing.assert_equal(Run(run).checkpoint(which).arrays, Run(expected).checkpoint(which).arrays)


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
