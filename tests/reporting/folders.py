"""Run folders with chosen numbers, written without training."""

import csv
import dataclasses
import json

import numpy as np

from exgrad_jax.evaluation.store import VerdictStore
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import DataRecord, RunRecord
from exgrad_jax.runs.results import PAPER_COLUMNS, TITLES, add_evaluations
from exgrad_jax.training.components import assemble

FIVE = (80.0, 50.0, 49.0, 47.0, 46.0)
CIFAR = {"name": "cifar10", "image_shape": (32, 32, 3), "images": {"train": 49_000, "val": 1000, "test": 10_000}}
RECIPE = {"model": "wrn-28-4", "epochs": 200, "augment": "crop,flip", "precision": "mixed"}


def make_record(config, dataset=None, classes=tuple("abcdefghij")):
    parts = assemble(config)
    data = {"name": "toy", "image_shape": (4, 4, 3), "images": {"train": 500, "val": 50, "test": 100}}
    data |= {"fingerprint": {"train": "a" * 16, "val": "b" * 16, "test": "c" * 16}, "split_rule": "", "rules": 2}
    data = DataRecord(**data | (dataset or {}), mean=(0.5,), deviation=(0.25,))
    return RunRecord(parts.config, tuple(classes), data, 128, parts.method.name, parts.method.coefficients, {}, "cpu")


def write_run(path, figures=None, *, dataset=None, classes=tuple("abcdefghij"), finished=True, curve=None, **settings):
    """`figures` maps a number of test images to the first so many of the five accuracies."""
    run = Run(path)
    run.write_record(make_record(Config(**{"epochs": 4, "precision": "float32"} | settings), dataset, classes))
    config = run.config()
    lines = (_line(config, epoch) | (curve(epoch) if curve else {}) for epoch in range(1, config.epochs + 1))
    (run.path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for images, values in (figures or {100: FIVE}).items() if finished else ():
        evaluated(run, images, values)
    return run


def evaluated(run, images, values, own=True, **changes):
    config, data = run.config(), run.record().dataset.fingerprint["test"]
    setting = {"checkpoint": "epoch-0003", "weights": "w", "data": data, "seed": 0}
    setting["checkpoint"] = changes.get("checkpoint", setting["checkpoint"])
    setting |= {"norm": config.norm, "epsilon": config.epsilon}
    entry = dict.fromkeys(TITLES) | {"verdicts": "evaluations/verdicts.npz"}
    entry |= dict(zip(PAPER_COLUMNS, values, strict=False))
    entry |= setting | {"images": images, "standard": True, "warnings": [], "cumulative": {}, "by_class": []} | changes
    add_evaluations(run, [entry], (setting | {"chosen_by": config.select} if own else {}) | {"finished": True})


def write_scored(path, pgd, sample=None, *, outside=False, **settings):
    """A run whose verdict file says which images withstand PGD; all are right when clean. APGD-CE has a `sample`."""
    run, pgd = write_run(path, finished=False, **settings), np.array(pgd, np.int8)
    if outside:
        (run.path / "metrics.jsonl").unlink()
        data = dataclasses.replace(run.record().dataset, content="e" * 8)
        run.write_record(dataclasses.replace(run.record(), outside=True, dataset=data, init_weights="f" * 16))
    _write_verdicts(run, "verdicts", pgd, sample)
    return run


def write_last(run, pgd):
    """Adds an evaluation of the last checkpoint to a run of `write_scored`."""
    _write_verdicts(run, "last", np.array(pgd, np.int8), own=False, checkpoint="epoch-0004", weights="last")


def _write_verdicts(run, name, pgd, sample=None, **changes):
    store = VerdictStore(run.path / (file := f"evaluations/{name}.npz"), np.zeros(len(pgd), int))
    store.record("clean", np.arange(len(pgd)), False)
    store.record("pgd", np.arange(len(pgd)), pgd == 0)
    store.record("apgd-ce", np.arange(sample or 0), pgd[: sample or 0] == 0)
    store.write()
    for count in filter(None, (sample, len(pgd))):
        summary = store.summary(np.arange(count), ["a"])
        evaluated(run, summary.pop("images"), (), **summary | changes | {"verdicts": file})


def write_curve(run, images, accuracies, attack="pgd", clean=80.0, warnings=()):
    """`accuracies` maps each ε, in 255ths, to the accuracy under `attack`."""
    setting = {key: run.results()[key] for key in ("checkpoint", "weights", "data", "norm", "seed")}
    setting |= {"images": images, "clean": clean, "error": {}, "warnings": list(warnings)}
    add_evaluations(run, [], {}, [setting | {"epsilon": e / 255, attack: value} for e, value in accuracies.items()])


def write_examples(run):
    clean = np.random.default_rng(0).uniform(0.2, 0.8, (3, 4, 4, 3)).astype(np.float32)
    (run.path / "evaluations").mkdir(exist_ok=True)
    arrays = {"labels": [0, 1, 2], "predicted": [0, 2, 1], "broken_by": ["", "apgd_ce", "clean"]}
    np.savez(run.path / "evaluations/examples.npz", clean=clean, adversarial=clean + np.float32(4 / 255), **arrays)


def read_csv(path, kind):
    with path.open(encoding="utf-8", newline="") as file:
        return [line for line in csv.DictReader(file) if line["kind"] == kind]


def _line(config, epoch):
    line = {"epoch": epoch, "val_clean": 60.0, "val_pgd": 30.0, "norm_ratio": 1.0}
    line |= {"test_clean": 70.0, "test_pgd": 40.0} if config.test_curves else {}
    for name in ("beta_clean", "p_clean"):
        line |= {name: 0.0, f"{name}_min": -1.0, f"{name}_max": 1.0, f"{name}_below_zero": 0.5}
    return line
