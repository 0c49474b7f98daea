"""What is refused before an evaluation, and the signs that its figure cannot be trusted."""

import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks.classifier import DLR_CLASSES, Classifier

TARGETS = 9
UNRELIABLE = "The robust accuracy is unreliable"


def checked_data(images: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Float32 images `[N, H, W, C]` in [0, 1] and N whole labels, or a ValueError."""
    images, labels = np.asarray(images, np.float32), np.asarray(labels)
    if images.ndim != 4 or not images.size:
        raise ValueError(
            f"images has shape {images.shape}, but must be [count, height, width, channels] and not empty. "
            "Give grey images a channel with images[..., None], and one image a count with image[None]."
        )
    if not 0 <= images.min() <= images.max() <= 1:
        raise ValueError(
            f"images range from {images.min()!s} to {images.max()!s}, but must lie in [0, 1]. "
            "Divide 0-255 pixels by 255, and move any normalisation into logits_fn."
        )
    if labels.shape != images.shape[:1] or not np.issubdtype(labels.dtype, np.integer):
        raise ValueError(
            f"labels is {labels.dtype} of shape {labels.shape}, but must be {len(images)} integers, one for each "
            "image. For one-hot rows, pass labels.argmax(axis=1)."
        )
    return images, labels


def check_logits(logits: np.ndarray, labels: np.ndarray) -> None:
    """Refuses labels that name no class, and clean logits that are not finite."""
    classes = logits.shape[1]
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(
            f"labels range from {labels.min()} to {labels.max()}, but logits_fn has {classes} classes, so they must "
            f"lie in 0..{classes - 1}. Count classes from 0, and check that the model is the one for this data."
        )
    if len(faulty := np.flatnonzero(~np.isfinite(logits).all(axis=1))):
        raise ValueError(
            f"logits_fn gives NaN or infinite logits for {len(faulty)} clean images, first for image {faulty[0]}. "
            "Logits must be finite: check the weights for a run that diverged."
        )


def model_warnings(classifier: Classifier, images: np.ndarray, logits: np.ndarray) -> list[str]:
    """What one batch of clean `images`, with their `logits`, gives away."""
    warnings = []
    if _is_randomised(classifier, images, logits):
        warnings.append(
            f"{UNRELIABLE}: the model looks randomised, since an image's logits change between passes or with the "
            "rest of its batch. Turn dropout off, and give BatchNorm its running statistics."
        )
    if np.all((logits > -1e-5) & (logits < 1 + 1e-5)) and np.all(abs(logits.sum(axis=1) - 1) < 1e-5):
        warnings.append(f"{UNRELIABLE}: logits_fn seems to return probabilities. Remove its softmax.")
    if images.shape[1] in (1, 3) and images.shape[3] > 4:
        warnings.append(
            f"{UNRELIABLE}: images of shape {images.shape[1:]} seem to have their channels first, which misplaces "
            "Square's windows. Pass them channels last, and transpose them in logits_fn."
        )
    if (classes := classifier.classes) < DLR_CLASSES:
        warnings.append(
            f"This is not standard AutoAttack: the DLR loss needs {DLR_CLASSES} classes and the model has {classes}, "
            f"so APGD-T climbs the plain difference of logits, with {classes - 1} of the usual {TARGETS} targets."
        )
    elif classes <= TARGETS:
        warnings.append(f"With {classes} classes, APGD-T and FAB-T try {classes - 1} targets instead of {TARGETS}.")
    return warnings


def gradient_warnings(flat: int, repaired: int) -> list[str]:
    """For the numbers of images with a zero gradient at a start of APGD-T, and with a non-finite one anywhere."""
    faults = {"zero gradient at the start of APGD-T": flat, "NaN or infinite gradient": repaired}
    return [
        f"{UNRELIABLE}: the model has a {fault} for {count} of the images, which blinds the white-box attacks. "
        "Look for a step in logits_fn that is not differentiable."
        for fault, count in faults.items()
        if count
    ]


def square_warning(broken: int, total: int) -> str | None:
    """The warning, if one is due, when Square broke `broken` images that white-box attacks left, of `total` in all."""
    if broken / total <= 0.002:
        return None
    return (
        f"{UNRELIABLE}: Square, which uses no gradients, broke {broken} of {total} images that had withstood the "
        "white-box attacks. That is a sign of masked gradients, which call for an adaptive attack."
    )


def _is_randomised(classifier: Classifier, images: np.ndarray, logits: np.ndarray) -> bool:
    def differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
        a, b = (z / (np.linalg.norm(z.astype(float), axis=1, keepdims=True) + 1e-12) for z in (a, b))
        return not np.all(np.linalg.norm(a - b, axis=1) <= tolerance)

    # Repeating a compiled pass would repeat its noise too, so the images change places and neighbours instead.
    places = np.arange(len(images))
    orders = (places[::-1], np.roll(places, 1), places // 2, places * 0)
    if any(differ(classifier.logits(images[order]), logits[order], 1e-4) for order in orders):
        return True
    # Noise drawn in Python shows only between two traces, and those differ in precision as well.
    return differ(classifier.logits(images, exact=False), logits, 0.05)
