"""Our AutoAttack beside pyautoattack, on one run's model, images and hardware: python -m experiments.autoattack RUN

It needs `make peers`. Our times include compilation.
"""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
import tyro

from exgrad_jax import autoattack, load_model, use_all_cores
from exgrad_jax.attacks.catalog import AUTOATTACK
from exgrad_jax.attacks.threat import default_epsilon
from exgrad_jax.backend import shares
from exgrad_jax.commands import export, shell
from exgrad_jax.evaluation.images import open_test_set
from exgrad_jax.runs.folder import Run
from experiments.benchmarking import pytorch, timing


@dataclasses.dataclass(frozen=True)
class Flags:
    """Compares accuracies and times, at the usual radius of each norm."""

    run: tyro.conf.Positional[str]
    """A run of a built-in model."""
    test_size: int = 500
    norms: tuple[Literal["linf", "l2"], ...] = ("linf", "l2")
    attacks: tuple[Literal["whole", "apgd-ce", "apgd-t", "fab-t", "square"], ...] = ("whole", *AUTOATTACK)  # type: ignore
    peer_batch_size: int = 250
    """pyautoattack's own default."""


@shell.plain_errors()
def main() -> None:
    flags = shell.parse(Flags, None, None)
    use_all_cores()
    shares.allow_company()
    with tempfile.TemporaryDirectory() as folder, pytorch.process("peer_attacks") as peer:
        export.main([flags.run, f"--out={folder}"])
        print(f"{timing.hardware()}, torch {peer('version')}; {flags.test_size} images")
        compare(flags, functools.partial(peer, "verdicts", folder))


def compare(flags: Flags, peer_verdicts: Callable[..., np.ndarray]) -> None:
    run = Run(flags.run)
    test = open_test_set(run.record())
    sample = test.sample(flags.test_size)
    images, labels, ours = test[sample], test.split.labels[sample], load_model(run)
    for norm in flags.norms:
        alone: list[Any] = []
        for name in flags.attacks:
            attacks, epsilon = AUTOATTACK if name == "whole" else (name,), default_epsilon(norm)
            jax.clear_caches()
            start = time.perf_counter()
            robust = autoattack(ours, images, labels, epsilon=epsilon, norm=norm, attacks=attacks).robust
            middle = time.perf_counter()
            peer = peer_verdicts(images, labels, epsilon, norm, attacks, flags.peer_batch_size)
            own_seconds, peer_seconds = middle - start, time.perf_counter() - middle
            print(
                f"{norm:5}{name:8} ours {robust.mean():.1%} in {own_seconds:.0f} s, pyautoattack {peer.mean():.1%} in "
                f"{peer_seconds:.0f} s: {peer_seconds / own_seconds:.2f}x, {(robust != peer).sum()} verdicts differ",
                flush=True,
            )
            alone += [] if name == "whole" else [(robust, peer)]
        if len(alone) == len(AUTOATTACK):
            robust, peer = np.all(alone, 0)
            print(f"{norm:5}worst of the four: ours {robust.mean():.1%}, pyautoattack {peer.mean():.1%}", flush=True)


if __name__ == "__main__":
    main()
