"""The paper's claims and our own, each judged from the runs."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from exgrad_jax.runs.results import TITLES
from experiments.scaled.rows import FAST, MAIN, RADII
from experiments.scaled.summaries import Summary

Runs = dict[str, dict[int, Summary]]  # by label and seed
NOT_RUN = "not run"


class Difference(NamedTuple):
    accuracies: tuple[float, float]
    error: float
    seeds: int
    images: int
    has_spread: bool = True  # whether the error includes that between seeds

    @property
    def points(self) -> float:
        return self.accuracies[0] - self.accuracies[1]

    def verdict(self, least: float = 0) -> str:
        """On the claim that it is above `least`. Two errors decide."""
        if not self.has_spread:
            return "needs more seeds"
        if abs(self.points - least) <= 2 * self.error:
            return "within noise"
        return "holds" if self.points > least else "does not hold"


def difference(runs: Runs, better: str, worse: str, attack: str) -> Difference | None:
    """Paired by seed and by image. Its error joins that of the images with that of the seeds."""
    if (both := verdicts(runs, (better, worse), attack)) is None:
        return None
    gaps = both[0] - both[1]
    seeds, images = gaps.shape
    # One seed cannot show how much runs vary, and three may agree by luck, so the main rows set a floor.
    pairs = (verdicts(runs, pair, attack, images) for pair in itertools.combinations(MAIN, 2))
    usual = [_variance((pair[0] - pair[1]).mean(1)) for pair in pairs if pair is not None and pair.shape[1] > 1]
    between_seeds = max(_variance(gaps.mean(1)), statistics.fmean(usual or [0]))
    error = (_variance(gaps.mean(0)) / images + between_seeds / seeds) ** 0.5
    return Difference((float(both[0].mean()), float(both[1].mean())), error, seeds, images, seeds > 1 or bool(usual))


def verdicts(runs: Runs, labels: Sequence[str], attack: str, most: float = np.inf) -> np.ndarray | None:
    """`[rows, seeds, images]`, in %: as many images as one seed has in every row, and all the seeds that have those."""
    rows = [{seed: run.right.get(attack, ()) for seed, run in runs.get(label, {}).items()} for label in labels]
    counts = {seed: int(min(most, *(len(row.get(seed, ())) for row in rows))) for seed in sorted(rows[0])}
    if not (images := max(counts.values(), default=0)):
        return None
    return 100.0 * np.array([[row[seed][:images] for seed in counts if counts[seed] == images] for row in rows])


def _variance(values: np.ndarray) -> float:
    return float(values.var(ddof=1)) if len(values) > 1 else 0.0


def judge(runs: Runs) -> dict[str, list[list[str]]]:
    """Under each heading, rows of a claim, its figures and its verdict."""

    def beats(better: str, worse: str, attack: str, least: float = 0) -> list[str]:
        claim = f"{better} beats {worse} in {TITLES[attack]} accuracy" + (f" by over {least} points" if least else "")
        if not (gap := difference(runs, better, worse, attack)):
            return [claim, "", NOT_RUN]
        first, second = gap.accuracies
        figures = f"{first:.2f} against {second:.2f}: {gap.points:+.2f} ± {gap.error:.2f}"
        return [claim, f"{figures} ({gap.seeds} × {gap.images:,})", gap.verdict(least)]

    low, middle, high = RADII
    strong = ("apgd_t", "autoattack")
    half, equal = FAST
    # APGD-T picks it, since it is measured on more images than AutoAttack, and finds nearly all that that does.
    best = max(MAIN, key=lambda label: gap.points if (gap := difference(runs, label, MAIN[0], "apgd_t")) else -np.inf)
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
