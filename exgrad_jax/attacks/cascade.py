"""Standard AutoAttack (Croce & Hein, ICML 2020): four attacks in turn, each on the images that are still unbroken."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks import catalog
from exgrad_jax.attacks.attacker import Attacker, LazyImages
from exgrad_jax.attacks.checks import square_warning
from exgrad_jax.attacks.classifier import LogitsFn, batches
from exgrad_jax.attacks.losses import DLR_CLASSES
from exgrad_jax.attacks.threat import Threat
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


def run_cascade(
    logits_fn: LogitsFn,
    images: ArrayLike | LazyImages,
    labels: ArrayLike,
    threat: Threat,
    attacks: Iterable[str],
    **options: Any,
) -> AutoAttackResult:
    """`exgrad_jax.autoattack` for a JAX function. `options` are those of `Attacker`."""
    stages = _checked_stages(attacks, threat)
    attacker = Attacker(logits_fn, images, labels, threat, **options)
    correct = attacker.correct  # This checks every image.
    issued: list[str] = []

    def warn(messages: Iterable[str | None]) -> None:
        for message in messages:
            if message and message not in issued:
                issued.append(message)
                warnings.warn(message, stacklevel=4)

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
