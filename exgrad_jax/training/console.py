"""What the trainer and the evaluation show. Names from users' data are printed as text, never read as markup."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from exgrad_jax.training.history import Line

COLUMNS = {
    "clean": "clean",
    "pgd": "PGD",
    "apgd_ce": "APGD-CE",
    "apgd_t": "APGD-T",
    "fab_t": "FAB-T",
    "square": "Square",
    "autoattack": "AutoAttack",
}
_MOST_CLASSES_SHOWN = 20


class Screen:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(f"Warning: {text}", style="yellow", soft_wrap=True)

    @contextlib.contextmanager
    def bar(self, title: str, images: int, done: int = 0) -> Iterator[Callable[..., None]]:
        """A progress bar on a terminal. Gives a function that takes the images just done, and perhaps a new title."""
        columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TaskProgressColumn()
        with progress.Progress(
            *columns,
            _Speed(),
            progress.TimeRemainingColumn(),
            "left",
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=900,
            disable=not self._console.is_terminal,
        ) as bar:
            task = bar.add_task(title, total=images, completed=done)
            bar.advance(task, 0)
            yield lambda count, title=None: bar.update(task, advance=count, description=title)

    def epoch(self, line: Line, epochs: int, images: int) -> None:
        loss = "" if line["loss"] is None else f"loss {line['loss']:.3f}  "
        beta = ", ".join(f"{line[name]:.3f}" for name in ("beta_clean", "beta_adv", "beta_awp"))
        left = f", {duration(line['seconds'] * (epochs - line['epoch']))} left" if line["epoch"] < epochs else ""
        self.say(
            f"epoch {line['epoch']}/{epochs}  {loss}val clean {line['val_clean']:.1f}%  PGD {line['val_pgd']:.1f}%  "
            f"beta ({beta})  {_rate(images / line['seconds'])}{left}"
        )

    def evaluations(self, records: list[dict[str, Any]], by_class: bool = False) -> None:
        """A row for each set of images, so that no row mixes two."""
        last = records[-1]
        names = [name for name in COLUMNS if any(record[name] is not None for record in records)]
        self.say(f"Test accuracy in %, with its standard error, under {threat_text(last['norm'], last['epsilon'])}:")
        table = Table("images", *(COLUMNS[name] for name in names), box=None)
        for record in records:
            cells = (f"{record[n]:.2f}±{record['error'][n]:.2f}" if record[n] is not None else "" for n in names)
            table.add_row(f"{record['images']:,}", *cells)
        self._table(table)
        if last["cumulative"] and last["autoattack"] is not None:
            stages = ", ".join(f"{COLUMNS[name]} {value:.2f}" for name, value in last["cumulative"].items())
            self.say(f"Each attack above is measured alone. Cumulative, after each stage: {stages}")
        if by_class:
            worst = sorted(last["by_class"], key=lambda row: row[names[-1]])[:_MOST_CLASSES_SHOWN]
            table = Table("class, worst first", "images", *(COLUMNS[name] for name in names), box=None)
            for row in worst:
                table.add_row(Text(row["class"]), str(row["images"]), *(f"{row[name]:.1f}" for name in names))
            self._table(table)
        for warning in last["warnings"]:
            self.warn(warning)

    def _table(self, table: Table) -> None:
        """At its natural width: a narrow terminal may wrap it, but no figure is cut short."""
        table.width = self._console.measure(table, options=self._console.options.update_width(1000)).maximum
        self._console.print(table, crop=False)


class _Speed(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(_rate(task.speed) if task.speed else "")


def _rate(images_a_second: float) -> str:
    return f"{images_a_second:,.{int(images_a_second < 100)}f} images/s"


def threat_text(norm: str, epsilon: float) -> str:
    levels = epsilon * 255
    radius = f"{round(levels)}/255" if epsilon and abs(levels - round(levels)) < 1e-9 else f"{epsilon:g}"
    return f"{'Linf' if norm == 'linf' else 'L2'} {radius}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def command(*words: Any) -> str:
    return shlex.join(map(str, words))
