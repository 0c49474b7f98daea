"""`exgrad train`, and the presets in `experiments`."""

import dataclasses
import sys
from typing import Annotated

import tyro

from exgrad_jax.commands import grid, shell
from exgrad_jax.runs.config import Config, flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags:
    """Trains a classifier adversarially. Run the same command again to go on where it stopped."""

    config: str | None = None
    """A TOML file, or a run's config.json, with defaults for the other flags."""
    settings: Annotated[Config, tyro.conf.arg(name="")] = Config()  # only for --help: `grid` reads these flags


@shell.plain_errors()
def main(arguments: list[str] | None = None, preset: Config | None = None) -> None:
    prog, preset = None if preset else "exgrad train", preset or Config()
    axes, rest = grid.read_axes(sys.argv[1:] if arguments is None else arguments, prog)
    flags = shell.parse(Flags, rest, prog, Flags(settings=preset))
    if several := [name for name, values in axes.items() if len(values) > 1]:
        raise ValueError(f"{flag(several[0])} takes one value here. `exgrad sweep` takes several.")
    shell.set_up_process()
    (config,) = grid.combinations(preset, axes, grid.read_file(flags.config, axes))
    grid.check_all_used(axes, [config])
    from exgrad_jax.training.train import train

    train(config)
