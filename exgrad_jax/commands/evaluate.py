"""`exgrad evaluate`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import tyro

from exgrad_jax.attacks.budget import Budget
from exgrad_jax.commands import shell


@dataclasses.dataclass(frozen=True)
class Flags:
    """Measures a run's test accuracy. Verdicts are kept, so an evaluation goes on where an earlier one stopped."""

    run: tyro.conf.Positional[str | None] = None
    """The run folder. For a model that was trained elsewhere, leave it out and give --model and --data."""
    attacks: tuple[str, ...] = ("pgd", "apgd-ce", "apgd-t", "autoattack")
    """Some of clean, pgd, apgd-ce, apgd-t, fab-t, square, autoattack, quick (an estimate of AutoAttack for a twentieth
    of the work) and rand (for a randomised model). Each is measured alone."""
    test_size: int | None = None
    """The number of test images. By default the run's own --test-size, and all of other data."""
    checkpoint: Literal["best", "last"] = "best"
    """The weights to evaluate."""
    epsilon: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FLOAT [FLOAT ...]")] = ()
    """The attack's radius, or several for a curve. By default the run's own; in the other norm, 8/255 or 0.5."""
    norm: str | None = None
    """The attack's norm, linf or l2. By default the run's own."""
    data: str | None = None
    """Where the run's data is now, or other test images of its classes."""
    bit_depth: int | None = None
    """The bits that the 16-bit images in --data really use. By default the run's own."""
    model: str | None = None
    """module:factory, if the run trained a model of your own. Without a run, that or timm:NAME."""
    batch_size: int | None = None
    """Images in a pass. It changes only speed and memory."""
    seed: int = 0
    """Seeds the attacks."""
    save_adversarial: bool = False
    """Writes the adversarial images to an .npz in the run folder."""
    distributed: str | None = None
    """auto joins the hosts of a TPU pod or MPI job; HOST:PORT,COUNT,INDEX joins by hand. srun needs neither."""
    test_list: str | None = None
    """A text file that names the image files to test on, one a line, as RobustBench's list for ImageNet does."""
    transfer_from: str | None = None
    """Another run folder. Adds the accuracy on the images that APGD-CE finds against its model."""
    transfer_model: str | None = None
    """module:factory, if that run has a model of your own."""
    pgd_steps: int | None = None
    """The steps of PGD. By default the run's --eval-attack-steps."""
    budget: tyro.conf.OmitArgPrefixes[Budget] = Budget()
    out: str | None = None
    """Without a run: the run folder to make. By default one under runs/."""
    name: str | None = None
    """Without a run: the model's row in reports."""
    model_classes: str | None = None
    """Without a run: a text file that names the model's logits in order. By default they are the data's classes."""
    image_size: int | None = None
    """Without a run: the side of the images that the model takes. For large files, by default timm's or 224."""
    resize: tuple[int, ...] | None = None
    """Without a run: the shorter side of a file before its centre is cut out. By default timm's, or 256 for 224."""
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] | None = None
    """Without a run: how files are scaled. By default timm's, or bilinear."""


@shell.plain_errors()
def main(arguments: list[str]) -> None:
    flags = dataclasses.asdict(shell.parse(Flags, arguments, "exgrad evaluate"))
    words = [part for word in flags.pop("epsilon") for part in word.split(",")]
    if flags["run"] is None and len(words) > 1 and Path(words[-1]).is_dir():  # as in `--epsilon 8/255 RUN`
        flags["run"] = words.pop()
    flags |= flags.pop("budget") | {"epsilon": [shell.number(word) for word in words] or None}
    shell.set_up_process()
    from exgrad_jax.evaluation.evaluate import evaluate

    evaluate(flags.pop("run"), **flags)
