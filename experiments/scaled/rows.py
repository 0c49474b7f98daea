"""What the study trains, and how thoroughly it attacks each model."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

from exgrad_jax.method import methods
from exgrad_jax.runs.config import INCIDENTAL, Config, flag
from exgrad_jax.runs.defaults import RECIPES
from exgrad_jax.training import cost
from exgrad_jax.training.components import assemble

# The preset's crop holds a network this small back in a run this short.
SCALE = Config(data="cifar10", model="small-cnn", epochs=4, augment="flip")
RADII = ("R = 0.8", "R = 1.0", "R = 1.2")
MAIN = ("PGD-AT", "AWP", *RADII)
FAST = {"fast, half the work": 0.5, "fast, equal work": 1.0}
OWN_SETTINGS = (
    *("seed", "recipe", "method", "radius", "beta_clean", "beta_adv", "beta_awp"),
    *("match_norm", "response", "trades_lambda", "attack_statistics"),
)
THOROUGH = {"apgd_ce": 5000, "apgd_t": 10_000, "autoattack": 1000}
# 1,000 images cannot resolve the 1.5 points that the fast recipe aims to gain on the best of the main rows.
_DECIDING = THOROUGH | {"autoattack": 5000}
_GLANCE = {"apgd_ce": 640, "apgd_t": 640}
_STRONGEST = _GLANCE | {"apgd_t": THOROUGH["apgd_t"]}


class Row(NamedTuple):
    label: str
    config: Config
    seeds: tuple[int, ...] = (0,)
    attacks: Mapping[str, int] = {}  # the test images that each takes, beyond PGD, which takes them all

    @property
    def is_trial(self) -> bool:
        return not self.label

    def lacking(self, right: Mapping[str, Sized], test_images: int) -> dict[str, int]:
        """The attacks that a run with these verdicts still needs, with their numbers of images."""
        wanted = {name: min(count, test_images) for name, count in self.attacks.items()}
        return {name: count for name, count in wanted.items() if len(right.get(name, ())) < count}


@functools.cache
def passes_per_step(config: Config) -> int:
    return cost.passes_per_step(assemble(config))


def flags(config: Config, base: Config, hidden: Iterable[str] = ()) -> str:
    """Those that make `config` of `base`, less the ones that cannot change a result."""
    names = (field.name for field in dataclasses.fields(Config) if field.name not in (*INCIDENTAL, *hidden))
    config, base = assemble(config).config, assemble(base).config
    changes = {name: value for name in names if (value := getattr(config, name)) not in (None, getattr(base, name))}
    if changes.get("trades_lambda") == 6:  # the default, which a method without a KL term does not have
        del changes["trades_lambda"]
    return " ".join(_written(name, value) for name, value in changes.items())


def trial_flags(trial: Config, scale: Config) -> str:
    """With the method and the epochs, even if they are the scale's."""
    others = flags(trial, scale, ("method", "epochs", "seed", "epsilon", "precision", *_HELD_OUT))
    return f"--method={trial.method} --epochs={trial.epochs} {others}"


def _written(name: str, value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join([flag(name), *map(str, value)])
    return flag(name) + ("" if value is True else f"={value}")


def rows(scale: Config) -> list[Row]:
    def row(label: str, seeds: tuple[int, ...] = (0,), attacks: Mapping[str, int] = _GLANCE, **settings: Any) -> Row:
        config = scale.updated(**settings)
        return Row(label, config.without_ignored(methods.load(config.method)), seeds, attacks)

    def costing(share: float, base: Row) -> Row:
        """With as many epochs as fit in that share of the work of the scale's ExGrad run."""
        epochs = share * scale.epochs * passes_per_step(scale) // passes_per_step(base.config)
        return base._replace(config=base.config.updated(epochs=max(1, int(epochs))))

    three = (0, 1, 2)
    return [
        row("PGD-AT", three, THOROUGH, method="pgd-at"),
        row("AWP", three, THOROUGH, method="awp"),
        row("R = 0.8", three, _DECIDING, radius=0.8),
        row("R = 1.0", three, THOROUGH, radius=1.0),
        row("R = 1.2", three, THOROUGH, radius=1.2),
        *(costing(share, row(label, three, _DECIDING, **RECIPES["fast"])) for label, share in FAST.items()),
        row("TRADES, λ = 6", method="trades"),
        row("β_clean = 0", beta_clean=0),
        row("β_adv = 0", beta_adv=0),
        row("β_awp = 0", beta_awp=0),
        *(row(f"β_clean = {beta}", beta_clean=beta) for beta in (0.1, -0.1, -0.2)),
        row("the paper's fixed β", beta_clean=-0.326, beta_adv=0.601, beta_awp=0.725),
        *(row(f"norm-matched, {label}", radius=float(label.split()[-1]), match_norm=True) for label in RADII),
        row("adjoint", attacks=_STRONGEST, response="adjoint"),
        row("attack on batch statistics", three, _STRONGEST, attack_statistics="batch"),
        *(costing(0.5, row("", attacks={}, **_HELD_OUT | trial)) for trial in _TRIALS),
    ]


# A trial is judged on held-out training images. The trainer must test something, so it gets ten images.
_HELD_OUT: dict[str, Any] = {"val_size": 2000, "select": "val-margin", "test_size": 10}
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
    RECIPES["fast"] | {"method": "pgd-at"},
    RECIPES["fast"] | {"method": "trades-exgrad"},
    RECIPES["fast"] | {"cutmix": True},
]
