"""Writes docs/results.md and its figures from the summaries alone: python -m experiments.scaled.page"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import jinja2
import matplotlib

from exgrad_jax.reporting import blocks, figures
from exgrad_jax.reporting.runs import Finished
from exgrad_jax.reporting.tables import spread
from exgrad_jax.training.config import Config, flag
from exgrad_jax.training.console import COLUMNS
from exgrad_jax.training.history import best_epoch
from exgrad_jax.training.verdicts import HEADLINE
from experiments import timing
from experiments.scaled import claims, rows, summaries
from experiments.scaled.summaries import Summary

DOCS = Path(__file__).parents[2] / "docs"
_FIGURES = {
    "figure2": (figures.learning_curves, ("PGD-AT", "AWP", "R = 1.0")),
    "figure3": (figures.coefficient_curves, rows.RADII),
}


def write(docs: Path) -> None:
    found = read(docs)
    runs = _by_label(found)
    for name, (draw, labels) in _FIGURES.items():
        settings = [
            [Finished(docs, s.record, s.history, "", {}) for s in runs[label].values()]
            for label in labels
            if label in runs
        ]
        with matplotlib.rc_context(figures.STYLE):
            for block in blocks.arrange(settings):
                next(draw(block)).savefig(docs / "results" / f"{name}.png", dpi=90)
    (docs / "results.md").write_text(text(found), "utf-8")


def read(docs: Path) -> list[Summary]:
    return [summaries.read(path) for path in sorted((docs / "results").glob("*.json"))]


def text(found: list[Summary]) -> str:
    runs = _by_label(found)
    if not runs:
        raise ValueError("No run of the study has finished, so there is no page to write.")
    example = next(
        iter(next((runs[label] for label in rows.MAIN if label in runs), next(iter(runs.values()))).values())
    )
    planned = [row for row in rows.rows(rows.SCALE) if not row.is_trial]
    return (
        jinja2.Template(Path(__file__).with_name("page.md").read_text("utf-8"), trim_blocks=True).render(
            record=example.record,
            hardware="; ".join(sorted({summary.hardware for summary in found})),
            finished=sum(map(len, runs.values())),
            unattacked=sum(
                bool(row.lacking(run.right, len(run.right["clean"])))
                for row in planned
                for run in runs.get(row.label, {}).values()
            ),
            planned=sum(len(row.seeds) for row in planned),
            missing=[row.label for row in planned if row.label not in runs],
            accuracy="\n".join(_accuracy({row.label: runs[row.label] for row in planned if row.label in runs})),
            verdicts={
                heading: "\n".join([*timing.table(["claim", "figures", "verdict"], []), *map(timing.row, lines)])
                for heading, lines in claims.judge(runs).items()
            },
            figures=[name for name, (_, labels) in _FIGURES.items() if runs.keys() & set(labels)],
            trials="\n".join(_trials([summary for summary in found if not summary.label])),
        )
        + "\n"
    )


def _by_label(found: list[Summary]) -> claims.Runs:
    runs: claims.Runs = collections.defaultdict(dict)
    for summary in (summary for summary in found if summary.label):
        if runs[summary.label].setdefault(summary.record["seed"], summary) is not summary:
            raise ValueError(f"Two summaries are of {summary.label}, seed {summary.record['seed']}. Remove the older.")
    return dict(runs)


def _accuracy(runs: claims.Runs) -> Iterator[str]:
    yield from timing.table(["method"], ["work", *(COLUMNS[name] for name in HEADLINE)])
    for label, seeds in runs.items():
        cells = [label, f"{statistics.fmean(run.work for run in seeds.values()) / 1e6:.1f}"]
        for name in HEADLINE:
            # Some rows have more images, and would not compare with the others on those.
            if (right := claims.verdicts(runs, [label], name, rows.THOROUGH.get(name, math.inf))) is not None:
                mean = " ± ".join(f"{part:.2f}" for part in spread(right[0].mean(1).tolist()) if part is not None)
                cells.append(f"{mean} ({right.shape[1]} × {right.shape[2]:,})")
            else:
                cells.append("")
        yield timing.row(cells)


def _trials(trials: list[Summary]) -> Iterator[str]:
    yield from timing.table(["flags"], ["work", "clean", "PGD-20", "margin attack"])
    scale = {field.name: getattr(rows.SCALE, field.name) for field in dataclasses.fields(Config)}
    shown = scale.keys() - {"data", "epsilon", "precision", "val_size", "test_size", "select"}
    scored = [(trial.history[(best_epoch(trial.history, "val-margin") or 0) - 1], trial) for trial in trials]
    for line, trial in sorted(scored, key=lambda pair: -pair[0]["val_margin"]):
        changes = {
            name: value for name in scale if name in shown and (value := getattr(trial.config, name)) != scale[name]
        }
        flags = " ".join(flag(name) + ("" if value is True else f"={value}") for name, value in changes.items())
        accuracies = (f"{line[f'val_{name}']:.2f}" for name in ("clean", "pgd", "margin"))
        yield timing.row([f"`{flags}`", f"{trial.work / 1e6:.1f}", *accuracies])


if __name__ == "__main__":
    write(DOCS)
