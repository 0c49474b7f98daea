"""An evaluation of images in memory, as standard AutoAttack (Croce & Hein, ICML 2020) or one of its two relatives."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import jax
import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks import catalog, quick
from exgrad_jax.attacks.attacker import Attacker, LazyImages
from exgrad_jax.attacks.classifier import batches
from exgrad_jax.attacks.doubts import concerns, square_warning
from exgrad_jax.attacks.losses import DLR_CLASSES
from exgrad_jax.attacks.rand import run_rand
from exgrad_jax.attacks.threat import Threat
from exgrad_jax.attacks.verdicts import BROKEN, Verdicts

Version = Literal["standard", "quick", "rand"]

_IMAGES_PER_READ = 64


@dataclasses.dataclass(frozen=True, eq=False)
class AutoAttackResult:
    """The verdict on every image; for "rand", the share of draws that are right. Accuracies are from 0 to 1."""

    correct: np.ndarray = dataclasses.field(repr=False)  # classified correctly when clean
    robust: np.ndarray = dataclasses.field(repr=False)  # and under every attack
    adversarial: np.ndarray = dataclasses.field(repr=False)  # the clean image where no attack succeeded or ran
    cumulative_accuracy: dict[str, float]  # "clean", then what each attack and all before it left
    standard: bool  # all four attacks ran in full, with their usual budgets, on four classes or more
    warnings: list[str]
    audit: quick.Audit | None = None  # of a quick evaluation

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())


def run_cascade(
    logits_fn: Callable[..., Any],
    images: ArrayLike | LazyImages,
    labels: ArrayLike,
    threat: Threat,
    attacks: Iterable[str],
    version: Version,
    seed: int,
    **options: Any,
) -> AutoAttackResult:
    """`exgrad_jax.autoattack` for a JAX function. `options` are those of `Attacker`."""
    stages = _checked_stages(attacks, threat)
    if version not in get_args(Version):
        raise ValueError(f"version={version!r} must be one of {get_args(Version)}.")
    if version != "standard" and stages != catalog.AUTOATTACK:
        raise ValueError(f"version={version!r} chooses its own attacks. Leave out attacks={attacks!r}.")
    fixed = _of_images_alone(logits_fn, version)
    attacker = Attacker(fixed, images, labels, threat, seed=seed, **options)
    correct = attacker.correct  # This checks every image.
    issued: list[str] = []

    def warn(messages: Iterable[str | None]) -> None:
        for message in messages:
            if message and message not in issued and (version != "rand" or concerns(message, ["rand"])):
                issued.append(message)
                warnings.warn(message, stacklevel=4)

    warn(attacker.warnings)  # Warnings about the model should not wait for hours of attacks.
    everything, adversarial = np.arange(len(correct)), np.empty(attacker.images.shape, np.float32)
    if version == "rand":
        clean, robust = np.zeros((2, len(correct)))
        for indices, *scores in run_rand(attacker, logits_fn, everything):
            clean[indices], robust[indices], adversarial[indices] = scores
        warn(attacker.warnings)
        accuracy = {"clean": float(clean.mean()), "rand": float(robust.mean())}
        return AutoAttackResult(clean, robust, adversarial, accuracy, False, issued)

    verdicts = Verdicts(len(correct))
    verdicts.record("clean", everything, ~correct)
    for indices in batches(everything, _IMAGES_PER_READ):
        adversarial[indices] = attacker.read(indices)
    is_quick = version == "quick"
    work = (
        quick.pending(verdicts, everything, seed) if is_quick else verdicts.pending(["autoattack"], everything, stages)
    )
    for attack, remaining in work:
        for indices, broken, found in attacker.run(attack, remaining):
            verdicts.record(attack, indices, broken, attacker.least_margins(attack, indices))
            adversarial[indices] = found
    warn(attacker.warnings)
    if "square" in stages[1:]:
        warn([square_warning(int(np.sum(verdicts.table["square"] == BROKEN)), len(correct))])

    if outcome := is_quick and quick.outcome(verdicts, everything, seed):
        robust = outcome.broken_by == ""
        accuracy = {"clean": float(correct.mean()), "quick": float(robust.mean())}
        return AutoAttackResult(correct, robust, adversarial, accuracy, False, issued, outcome.audit)
    robust, accuracy = correct, {}
    for name in ("clean", *stages):
        robust = robust & (verdicts.table[name] != BROKEN)
        accuracy[name] = float(robust.mean())
    standard = stages == catalog.AUTOATTACK and attacker.classes >= DLR_CLASSES and not attacker.budget.changes
    return AutoAttackResult(correct, robust, adversarial, accuracy, standard, issued)


def _of_images_alone(logits_fn: Callable[..., Any], version: Version) -> Callable[[Any], Any]:
    """A randomised model gets one fixed draw."""

    def call(images: Any) -> Any:
        try:
            return logits_fn(images, jax.random.key(0)) if version == "rand" else logits_fn(images)
        except TypeError as error:
            error.add_note('logits_fn is called with (images, key) if version="rand", and with (images) otherwise.')
            raise

    return call


def _checked_stages(attacks: Iterable[str], threat: Threat) -> tuple[str, ...]:
    """The `attacks` in the order in which they run."""
    chosen = [attacks] if isinstance(attacks, str) else list(attacks)
    if not chosen:
        raise ValueError(f"attacks={attacks!r} names no attack. Choose from {', '.join(catalog.ATTACKS)}.")
    for name in chosen:
        if name not in catalog.ATTACKS:
            raise ValueError(
                f"attack={name!r} is not a known attack. Choose from {', '.join(catalog.ATTACKS)}, or give a version."
            )
        catalog.find(name).load()(threat)  # An attack refuses a norm that it does not support.
    return tuple(name for name in catalog.ATTACKS if name in chosen)
