"""`exgrad export`."""

import dataclasses
from typing import Literal

import tyro

from exgrad_jax.commands import shell


@dataclasses.dataclass(frozen=True)
class Flags:
    """Writes a run's model for PyTorch, as a state dict in model.safetensors. A built-in one gets a model.py too."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    out: str | None = None
    """The folder to write. By default export/ in the run's."""
    checkpoint: Literal["best", "last"] = "best"
    """The weights to export."""
    model: str | None = None
    """module:factory, if the run trained a PyTorch module of your own."""


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    flags = dataclasses.asdict(shell.parse(Flags, arguments, "exgrad export"))
    shell.set_up_process()
    from exgrad_jax.evaluation.export import export

    export(flags.pop("run"), **flags)
