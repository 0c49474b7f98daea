"""The paper's results (Ye et al., arXiv:2610.30018), and whether a run followed the recipe that gave them."""

import re
from typing import Any

from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.runs.record import RunRecord
from exgrad_jax.runs.results import PAPER_COLUMNS

LABEL = "the paper's, chosen on the test set"

# Recipes and rows are spelled as their changes from the defaults.
_CIFAR = {"model": "wrn-28-4", "epochs": 200, "augment": "crop,flip", "epsilon": 8 / 255}
_RECIPES: dict[str, dict[str, Any]] = {
    "cifar10": _CIFAR,
    "cifar10-wide": _CIFAR | {"model": "wrn-34-10"},
    "cifar100": _CIFAR,
    "imagenet100": _CIFAR
    | {"augment": "resized-crop,flip", "epsilon": 4 / 255, "attack_steps": 2, "eval_attack_steps": 10},
}
_ROWS: dict[str, dict[str, Any]] = {
    "PGD-AT": {"method": "pgd-at"},
    "AWP": {"method": "awp"},
    **{f"TRADES {weight}": {"method": "trades", "trades_lambda": weight} for weight in (3, 6, 9)},
    **{f"R {radius}": {"radius": radius} for radius in (0.8, 1.0, 1.2)},
    **{f"matched {radius}": {"radius": radius, "match_norm": True} for radius in (0.8, 1.0, 1.2)},
    **{f"clean {beta}": {"beta_clean": beta} for beta in (0.1, 0, -0.1, -0.2)},
    "awp 0": {"beta_awp": 0},
    "adv 0": {"beta_adv": 0},
    "fixed": {"beta_clean": -0.326, "beta_adv": 0.601, "beta_awp": 0.725},
}
# In %, in the order of PAPER_COLUMNS.
_ACCURACY: dict[str, dict[str, tuple[float, ...]]] = {
    "cifar10": {
        "PGD-AT": (83.00, 53.41, 52.69, 49.15, 49.12),
        "TRADES 3": (84.94, 50.23, 49.40, 47.50, 47.51),
        "TRADES 6": (84.21, 52.33, 51.65, 49.54, 49.53),
        "TRADES 9": (82.40, 53.12, 52.38, 49.89, 49.88),
        "AWP": (82.62, 56.48, 55.80, 51.09, 51.07),
        "R 0.8": (83.75, 56.51, 55.57, 51.25, 51.25),
        "R 1.0": (81.19, 58.95, 57.64, 50.72, 50.71),
        "R 1.2": (79.77, 59.23, 57.48, 49.98, 49.96),
        "awp 0": (83.38, 53.37),
        "adv 0": (82.75, 56.39),
        "clean 0.1": (84.91, 55.53),
        "clean 0": (83.27, 56.44),
        "clean -0.1": (81.81, 57.12),
        "clean -0.2": (81.17, 57.40),
        "fixed": (80.85, 58.35),
        "matched 0.8": (83.81, 56.58),
        "matched 1.0": (81.13, 58.65),
        "matched 1.2": (79.92, 58.86),
    },
    "cifar10-wide": {
        "PGD-AT": (85.74, 55.21, 54.49, 51.86, 51.84),
        "AWP": (86.13, 58.52, 57.63, 53.49, 53.51),
        "R 0.8": (85.30, 58.97, 58.22, 53.97, 53.98),
        "R 1.0": (84.58, 61.77, 60.28, 52.62, 52.65),
        "R 1.2": (83.27, 61.21, 59.12, 51.02, 51.00),
    },
    "cifar100": {
        "PGD-AT": (53.69, 28.82, 28.23, 24.43, 24.42),
        "AWP": (53.96, 31.28, 30.83, 25.82, 25.78),
        "R 0.8": (57.80, 32.71, 31.95, 27.54, 27.53),
        "R 1.0": (54.32, 32.99, 32.34, 27.64, 27.63),
        "R 1.2": (50.70, 32.49, 31.79, 26.79, 26.77),
    },
    "imagenet100": {
        "PGD-AT": (75.86, 49.31, 48.31, 44.82, 44.81),
        "AWP": (73.02, 49.09, 48.14, 43.24, 43.21),
        "R 0.8": (73.53, 50.81, 49.93, 45.38, 45.36),
        "R 1.0": (71.24, 50.61, 49.89, 45.58, 45.57),
        "R 1.2": (69.07, 50.04, 49.39, 44.57, 44.57),
    },
}
_COEFFICIENTS = {"R 0.8": (0.732, 0.0, 0.943), "R 1.0": (0.270, 0.92, 1.083), "R 1.2": (0.145, 22.28, 1.217)}
# The sizes and classes are judged by the images that they gave.
_OF_DATA = ("train_size", "val_size", "test_size", "image_size", "class_count")
_FREE = (*_OF_DATA, "seed", "select", "test_curves")


def accuracy(run: FinishedRun, images: int) -> dict[str, float]:
    """The paper's figures for this run's row, if it has them and ours are on the whole test set; else nothing."""
    block, row = place(run)
    whole = images == run.record.dataset.images["test"]
    return dict(zip(PAPER_COLUMNS, _ACCURACY.get(block, {}).get(row, ()), strict=False)) if whole else {}


def coefficients(run: FinishedRun) -> dict[str, float]:
    block, row = place(run)
    figures = _COEFFICIENTS.get(row, ()) if block == "cifar10" else ()
    return dict(zip(("p_clean", "p_clean_below_zero", "norm_ratio"), figures, strict=False))


def place(run: FinishedRun) -> tuple[str, str]:
    """The paper's block and row whose full recipe this run followed, or empty names."""
    data, ours = _data(run.record), _changes(run.record)
    for block, recipe in _RECIPES.items():
        if block.removesuffix("-wide") == data:
            for row, changes in _ROWS.items():
                if ours == {
                    name: value for name, value in (recipe | changes).items() if (name, value) != ("radius", 1)
                }:
                    return block, row
    return "", ""


def _data(record: RunRecord) -> str | None:
    data, classes, config = record.dataset, record.classes, record.config
    train, test = data.images["train"], data.images["test"]
    if data.name == f"cifar{len(classes)}" and data.image_shape == (32, 32, 3):
        return data.name if 49_000 <= train <= 50_000 and test == 10_000 else None
    is_imagenet = len(classes) == 100 and all(re.fullmatch(r"n\d{8}", name) for name in classes)
    is_whole = config.train_size is None and config.val_size is None and train > 100_000 and test == 5000
    return "imagenet100" if is_imagenet and is_whole and data.image_shape == (224, 224, 3) else None


def _changes(record: RunRecord) -> dict[str, Any]:
    """Equal for two spellings of one recipe. bfloat16, the adjoint and --init are not the paper's method."""
    same = [("precision", "float32"), ("precision", "mixed"), ("response", "probe")]
    same += [("step_size", 2 / 255)] if record.config.attack_steps == 10 else []  # type: ignore[list-item]
    changes = record.config.changes() | ({"init": record.init_weights} if record.init_weights else {})
    return {name: value for name, value in changes.items() if name not in _FREE and (name, value) not in same}
