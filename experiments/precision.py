"""Whether 16 bits change the coefficients or weaken the attack: python -m experiments.precision RUN"""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import tyro

from exgrad_jax import Config, train
from exgrad_jax.backend.devices import Devices
from exgrad_jax.commands import shell
from exgrad_jax.evaluation.images import open_test_set
from exgrad_jax.evaluation.trained import open_trained
from exgrad_jax.runs.folder import Run
from exgrad_jax.training.adversary import Adversary
from exgrad_jax.training.components import assemble
from experiments.benchmarking import timing

_BETAS = ("beta_clean", "beta_adv", "beta_awp")


@dataclasses.dataclass(frozen=True)
class Flags:
    """Trains briefly at each precision as a run did, and attacks that run's model at each."""

    run: tyro.conf.Positional[str]
    """A finished ExGrad run of a built-in model."""
    train_size: int = 3840
    epochs: int = 3
    test_size: int = 4000
    out: Path = Path("runs/precision")


def coefficients(config: Config, flags: Flags) -> Iterator[str]:
    yield from timing.table(["learning rate", "precision"], ["last epoch's mean β", "largest gap to float32"])
    short = {"train_size": flags.train_size, "epochs": flags.epochs, "val_size": 10, "test_size": 10, "drops": ()}
    for rate in (0.1, 0.001):
        means = {}
        for precision in ("float32", "mixed", "bfloat16"):
            settings = short | {"learning_rate": rate, "precision": precision, "out": flags.out / f"{precision}-{rate}"}
            history = train(config.updated(**settings, kappa=None)).metrics()
            means[precision] = np.array([[line[name] for name in _BETAS] for line in history[1:]])
        for precision, beta in means.items():
            gap = "" if precision == "float32" else f"{np.abs(beta - means['float32']).max():.3f}"
            yield timing.row([str(rate), precision, ", ".join(f"{value:.3f}" for value in beta[-1]), gap])


def attacks(run: Run, flags: Flags) -> Iterator[str]:
    """The training attack, from the same starts. The verdicts are taken at the highest precision."""
    trained, test = open_trained(run), open_test_set(run.record())

    def survives(config: Config, images: jax.Array, labels: jax.Array, key: jax.Array) -> jax.Array:
        found = Adversary(assemble(config), trained.network, trained.weights, key)(images, labels, key)
        with jax.default_matmul_precision("highest"):
            return trained.network.apply(trained.weights, found)[0].argmax(1) == labels

    sample, right = test.sample(flags.test_size), []
    for precision in ("float32", "mixed"):
        attack = Devices().jit(functools.partial(survives, run.config().updated(precision=precision)))
        batches = enumerate(np.split(sample, range(100, len(sample), 100)))
        verdicts = (attack(test[batch], test.split.labels[batch], jax.random.key(n)) for n, batch in batches)
        right.append(np.concatenate(list(verdicts)))
    yield (
        f"Of {len(sample):,} test images, {right[0].mean():.2%} withstand the training attack in float32 and "
        f"{right[1].mean():.2%} in bfloat16; {np.sum(right[0] != right[1])} verdicts differ."
    )


@shell.plain_errors()
def main() -> None:
    flags = shell.parse(Flags, None, None)
    if flags.epochs < 2:
        raise ValueError("--epochs must be 2 or more, since the first is not compared.")
    shell.set_up_process()
    run = Run(flags.run)
    lines = ["", *coefficients(run.config(), flags), "", *attacks(run, flags)]
    timing.writer(flags.out / "precision.md", timing.hardware())(*lines)


if __name__ == "__main__":
    main()
