"""Printing to the terminal. Names from users' data are printed as text, never read as markup."""

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import rich.console
from rich import progress
from rich.table import Table
from rich.text import Text


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self._rich = rich.console.Console(quiet=quiet, markup=False, highlight=False, emoji=False)

    def say(self, text: str, style: str | None = None) -> None:
        self._rich.print(_encodable(text), style=style, soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def table(self, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
        """At its natural width: a narrow terminal may wrap it, but no number is cut short."""
        table = Table(*header, box=None)
        for row in rows:
            table.add_row(*(Text(_encodable(cell)) for cell in row))
        table.width = self._rich.measure(table, options=self._rich.options.update_width(1000)).maximum
        self._rich.print(table, crop=False)

    @contextlib.contextmanager
    def bar(self, title: str, images: int, done: int = 0) -> Iterator[Callable[..., None]]:
        """A progress bar on a terminal. Gives a function that takes the images just done, and perhaps a new title."""
        columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TaskProgressColumn()
        with progress.Progress(
            *columns,
            _Speed(),
            progress.TimeRemainingColumn(),
            "left",
            console=self._rich,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=900,
            disable=not self._rich.is_terminal,
        ) as bar:
            task = bar.add_task(title, total=images, completed=done)
            bar.advance(task, 0)
            yield lambda count, title=None: bar.update(task, advance=count, description=title)


class _Speed(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(rate(task.speed) if task.speed else "")


def rate(images_a_second: float) -> str:
    return f"{images_a_second:,.{int(images_a_second < 100)}f} images/s"


def threat_text(norm: str, epsilon: Any) -> str:
    return f"{norm.capitalize()} {distance_text(epsilon)}"


def distance_text(distance: Any) -> str:
    levels = distance * 255
    return f"{round(levels)}/255" if distance and abs(levels - round(levels)) < 1e-9 else f"{distance:g}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def command(*words: Any) -> str:
    return shlex.join(map(str, words))


def _encodable(text: str) -> str:
    """With escapes for the characters that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
