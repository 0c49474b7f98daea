"""The warnings that come with a figure that may be too high. Importing this does not import JAX."""

from collections.abc import Iterable

UNRELIABLE = "The robust accuracy is unreliable"
RANDOMISED = (
    "The model looks randomised in evaluation mode: an image's logits change between passes, or with the rest of its "
    "batch. That makes its robust accuracy unreliable. In evaluation mode, turn dropout off and give BatchNorm its "
    'running statistics. If it is meant to be random, use --attacks=rand, or version="rand".'
)
NOT_RANDOM = (
    "The model draws no random numbers in evaluation mode, so rand is only a weaker attack than AutoAttack. If it is "
    "meant to be random, it must draw from the key that it is given."
)
_MASKED = "That is a sign of masked gradients, which call for an adaptive attack."
_MASKED_SHARE = 0.002


def gradient_warnings(zero: int, non_finite: int) -> list[str]:
    """For the numbers of images with a zero gradient at a targeted attack's start, and a non-finite one anywhere."""
    faults = {"zero gradient at the start of a targeted attack": zero, "NaN or infinite gradient": non_finite}
    return [
        f"{UNRELIABLE}: the model has a {fault} for {count} of the images, so the white-box attacks may miss "
        "adversarial images. Look for a step in logits_fn that is not differentiable, and see whether more "
        "--apgd-restarts or --square-queries lower the figure."
        for fault, count in faults.items()
        if count
    ]


def square_warning(broken: int, total: int) -> str | None:
    """The warning, if one is due, when Square broke `broken` images that white-box attacks left, of `total` in all."""
    if broken / total <= _MASKED_SHARE:
        return None
    return (
        f"{UNRELIABLE}: Square, which uses no gradients, broke {broken} of {total} images that had withstood the "
        f"white-box attacks. {_MASKED} See whether more --square-queries or --apgd-restarts, or --transfer-from, "
        "lower the figure."
    )


def transfer_warning(broken: int, total: int, source: str) -> str | None:
    """The same for the images of an attack on another model."""
    if broken / total <= _MASKED_SHARE:
        return None
    return (
        f"{UNRELIABLE}: images made against {source} broke {broken} of {total} that had withstood the attacks on this "
        f"model. {_MASKED} See whether more --apgd-steps, --apgd-restarts or --square-queries lower the figure."
    )


def concerns(warning: str, attacks: Iterable[str]) -> bool:
    """Whether an `Attacker`'s warning bears on any of these figures, such as "pgd" or "quick"."""
    attacks = set(attacks)
    if warning == NOT_RANDOM:
        return "rand" in attacks
    if warning == RANDOMISED:
        return attacks - {"clean"} != {"rand"}
    return "APGD-T" not in warning or bool(attacks & {"apgd-t", "fab-t", "quick", "autoattack"})
