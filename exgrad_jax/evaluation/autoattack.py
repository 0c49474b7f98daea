"""`autoattack`, for a JAX function or a PyTorch module."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from exgrad_jax.attacks import catalog
from exgrad_jax.attacks.budget import Budget
from exgrad_jax.attacks.cascade import AutoAttackResult, Version, run_cascade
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
    version: Version = "standard",
    **budget: int,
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
        version: "quick" estimates the figure for about a twentieth of the work. "rand" is for a randomised model,
            whose `logits_fn` takes `(images, key)`.
        budget: any of `apgd_steps`, `apgd_restarts`, `targets`, `fab_steps`, `square_queries` and `eot_samples`.
    """
    settings = Threat(epsilon, norm), attacks, version, seed
    options: dict[str, Any] = {"batch_size": batch_size, "budget": Budget(**budget)}
    if not is_pytorch(logits_fn):
        return run_cascade(logits_fn, images, labels, *settings, **options)
    from exgrad_jax.models.pytorch.module import Translation

    images, labels = (one.numpy(force=True) if hasattr(one, "detach") else np.asarray(one) for one in (images, labels))
    if images.ndim != 4:
        raise ValueError(f"images has shape {images.shape}, but a PyTorch module takes [N, channels, height, width].")
    images = np.moveaxis(images, 1, -1)
    module = Translation(logits_fn, images.shape[1:], random=version == "rand")
    weights = module.params, module.buffers
    translated = (
        functools.partial(module.sample, weights) if version == "rand" else lambda x: module(weights, x, None)[0]
    )
    result = run_cascade(translated, images, labels, *settings, **options)
    return dataclasses.replace(result, adversarial=np.ascontiguousarray(np.moveaxis(result.adversarial, -1, 1)))
