"""`exgrad train`, and the presets in `experiments`."""

import argparse
import dataclasses

from exgrad_jax.commands import grid, shell
from exgrad_jax.training.config import Config, recipe_settings


@shell.plain_errors()
def main(arguments: list[str] | None = None, preset: Config | None = None) -> None:
    # The recipe is read first, since it gives the other flags their defaults.
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    first.add_argument("--recipe", default="paper")
    chosen, arguments = first.parse_known_args(arguments)
    given = (grid.read_flag(word)[0] for word in arguments if word.startswith("--"))
    defaults = dataclasses.replace(preset or Config(), **recipe_settings(chosen.recipe, given))
    config = shell.parse(Config, arguments, None if preset else "exgrad train", defaults)
    shell.set_up_process()
    from exgrad_jax.training.loop import train

    train(config)
