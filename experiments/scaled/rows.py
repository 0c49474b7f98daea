"""What the study trains, and how thoroughly it attacks each model."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

from exgrad_jax.training import cost
from exgrad_jax.training.config import RECIPES, Config

# The preset's crop holds a network this small back in a run this short.
SCALE = Config(data="cifar10", model="small-cnn", epochs=4, augment="flip")
RADII = ("R = 0.8", "R = 1.0", "R = 1.2")
MAIN = ("PGD-AT", "AWP", *RADII)
FAST = {"fast, half the work": 0.5, "fast, equal work": 1.0}
_THOROUGH = {"apgd_ce": 5000, "apgd_t": 5000, "autoattack": 1000}


class Row(NamedTuple):
    label: str
    config: Config
    seeds: tuple[int, ...] = (0,)
    is_trial: bool = False
    attacks: Mapping[str, int] = {}  # the test images that each takes, beyond PGD and the trainer's few for the APGDs

    def lacking(self, right: Mapping[str, Sized], test_images: int) -> dict[str, int]:
        """The attacks that a run with these verdicts still needs, with their numbers of images."""
        wanted = {name: min(count, test_images) for name, count in self.attacks.items()}
        return {name: count for name, count in wanted.items() if len(right.get(name, ())) < count}


def rows(scale: Config) -> list[Row]:
    def row(label: str, seeds: tuple[int, ...] = (0,), **settings: Any) -> Row:
        return Row(label, dataclasses.replace(scale, **settings), seeds, attacks=_THOROUGH if len(seeds) > 1 else {})

    def costing(share: float, base: Row) -> Row:
        """With as many epochs as fit in that share of the work of the scale's ExGrad run."""
        epochs = share * scale.epochs * cost.passes_per_step(scale) // cost.passes_per_step(base.config)
        return base._replace(config=dataclasses.replace(base.config, epochs=max(1, int(epochs))))

    three = (0, 1, 2)
    # A trial is judged on held-out training images. The trainer must test something, so it gets ten images.
    held_out: dict[str, Any] = {"val_size": 2000, "select": "val-margin", "test_size": 10}
    return [
        row("PGD-AT", three, method="pgd-at"),
        row("AWP", three, method="awp"),
        *(row(label, three, radius=float(label.split()[-1])) for label in RADII),
        *(costing(share, row(label, three, **RECIPES["fast"])) for label, share in FAST.items()),
        row("TRADES, λ = 6", method="trades"),
        row("β_clean = 0", beta_clean=0),
        row("β_adv = 0", beta_adv=0),
        row("β_awp = 0", beta_awp=0),
        *(row(f"β_clean = {beta}", beta_clean=beta) for beta in (0.1, -0.1, -0.2)),
        row("the paper's fixed β", beta_clean=-0.326, beta_adv=0.601, beta_awp=0.725),
        *(row(f"norm-matched, {label}", radius=float(label.split()[-1]), match_norm=True) for label in RADII),
        row("adjoint", response="adjoint"),
        row("attack on batch statistics", attack_statistics="batch")._replace(attacks={"apgd_t": 5000}),
        *(costing(0.5, row("", **held_out | trial))._replace(is_trial=True) for trial in _TRIALS),
    ]


_COSINE: dict[str, Any] = {"schedule": "cosine", "warmup": 0.03}
_ADJOINT = _COSINE | {"response": "adjoint", "attack_steps": 1}
_TRIALS: list[dict[str, Any]] = [
    _ADJOINT | {"method": "trades-exgrad", "trades_lambda": 3, "ema": 0.995},
    _ADJOINT,
    _ADJOINT | {"radius": 0.8},
    _ADJOINT | {"radius": 0.8, "attack_steps": 2},
    _ADJOINT | {"radius": 0.8, "activation": "silu"},
    _ADJOINT | {"radius": 0.8, "label_smoothing": 0.1},
    _ADJOINT | {"radius": 0.8, "learning_rate": 0.05},
    _ADJOINT | {"radius": 0.8, "learning_rate": 0.2},
    _COSINE | {"method": "trades", "attack_steps": 2},
    _COSINE | {"method": "pgd-at", "attack_steps": 1, "ema": 0.995},
    _COSINE | {"method": "awp", "attack_steps": 1},
    RECIPES["fast"],
    RECIPES["fast"] | {"activation": "silu"},
    RECIPES["fast"] | {"method": "exgrad"},
]
