"""The paper's claims and our own, each judged from the runs."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from exgrad_jax.reporting.paired import Difference, paired_difference
from exgrad_jax.runs.results import TITLES
from experiments.scaled.rows import FAST, MAIN, RADII
from experiments.scaled.summaries import Summary

Runs = dict[str, dict[int, Summary]]  # by label and seed
NOT_RUN = "not run"


class Comparison(NamedTuple):
    accuracies: tuple[float, float]
    gap: Difference
    seeds: int
    images: int

    def verdict(self, least: float = 0) -> str:
        """On the claim that the gap is above `least`. Its 95% interval decides."""
        if abs(self.gap.points - least) <= self.gap.margin:
            return "within noise"
        if self.seeds == 1:  # the spread over seeds, which one seed cannot show, could only widen the interval
            return "needs more seeds"
        return "holds" if self.gap.points > least else "does not hold"


def compare(runs: Runs, better: str, worse: str, attack: str) -> Comparison | None:
    """On the seeds and images that both rows have."""
    if (both := verdicts(runs, (better, worse), attack)) is None:
        return None
    first, second = both / 100
    gap = paired_difference(first, second, same_seeds=True)
    return Comparison((float(both[0].mean()), float(both[1].mean())), gap, *first.shape)


def verdicts(runs: Runs, labels: Sequence[str], attack: str, most: float = np.inf) -> np.ndarray | None:
    """`[rows, seeds, images]`, in %: as many images as one seed has in every row, and all the seeds that have those."""
    rows = [{seed: run.right.get(attack, ()) for seed, run in runs.get(label, {}).items()} for label in labels]
    counts = {seed: int(min(most, *(len(row.get(seed, ())) for row in rows))) for seed in sorted(rows[0])}
    if not (images := max(counts.values(), default=0)):
        return None
    return 100.0 * np.array([[row[seed][:images] for seed in counts if counts[seed] == images] for row in rows])


def judge(runs: Runs) -> dict[str, list[list[str]]]:
    """Under each heading, rows of a claim, its figures and its verdict."""

    def beats(better: str, worse: str, attack: str, least: float = 0) -> list[str]:
        claim = f"{better} beats {worse} in {TITLES[attack]} accuracy" + (f" by over {least} points" if least else "")
        if not (found := compare(runs, better, worse, attack)):
            return [claim, "", NOT_RUN]
        first, second = found.accuracies
        figures = f"{first:.2f} against {second:.2f}: {found.gap.points:+.2f} ± {found.gap.margin:.2f}"
        return [claim, f"{figures} ({found.seeds} × {found.images:,})", found.verdict(least)]

    def lead(label: str) -> float:
        return found.gap.points if (found := compare(runs, label, MAIN[0], "apgd_t")) else -np.inf

    low, middle, high = RADII
    strong = ("apgd_t", "autoattack")
    half, equal = FAST
    # APGD-T picks it, since it is measured on more images than AutoAttack, and finds nearly all that that does.
    best = max(MAIN, key=lead)
    return {
        "The paper's claim 1: the clean gradient is subtracted": list(_coefficients(runs)),
        "The paper's claim 2: the radius trades clean accuracy for robustness, and ExGrad beats AWP": [
            beats(low, high, "clean"),
            beats(high, low, "pgd"),
            *(beats(radius, "AWP", attack) for attack in ("pgd", *strong) for radius in RADII),
        ],
        "The paper's claim 3: all three candidates are needed, and the gain is not one of size": [
            *(beats(middle, f"β_{name} = 0", "pgd") for name in ("clean", "adv", "awp")),
            beats("β_clean = 0.1", "β_clean = -0.2", "clean"),
            beats("β_clean = -0.2", "β_clean = 0.1", "pgd"),
            beats(middle, "the paper's fixed β", "pgd"),
            *(beats(f"norm-matched, {radius}", other, "pgd") for radius in RADII for other in ("AWP", radius)),
        ],
        "ExGrad against the cheapest baseline": [beats(low, "PGD-AT", attack) for attack in ("clean", "pgd", *strong)],
        "Our own choices": [
            beats(middle, other, attack)
            for other in ("adjoint", "attack on batch statistics")
            for attack in ("pgd", "apgd_t")
        ],
        "The fast recipe against the best main row, and against the cheapest": [
            *(beats(half, best, attack) for attack in strong),
            *(beats(equal, best, attack, 1.5) for attack in strong),
            *(beats(equal, other, "clean") for other in dict.fromkeys([best, "PGD-AT"])),
            beats(equal, "PGD-AT", "apgd_t"),
        ],
    }


def _coefficients(runs: Runs) -> Iterator[list[str]]:
    def claim(text: str, name: str, late: bool, *tests: str) -> list[str]:
        if not all(radius in runs for radius in RADII):
            return [text, "", NOT_RUN]
        histories = [[run.history for run in runs[radius].values()] for radius in RADII]
        values = [
            statistics.fmean(line[name] for own in seeds for line in (own[3 * len(own) // 4 :] if late else own[:1]))
            for seeds in histories
        ]
        met = {
            "negative": max(values) < 0,
            "falling": all(a > b for a, b in itertools.pairwise(values)),
            "minority": max(values) < 0.5,
        }
        figures = ", ".join(f"{value:.3f}" for value in values) + " at the three radii"
        return [text, figures, "holds" if all(met[test] for test in tests) else "does not hold"]

    yield claim(
        "Mean β_clean is negative in the first epoch, and more so with R", "beta_clean", False, "negative", "falling"
    )
    yield claim("Mean p_clean in the last quarter falls with R", "p_clean", True, "falling")
    yield claim("The share of those batches with p_clean < 0 is under a half", "p_clean_below_zero", True, "minority")
