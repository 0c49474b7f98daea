"""What is refused before an evaluation, and the signs that its figure cannot be trusted."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks.budget import STANDARD
from exgrad_jax.attacks.classifier import CompiledModel, LogitsFn, apply, trace
from exgrad_jax.attacks.doubts import RANDOMISED, UNRELIABLE
from exgrad_jax.attacks.losses import DLR_CLASSES
from exgrad_jax.backend.programs import draws_random_numbers, short_float

TARGETS = STANDARD.targets

_Forward = Callable[[np.ndarray], np.ndarray]


def check_shapes(shape: tuple[int, ...], labels: np.ndarray) -> None:
    """Refuses anything but images of `shape` `[N, H, W, C]` and N integer labels."""
    if len(shape) != 4 or 0 in shape:
        raise ValueError(
            f"images has shape {shape}, but must be [count, height, width, channels] and not empty. "
            "Give grey images a channel with images[..., None], and one image a count with image[None]."
        )
    if labels.shape != shape[:1] or not np.issubdtype(labels.dtype, np.integer):
        raise ValueError(
            f"labels is {labels.dtype} of shape {labels.shape}, but must be {shape[0]} integers, one for each "
            "image. For one-hot rows, pass labels.argmax(axis=1)."
        )


def check_pixels(images: np.ndarray, shape: tuple[int, ...]) -> None:
    """Refuses images that were read with another shape than the expected one, or that lie outside [0, 1]."""
    if images.shape != shape:
        raise ValueError(f"images[indices] has shape {images.shape}, but {shape[0]} indices must give {shape}.")
    if images.size and not 0 <= images.min() <= images.max() <= 1:
        raise ValueError(
            f"Some images range from {images.min()!s} to {images.max()!s}, but must lie in [0, 1]. "
            "Divide 0-255 pixels by 255, and move any normalisation into logits_fn."
        )


def check_labels(labels: np.ndarray, classes: int) -> None:
    """Refuses labels that name no class."""
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(
            f"labels range from {labels.min()} to {labels.max()}, but logits_fn has {classes} classes, so they must "
            f"lie in 0..{classes - 1}. Count classes from 0, and check that the model is the one for this data."
        )


def check_logits(logits: np.ndarray, indices: np.ndarray) -> None:
    """Refuses non-finite logits for the clean images of `indices`."""
    if len(faulty := indices[~np.isfinite(logits).all(axis=1)]):
        raise ValueError(
            f"logits_fn gives NaN or infinite logits for clean image {faulty[0]}. "
            "Logits must be finite: check the weights for a run that diverged."
        )


def model_doubts(logits_fn: LogitsFn, images: ArrayLike) -> list[str]:
    """Warnings for a model that is random in evaluation mode, or that ends in a softmax.

    `images` are a few different ones. This compiles one forward pass, and a second only if two traces differ.
    """
    images = np.asarray(images, np.float32)
    first, second = (trace(logits_fn, jax.ShapeDtypeStruct(images.shape, np.float32), "highest") for _ in range(2))
    forward = jax.jit(functools.partial(apply, first.jaxpr))
    again = forward if str(first) == str(second) else jax.jit(functools.partial(apply, second.jaxpr))
    return _doubts(lambda x: np.asarray(forward(first.consts, x)), np.asarray(again(second.consts, images)), images)


def model_warnings(model: CompiledModel, images: np.ndarray) -> list[str]:
    """The warnings that one batch of clean `images` is enough for."""
    warnings = _doubts(model.logits, model.logits(images, exact=False), images)
    # Noise that all the images of a batch share, as in the weights, shows only in the program.
    if RANDOMISED not in warnings and draws_random_numbers(model.program.jaxpr):
        warnings.append(RANDOMISED)
    if value := short_float(model.program.jaxpr):
        warnings.append(
            f"The model has {value}, and is attacked as it is. Rounding in under 32 bits can weaken the attacks, so "
            "the robust accuracy may be too high. To be sure, evaluate the model's float32 form too."
        )
    if images.shape[1] in (1, 3) and images.shape[3] > 4:
        warnings.append(
            f"{UNRELIABLE}: images of shape {images.shape[1:]} seem to have their channels first, which misplaces "
            "Square's windows. Pass them channels last, and transpose them in logits_fn."
        )
    if (classes := model.classes) < DLR_CLASSES:
        warnings.append(
            f"This is not standard AutoAttack: the DLR loss needs {DLR_CLASSES} classes and the model has {classes}, "
            f"so APGD-T maximises the plain difference of logits, with {classes - 1} of the usual {TARGETS} targets."
        )
    elif classes <= TARGETS:
        warnings.append(f"With {classes} classes, APGD-T and FAB-T try {classes - 1} targets instead of {TARGETS}.")
    return warnings


def _doubts(forward: _Forward, retraced_logits: np.ndarray, images: np.ndarray) -> list[str]:
    """`retraced_logits` are those of `images` from a second trace of the model, perhaps at another precision."""
    logits, doubts = forward(images), []
    # Repeating a compiled pass would repeat its noise too, so the images change places and neighbours instead.
    places = np.arange(len(images))
    orders = (places[::-1], np.roll(places, 1), places // 2, places * 0)
    depends_on_batch = any(_differ(forward(images[order]), logits[order], 1e-4) for order in orders)
    # Noise that is drawn in Python shows only between two traces.
    if depends_on_batch or _differ(retraced_logits, logits, 0.05):
        doubts.append(RANDOMISED)
    # The tolerance of the sum allows for a softmax in 16 bits.
    if np.all((logits > -1e-5) & (logits < 1 + 1e-5)) and np.all(abs(logits.sum(axis=1) - 1) < 0.01):
        doubts.append(
            "The model seems to return probabilities, but losses and attacks need logits. That weakens training, and "
            "makes its robust accuracy unreliable. Remove its final softmax."
        )
    return doubts


def _differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    """Whether some image's two logit vectors are further apart than this share of their length.

    A vector counts as no shorter than the median one, or rounding alone would be enough near a binary model's boundary.
    """
    gap, length = (np.linalg.norm(z.astype(float), axis=1) for z in (a - b, b))
    return bool(np.any(gap > tolerance * np.maximum(length, np.median(length))))
