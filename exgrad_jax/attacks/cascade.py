"""Standard AutoAttack (Croce & Hein, ICML 2020): four attacks in turn, each on the images that are still unbroken."""

import dataclasses
import warnings
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks import catalog
from exgrad_jax.attacks.attacker import Attacker, LazyImages
from exgrad_jax.attacks.checks import square_warning
from exgrad_jax.attacks.classifier import LogitsFn, batches
from exgrad_jax.attacks.losses import DLR_CLASSES
from exgrad_jax.attacks.threat import Norm, Threat
from exgrad_jax.attacks.verdicts import BROKEN, Verdicts

_IMAGES_PER_READ = 64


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
    images: ArrayLike | LazyImages,
    labels: ArrayLike,
    *,
    epsilon: float,
    norm: Norm = "linf",
    batch_size: int | None = None,
    seed: int = 0,
    attacks: Iterable[str] = catalog.AUTOATTACK,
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
    threat = Threat(epsilon, norm)
    stages = _checked_stages(attacks, threat)
    attacker = Attacker(logits_fn, images, labels, threat, batch_size=batch_size, seed=seed)
    correct = attacker.correct  # This checks every image.
    issued: list[str] = []

    def warn(messages: Iterable[str | None]) -> None:
        for message in messages:
            if message and message not in issued:
                issued.append(message)
                warnings.warn(message, stacklevel=3)

    warn(attacker.warnings)  # Warnings about the model should not wait for hours of attacks.
    everything, verdicts = np.arange(len(correct)), Verdicts(len(correct))
    verdicts.record("clean", everything, ~correct)
    adversarial = np.empty(attacker.images.shape, np.float32)
    for indices in batches(everything, _IMAGES_PER_READ):
        adversarial[indices] = attacker.read(indices)
    for attack, remaining in verdicts.pending(["autoattack"], everything, stages):
        for indices, broken, found in attacker.run(attack, remaining):
            verdicts.record(attack, indices, broken)
            adversarial[indices] = found
    warn(attacker.warnings)
    if "square" in stages[1:]:
        warn([square_warning(int(np.sum(verdicts.table["square"] == BROKEN)), len(correct))])

    robust, accuracy = correct, {}
    for name in ("clean", *stages):
        robust = robust & (verdicts.table[name] != BROKEN)
        accuracy[name] = float(robust.mean())
    standard = stages == catalog.AUTOATTACK and attacker.classes >= DLR_CLASSES
    return AutoAttackResult(correct, robust, adversarial, accuracy, standard, issued)


def _checked_stages(attacks: Iterable[str], threat: Threat) -> tuple[str, ...]:
    """The `attacks` in the order in which they run."""
    chosen = [attacks] if isinstance(attacks, str) else list(attacks)
    if not chosen:
        raise ValueError(f"attacks={attacks!r} names no attack. Choose from {', '.join(catalog.ATTACKS)}.")
    for name in chosen:
        catalog.find(name).load()(threat)  # An attack refuses a norm that it does not support.
    return tuple(name for name in catalog.ATTACKS if name in chosen)
