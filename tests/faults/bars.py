"""Data that a linear model classifies perfectly, and such a model. These tests use only the documented interface."""

import csv
import json

import numpy as np
from flax import linen as nn
from PIL import Image

from exgrad_jax import Config
from exgrad_jax.cli import main

SETTINGS = {"method": "pgd-at", "epochs": 2, "batch_size": 16, "attack_steps": 1, "eval_attack_steps": 1}


class Linear(nn.Module):
    classes: int = 12

    @nn.compact
    def __call__(self, images, train=False):
        return nn.Dense(self.classes)(self.prepared(images).reshape(len(images), -1))

    def prepared(self, images):
        return 4 * (images - 0.35)


class UpsideDown(Linear):
    def prepared(self, images):
        return super().prepared(images[:, ::-1])


def linear(classes, image_shape, key):
    return Linear(classes)


def config(out, **changes):
    return Config(**SETTINGS | {"out": out} | changes)


def draw(labels, seed=0):
    """Grey noise between 0.2 and 0.4, with 0.5 added to row k for class k."""
    images = np.random.RandomState(seed).uniform(0.2, 0.4, (len(labels), 12, 12))
    images[np.arange(len(labels)), labels] += 0.5
    return np.uint8(255 * images)


def arrays(train=240, test=48, classes=12):
    y_train, y_test = np.arange(train) % classes, np.arange(test) % classes
    return {"x_train": draw(y_train), "y_train": y_train, "x_test": draw(y_test, seed=1), "y_test": y_test}


def write_folder(root, images, labels, suffix="png"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"{number}.{suffix}")
    return root


def write_folders(root, data, suffix="png"):
    for part in ("train", "test"):
        write_folder(root / part, data[f"x_{part}"], data[f"y_{part}"], suffix)
    return root


def results(run):
    return json.loads((run.path / "results.json").read_text())


def report_rows(runs, out):
    """The seeds of each row of a report, by the row's name."""
    main(["report", *map(str, runs), f"--out={out}"])
    with (out / "accuracy.csv").open(encoding="utf-8", newline="") as file:
        return {line["method"]: int(line["seeds"]) for line in csv.DictReader(file) if line["kind"] == "mean"}
