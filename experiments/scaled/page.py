"""Writes docs/results.md and its figures from the summaries alone: python -m experiments.scaled.page"""

import argparse
import collections
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import jinja2
import matplotlib

from exgrad_jax.reporting import blocks, canvas, plots
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.reporting.tables import spread
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.defaults import RECIPES
from exgrad_jax.runs.metrics import best_epoch
from exgrad_jax.runs.results import PAPER_COLUMNS, TITLES
from experiments.benchmarking import timing
from experiments.scaled import claims, rows, summaries
from experiments.scaled.summaries import Summary

DOCS = Path(__file__).parents[2] / "docs"
_FIGURES = {
    "figure2": (plots.learning_curves, ("PGD-AT", "AWP", "R = 1.0")),
    "figure3": (plots.coefficient_curves, rows.RADII),
}


def keep_to_scale(docs: Path, scale: Config) -> None:
    """Notes the scale beside the summaries, so that those of two scales never share a page."""
    given = rows.flags(scale, rows.SCALE)
    if (noted := _noted_flags(docs)) and noted != given:
        raise ValueError(f"{docs} holds the study at another scale, {noted}. Give this one its own --out.")
    if docs != DOCS and not noted:
        (docs / "results").mkdir(parents=True, exist_ok=True)
        (docs / "results" / "flags.txt").write_text(given, "utf-8")


def _noted_flags(docs: Path) -> str | None:
    path = docs / "results" / "flags.txt"
    return path.read_text("utf-8") if path.exists() else None


def write(docs: Path) -> None:
    found = read(docs)
    runs = _by_label(found)
    for name, (draw, labels) in _FIGURES.items():
        settings = [
            [FinishedRun(docs, s.record, s.history, "", {}) for s in runs[label].values()]
            for label in labels
            if label in runs
        ]
        with matplotlib.rc_context(canvas.STYLE):
            for block in blocks.arrange(settings):
                next(draw(block)).figure.savefig(docs / "results" / f"{name}.png", dpi=140)
    (docs / "results.md").write_text(text(found, _noted_flags(docs)), "utf-8")


def read(docs: Path) -> list[Summary]:
    return [summaries.read(path) for path in sorted((docs / "results").glob("*.json"))]


def text(found: list[Summary], flags: str | None = None) -> str:
    """`flags` are those of another scale than that of the manual's own page."""
    runs = _by_label(found)
    if not runs:
        raise ValueError("No run of the study has finished, so there is no page to write.")
    example = next(
        iter(next((runs[label] for label in rows.MAIN if label in runs), next(iter(runs.values()))).values())
    )
    both = [(s.right["apgd_t"], s.right["autoattack"]) for s in found if "autoattack" in s.right]
    missed = [first[: len(whole)] & ~whole[: len(first)] for first, whole in both]
    planned = [row for row in rows.rows(rows.SCALE) if not row.is_trial]
    return (
        jinja2.Template(Path(__file__).with_name("page.md").read_text("utf-8"), trim_blocks=True).render(
            flags=flags,
            record=example.record.to_json(),
            attacked=sum(map(len, missed)),
            missed=sum(int(images.sum()) for images in missed),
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
        if runs[summary.label].setdefault(summary.config.seed, summary) is not summary:
            raise ValueError(f"Two summaries are of {summary.label}, seed {summary.config.seed}. Remove the older.")
    return dict(runs)


def _accuracy(runs: claims.Runs) -> Iterator[str]:
    yield from timing.table(["method"], ["work", *(TITLES[name] for name in PAPER_COLUMNS)])
    for label, seeds in runs.items():
        cells = [label, f"{statistics.fmean(run.work for run in seeds.values()) / 1e6:.1f}"]
        for name in PAPER_COLUMNS:
            # Some rows have more images, and would not compare with the others on those.
            if (right := claims.verdicts(runs, [label], name, rows.THOROUGH.get(name, math.inf))) is not None:
                mean = " ± ".join(f"{part:.2f}" for part in spread(right[0].mean(1).tolist()) if part is not None)
                cells.append(f"{mean} ({right.shape[1]} × {right.shape[2]:,})")
            else:
                cells.append("")
        yield timing.row(cells)


def _trials(trials: list[Summary]) -> Iterator[str]:
    scale = rows.SCALE
    fast = scale.updated(**RECIPES["fast"])
    yield from timing.table(["flags"], ["work", "clean", "PGD-20", "margin attack"])
    scored = [(trial.history[(best_epoch(trial.history, "val-margin") or 0) - 1], trial) for trial in trials]
    for line, trial in sorted(scored, key=lambda pair: -pair[0]["val_margin"]):
        flags = rows.trial_flags(trial.config, scale)
        chosen = flags == rows.trial_flags(fast.updated(epochs=trial.config.epochs), scale)
        accuracies = (f"{line[f'val_{name}']:.2f}" for name in ("clean", "pgd", "margin"))
        yield timing.row([f"`{flags}`" + " (**fast**)" * chosen, f"{trial.work / 1e6:.1f}", *accuracies])


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    write(DOCS)
