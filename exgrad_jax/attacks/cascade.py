"""Standard AutoAttack (Croce & Hein, ICML 2020): four attacks in turn, each on the images that are still unbroken."""

import dataclasses
import warnings
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks.attacker import ATTACKS, Attacker, check_attack, square_warning
from exgrad_jax.attacks.classifier import DLR_CLASSES, LogitsFn
from exgrad_jax.attacks.threat import Norm, Threat


@dataclasses.dataclass(frozen=True, eq=False)
class AutoAttackResult:
    """The verdict on every image. Accuracies are fractions of all the images."""

    correct: np.ndarray = dataclasses.field(repr=False)  # classified correctly when clean
    robust: np.ndarray = dataclasses.field(repr=False)  # and under every attack
    adversarial: np.ndarray = dataclasses.field(repr=False)  # the clean image where no attack succeeded or ran
    cumulative_accuracy: dict[str, float]  # "clean", then what each attack and all before it left
    standard: bool  # all four attacks ran, on four classes or more
    warnings: list[str]

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())


def autoattack(
    logits_fn: LogitsFn,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: float,
    norm: Norm = "linf",
    batch_size: int | None = None,
    seed: int = 0,
    attacks: Iterable[str] = ATTACKS,
) -> AutoAttackResult:
    """Finds which images a model classifies correctly under APGD-CE, APGD-T, FAB-T and Square.

    A robust image costs about 1900 gradient passes and 5900 forward passes; a broken one stops early.

    Args:
        logits_fn: maps a batch of images to `[batch, classes]` logits. It is deterministic, in inference mode, and
            does its own normalisation.
        images: `[N, height, width, channels]` in [0, 1].
        labels: `[N]` class numbers.
        epsilon: the radius in pixel units; on CIFAR usually `8 / 255` for "linf" and 0.5 for "l2".
        norm: "linf" or "l2".
        batch_size: images under attack at once; None picks it for the device and the image size.
        seed: of the random starts and of Square.
        attacks: those to run, always in the standard order.
    """
    chosen = [attacks] if isinstance(attacks, str) else list(attacks)
    if not chosen:
        raise ValueError(f"attacks={attacks!r} names no attack. Choose from {', '.join(ATTACKS)}.")
    for attack in chosen:
        check_attack(attack)
    stages = [attack for attack in ATTACKS if attack in chosen]
    attacker = Attacker(logits_fn, images, labels, Threat(epsilon, norm), batch_size=batch_size, seed=seed)
    issued: list[str] = []

    def warn(messages: Iterable[str | None]) -> None:
        for message in messages:
            if message and message not in issued:
                issued.append(message)
                warnings.warn(message, stacklevel=3)

    warn(attacker.warnings)  # Those about the model should not have to wait for hours of attacks.
    robust, adversarial = attacker.correct.copy(), attacker.images.copy()
    accuracy, broken_by = {"clean": float(robust.mean())}, {}
    for attack in stages:
        survivors = np.flatnonzero(robust)
        for indices, broken, found in attacker.run(attack, survivors):
            robust[indices], adversarial[indices] = ~broken, found
        accuracy[attack], broken_by[attack] = float(robust.mean()), len(survivors) - int(robust.sum())
    warn(attacker.warnings)
    if len(stages) > 1:
        warn([square_warning(broken_by.get("square", 0), len(robust))])

    standard = len(stages) == len(ATTACKS) and attacker.classes >= DLR_CLASSES
    return AutoAttackResult(attacker.correct, robust, adversarial, accuracy, standard, issued)
