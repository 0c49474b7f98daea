"""An APGD iteration on timm's networks, translated to JAX, beside pyautoattack's: python -m experiments.translated

For their training step, use python -m experiments.speed --model=timm:NAME.
"""

import dataclasses
import functools
import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np

from exgrad_jax.attacks.apgd import APGD
from exgrad_jax.attacks.attacker import Attacker
from exgrad_jax.attacks.budget import Budget
from exgrad_jax.attacks.threat import Threat
from exgrad_jax.backend import shares
from exgrad_jax.commands import shell
from exgrad_jax.imports import TIMM
from experiments.benchmarking import pytorch, steps, timing


@dataclasses.dataclass(frozen=True)
class Flags:
    """Times APGD-CE on random images and weights. The ball is so small that no image is broken early."""

    models: tuple[str, ...] = ("resnet18", "resnet50", "convnext_tiny", "vit_small_patch16_224")
    """Names in timm."""
    image_size: int = 224
    images: int = 8
    peer_batch_sizes: tuple[int, ...] = (4, 8)
    """PyTorch is timed at each, and its best counts."""
    compiled: bool = False
    """Times PyTorch under torch.compile too."""
    rounds: int = 3
    out: Path = Path("runs/translated.md")


PASSES = APGD.check_every


def our_attack(model: str, images: np.ndarray) -> Any:
    network, weights = steps.fresh_network(model, 10, images.shape[1])
    logits_fn = functools.partial(network.logits, jax.device_put(weights))
    attacker = Attacker(
        logits_fn, images, np.argmax(logits_fn(images), 1), Threat(1e-6, "linf"), budget=Budget(apgd_steps=PASSES - 1)
    )

    def attack() -> None:
        finished = attacker.run("apgd-ce", np.arange(len(images)))
        if any(part.broken.any() for part in list(finished)):
            raise ValueError(f"{model} misclassifies an image in a tiny ball, so its attack would end early.")

    return attack


@shell.plain_errors()
def main(arguments: list[str] | None = None) -> None:
    flags = shell.parse(Flags, arguments, "python -m experiments.translated")
    shares.allow_company()
    shell.set_up_process()
    images = np.random.default_rng(0).random((flags.images, flags.image_size, flags.image_size, 3), np.float32)
    forms = [(size, compiled) for size in flags.peer_batch_sizes for compiled in {False, flags.compiled}]
    with pytorch.process("peer_attacks") as peer:
        write = timing.writer(
            flags.out,
            f"{flags.images} images of {flags.image_size} pixels. {timing.hardware()}, torch {peer('version')}.",
            f"Milliseconds for an image and an iteration, as the median (least to most) of {flags.rounds} rounds.",
            "",
            *timing.table(["model"], ["ours", "best PyTorch", "PyTorch / ours"]),
        )
        for name in flags.models:
            jobs = {form: functools.partial(peer, "apgd", TIMM + name, images, PASSES, *form) for form in forms}
            seconds = timing.interleaved({"ours": our_attack(TIMM + name, images), **jobs}, flags.rounds)  # type: ignore
            ours, theirs = seconds.pop("ours"), min(seconds.values(), key=statistics.median)
            times = [[1000 * one / PASSES / flags.images for one in own] for own in (ours, theirs)]
            write(timing.row([name, *map(timing.spread, [*times, list(np.divide(theirs, ours))])]))


if __name__ == "__main__":
    main()
