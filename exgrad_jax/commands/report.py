"""`exgrad report`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import tyro

from exgrad_jax.commands import shell
from exgrad_jax.console import Console
from exgrad_jax.runs.files import local_folder


@dataclasses.dataclass(frozen=True)
class Flags:
    """Writes a page, figures and tables for some runs, with the mean and sample deviation over their seeds."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders that hold them."""
    out: str = "report"
    """The folder to write to."""
    baseline: str | None = None
    """A row's name, or one of its run folders. Adds each other row's paired difference from it, with a 95% interval."""


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    flags = shell.parse(Flags, arguments, "exgrad report")
    if not flags.runs:
        raise ValueError("Name a run folder, or a folder of them: exgrad report runs --out=report")
    report(flags.runs, local_folder(flags.out), flags.baseline)


def report(runs: Sequence[str | os.PathLike[str]], out: Path, baseline: str | None = None) -> None:
    from exgrad_jax.reporting.page import write_report

    console = Console()
    for note in write_report(runs, out, baseline):
        console.warn(note)
    console.say(f"The report is {out / 'index.html'}, with its tables and figures beside it.")
