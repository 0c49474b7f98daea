"""`autoattack`, for a JAX function or a PyTorch module."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from exgrad_jax.attacks import catalog
from exgrad_jax.attacks.cascade import AutoAttackResult, run_cascade
from exgrad_jax.attacks.threat import Norm, Threat
from exgrad_jax.imports import is_pytorch


def autoattack(
    logits_fn: Any,
    images: Any,
    labels: Any,
    *,
    epsilon: float,
    norm: Norm = "linf",
    batch_size: int | None = None,
    seed: int = 0,
    attacks: Iterable[str] = catalog.AUTOATTACK,
) -> AutoAttackResult:
    """Finds which images a model classifies correctly under APGD-CE, APGD-T, FAB-T and Square.

    A robust image costs about 1900 gradient passes and 5900 forward passes; a broken one stops early.

    A PyTorch module may take the place of `logits_fn`. It is attacked in evaluation mode, and both `images` and the
    adversarial images are then laid out as it takes them, `[N, channels, height, width]`.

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
    threat, options = Threat(epsilon, norm), {"batch_size": batch_size, "seed": seed}
    if not is_pytorch(logits_fn):
        return run_cascade(logits_fn, images, labels, threat, attacks, **options)
    from exgrad_jax.models.pytorch.module import Translation

    images, labels = (one.numpy(force=True) if hasattr(one, "detach") else np.asarray(one) for one in (images, labels))
    if images.ndim != 4:
        raise ValueError(f"images has shape {images.shape}, but a PyTorch module takes [N, channels, height, width].")
    images = np.moveaxis(images, 1, -1)
    module = Translation(logits_fn, images.shape[1:])
    weights = module.params, module.buffers
    result = run_cascade(lambda batch: module(weights, batch, None)[0], images, labels, threat, attacks, **options)
    return dataclasses.replace(result, adversarial=np.ascontiguousarray(np.moveaxis(result.adversarial, -1, 1)))
