"""The `exgrad` command. Each of its commands is a module of `exgrad_jax.commands`, loaded only when it is called."""

import importlib
import sys

from exgrad_jax import __version__

COMMANDS = {
    "train": "train a model; with no flags, a small one on the bundled digits",
    "sweep": "train and evaluate every combination of several flags' values",
    "evaluate": "measure a run under PGD and AutoAttack",
    "report": "write tables, figures and a page for some runs",
    "export": "write a run's model for PyTorch",
}


def main(arguments: list[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in COMMANDS:
        importlib.import_module(f"exgrad_jax.commands.{name}").main(rest)
    elif name == "--version":
        print(__version__)
    elif name in ("-h", "--help"):
        print("usage: exgrad COMMAND [flags]; exgrad COMMAND --help lists the flags\n")
        print(*(f"  {command:10}{purpose}" for command, purpose in COMMANDS.items()), sep="\n")
    else:
        sys.exit(f"error: {name!r} is not a command. Choose from {', '.join(COMMANDS)}.")
