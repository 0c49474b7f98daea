"""`exgrad evaluate`."""

import dataclasses
from typing import Literal

import tyro

from exgrad_jax.commands import shell


@dataclasses.dataclass(frozen=True)
class Flags:
    """Measures a run's test accuracy. Verdicts are kept, so an evaluation goes on where an earlier one stopped."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    attacks: tuple[str, ...] = ("pgd", "apgd-ce", "apgd-t", "autoattack")
    """Some of clean, pgd, apgd-ce, apgd-t, fab-t, square and autoattack. Each is measured alone."""
    test_size: int | None = None
    """The number of test images. By default the run's own --test-size, and all of other data."""
    checkpoint: Literal["best", "last"] = "best"
    """The weights to evaluate."""
    epsilon: float | None = None
    """The attack's radius. By default the run's own; in the other norm, 8/255 or 0.5."""
    norm: str | None = None
    """The attack's norm, linf or l2. By default the run's own."""
    data: str | None = None
    """Where the run's data is now, or other test images of its classes."""
    bit_depth: int | None = None
    """The bits that the 16-bit images in --data really use. By default the run's own."""
    model: str | None = None
    """module:factory, if the run trained a model of your own."""
    batch_size: int | None = None
    """Images in a pass. It changes only speed and memory."""
    seed: int = 0
    """Seeds the attacks."""
    save_adversarial: bool = False
    """Writes the adversarial images to an .npz in the run folder."""
    distributed: str | None = None
    """auto joins the hosts of a TPU pod or MPI job; HOST:PORT,COUNT,INDEX joins by hand. srun needs neither."""


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    flags = dataclasses.asdict(shell.parse(Flags, arguments, "exgrad evaluate"))
    shell.set_up_process()
    from exgrad_jax.evaluation.evaluate import evaluate

    evaluate(flags.pop("run"), **flags)
