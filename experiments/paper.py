"""The paper's tables and figures as sweeps that share their runs: python -m experiments.paper table1"""

import dataclasses
import functools
import sys
from typing import Any, Literal, get_args

import tyro

from exgrad_jax.commands import grid, report, shell, sweep
from exgrad_jax.runs.config import Config
from experiments import cifar10, cifar100, imagenet100

Block = Literal["cifar10", "cifar10-wide", "cifar100", "imagenet100"]
Row = dict[str, Any]

PGD_AT: Row = {"method": "pgd-at"}
AWP: Row = {"method": "awp"}
EXGRAD: Row = {"radius": 1.0}
RADII: list[Row] = [{"radius": radius} for radius in (0.8, 1.0, 1.2)]
TRADES: list[Row] = [{"method": "trades", "trades_lambda": weight} for weight in (3, 6, 9)]
CONTROLS: list[Row] = [
    {"beta_awp": 0},
    {"beta_adv": 0},
    *({"beta_clean": beta} for beta in (0.1, 0, -0.1, -0.2)),
    {"beta_clean": -0.326, "beta_adv": 0.601, "beta_awp": 0.725},
]
TARGETS: dict[str, dict[Block, list[Row]]] = {
    "table1": {block: [PGD_AT, *(TRADES if block == "cifar10" else []), AWP, *RADII] for block in get_args(Block)},
    "table2": {"cifar10": [AWP, EXGRAD, *CONTROLS]},
    "table3": {"cifar10": [AWP, *RADII, *(row | {"match_norm": True} for row in RADII)]},
    "figure2": {"cifar10": [PGD_AT, AWP, EXGRAD]},
    "figure3": {"cifar10": RADII},
    "scaled": {"cifar10": [PGD_AT, AWP, *RADII], "cifar100": [PGD_AT, AWP, *RADII]},
}
SCALE = {"model": "small-cnn", "train_size": 2560, "epochs": 40, "attack_steps": 3, "augment": "none"}
SCALE |= {"val_size": 500, "test_size": 2000}
_OF_FOLDERS = ("image_size", "class_list", "class_count")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(sweep.Flags):
    """Trains and evaluates what one of the paper's tables or figures lacks, and writes it to OUT/reports/TARGET.

    The settings are the presets', with seeds 0, 1 and 2, whatever defaults are shown below. A flag of `exgrad train`
    changes them in every row, and takes several values: --model=small-cnn --epochs=2 --seed 0 1.
    """

    target: tyro.conf.Positional[Literal["table1", "table2", "table3", "figure2", "figure3", "scaled"]]
    """What to make. It comes before the flags. scaled is the study of docs/results.md, which a CPU can do."""
    blocks: tuple[str, ...] = get_args(Block)
    """The parts of table1 or scaled to keep: cifar10, cifar10-wide (WRN-34-10), cifar100 and imagenet100."""
    cifar10: str = cifar10.PRESET.data
    """Where CIFAR-10 is. By default it is downloaded."""
    cifar100: str = cifar100.PRESET.data
    """Where CIFAR-100 is. By default it is downloaded."""
    imagenet: str = imagenet100.PRESET.data
    """ImageNet's folder, with train/ and val/. --image-size, --class-list and --class-count apply to it alone."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledFlags(Flags):
    """The comparison of docs/results.md, which a CPU can do: a small network that overfits a few images.

    The settings are --model=small-cnn --train-size=2560 --epochs=40 --attack-steps=3 --augment=none --val-size=500
    --test-size=2000, with seeds 0, 1 and 2 on CIFAR-10 and seed 0 on CIFAR-100. A flag of `exgrad train` changes them
    in every row.
    """

    attacks: tuple[str, ...] = ("pgd", "quick")
    """What each run is evaluated with: any of the attacks of exgrad evaluate."""
    last: bool = True
    """Evaluates the last checkpoint as well as the best."""


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    kind = ScaledFlags if "scaled" in arguments[:1] else Flags
    flags, axes = sweep.parse(kind, arguments, "python -m experiments.paper")
    finish = functools.partial(report.report, out=flags.out / "reports" / flags.target)
    sweep.sweep(configs(flags, axes), flags, finish)


def configs(flags: Flags, axes: grid.Axes) -> list[Config]:
    kept, blocks = [name for word in flags.blocks for name in word.split(",")], TARGETS[flags.target]
    if not set(kept) <= set(get_args(Block)) or not set(kept) & set(blocks):
        raise ValueError(f"--blocks={','.join(kept)} must name some of {','.join(blocks)} for {flags.target}.")
    if "data" in axes and len(set(kept) & set(blocks)) > 1:
        raise ValueError("--data would replace every block's data. Give --cifar10, --cifar100 or --imagenet instead.")
    wanted = [config for block in blocks if block in kept for config in _rows(flags, axes, block, blocks[block])]
    grid.check_all_used(axes, wanted)
    if "test_curves" in axes or flags.target == "scaled":
        return wanted
    # Test curves are part of a run's identity, so Figure 2's runs record them whichever target trains them.
    curved = set(map(grid.run_key, _rows(flags, axes, "cifar10", TARGETS["figure2"]["cifar10"])))
    return [config.updated(test_curves=grid.run_key(config) in curved) for config in wanted]


def _rows(flags: Flags, axes: grid.Axes, block: Block, rows: list[Row]) -> list[Config]:
    preset = {
        "cifar10": dataclasses.replace(cifar10.PRESET, data=flags.cifar10),
        "cifar10-wide": dataclasses.replace(cifar10.PRESET, data=flags.cifar10, model="wrn-34-10"),
        "cifar100": dataclasses.replace(cifar100.PRESET, data=flags.cifar100),
        "imagenet100": dataclasses.replace(imagenet100.PRESET, data=flags.imagenet),
    }[block]
    if block != "imagenet100" and "data" not in axes:
        axes = {name: values for name, values in axes.items() if name not in _OF_FOLDERS}
    is_scaled = flags.target == "scaled"
    preset = preset.updated(**SCALE) if is_scaled else preset
    axes = {"seed": (0,) if is_scaled and block == "cifar100" else (0, 1, 2)} | axes
    return grid.combinations(preset, axes, flags.file, [{"method": "exgrad"} | row for row in rows])


if __name__ == "__main__":
    main(sys.argv[1:])
