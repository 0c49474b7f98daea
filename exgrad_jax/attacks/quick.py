"""The quick evaluation: AutoAttack's figure for a small share of its work. Importing this does not import JAX.

Most of AutoAttack's work goes into images that are far from any boundary. So all images are screened, only the close
ones meet the APGDs, and a random sample of the survivors is audited with all of AutoAttack. An attack that does much
better there than the screen did goes on to more images.

Margins here are in deviations of the image's clean logits, so they do not depend on the model's scale.
"""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks.catalog import AUTOATTACK
from exgrad_jax.attacks.verdicts import BROKEN, UNTRIED, Verdicts, margin_of

CLOSE = 0.03  # an image that the screen brings under this margin meets the APGDs
SAFETY = 2  # an attack meets the images whose margin is under this many times its largest gain on the screen

# The bound fails with a probability of 5% at most. An attack that breaks an audited image drops out of it, which
# leaves a choice among sets of attacks. At most six of those can each be too strong without containing another.
_RISK, _RISK_AFTER_A_BREAK = 0.04, 0.01 / 6

type Work = tuple[str, np.ndarray]


class Audit(NamedTuple):
    images: int  # survivors that met all of AutoAttack
    bound: float  # AutoAttack's accuracy is lower by this share of all the images at most, with 95% confidence
    escalated: tuple[str, ...]  # the attacks that broke an audited image, and so met every survivor


class Outcome(NamedTuple):
    broken_by: np.ndarray  # for each index: "clean", "screen", an attack's name, or "" for a robust image
    audit: Audit


def pending(verdicts: Verdicts, indices: ArrayLike, seed: int) -> Generator[Work, None, Outcome]:
    """Yields each attack that is still needed with its indices, as `Verdicts.pending` does, and returns the outcome.

    Record each attack's margins with its verdicts. The outcome is the same whatever else `verdicts` holds.
    """
    indices = np.asarray(indices, int)
    broken_by = np.where(verdicts.table["clean"][indices] == BROKEN, "clean", "").astype("U16")

    def margins(attack: str) -> np.ndarray:
        return verdicts.numbers[margin_of(attack)][indices]

    def run(attack: str, among: np.ndarray | bool, needs_margins: bool = False) -> Generator[Work]:
        chosen, known = among & (broken_by == ""), verdicts.table[attack][indices]
        lacking = (known == UNTRIED) | (needs_margins & (known != BROKEN) & (margins(attack) == UNTRIED))
        if np.any(chosen & lacking):
            yield attack, indices[chosen & lacking]
        broken_by[chosen & (verdicts.table[attack][indices] == BROKEN)] = attack

    yield from run("screen", True, needs_margins=True)
    screened = margins("screen")
    for attack in AUTOATTACK[:2]:
        yield from run(attack, screened < CLOSE)

    survivors = np.flatnonzero(broken_by == "")
    # Each image has one lot, so a larger sample audits many of the images that a smaller one did.
    lots = np.random.RandomState(seed % 2**32).random_sample(len(verdicts.table["clean"]))[indices[survivors]]
    audited = np.zeros(len(indices), bool)
    audited[survivors[np.argsort(lots)[: audit_size(len(survivors))]]] = True
    for attack in AUTOATTACK:
        yield from run(attack, audited, needs_margins=True)

    escalated = tuple(attack for attack in AUTOATTACK if np.any(broken_by[audited] == attack))
    withstood = audited & (broken_by == "")
    for attack in AUTOATTACK:
        gain = np.max(screened[withstood] - margins(attack)[withstood], initial=0)
        reach = np.inf if attack in escalated else SAFETY * gain
        while True:
            yield from run(attack, screened < reach)
            # Where it breaks an image, it has gained all the margin that the screen left.
            if (further := SAFETY * np.max(screened[broken_by == attack], initial=0)) <= reach:
                break
            reach = further

    missed = most_missed(len(survivors), int(audited.sum()), _RISK_AFTER_A_BREAK if escalated else _RISK)
    missed = 0 if escalated == AUTOATTACK else min(missed, int(np.sum(broken_by == "")))
    return Outcome(broken_by, Audit(int(audited.sum()), missed / len(indices), escalated))


def outcome(verdicts: Verdicts, indices: ArrayLike, seed: int) -> Outcome | None:
    """None while any work is pending."""
    if np.any(verdicts.table["clean"][np.asarray(indices, int)] == UNTRIED):
        return None
    try:
        next(pending(verdicts, indices, seed))
    except StopIteration as end:
        return end.value
    return None


def audit_size(survivors: int) -> int:
    """It grows with the test set, while its share of the work falls."""
    return math.ceil(math.sqrt(survivors))


def most_missed(survivors: int, audited: int, risk: float) -> int:
    """The most breakable images among `survivors` that an audit would overlook with a probability above `risk`."""
    earlier = np.arange(survivors - audited)
    return int(np.sum(np.cumprod((survivors - audited - earlier) / (survivors - earlier)) > risk))
