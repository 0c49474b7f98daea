"""The quick evaluation beside all of AutoAttack, on one run's model: python -m experiments.quick RUN"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any, Literal
from unittest import mock

import jax
import tyro

from exgrad_jax import autoattack, load_model, use_all_cores
from exgrad_jax.attacks.classifier import CompiledModel
from exgrad_jax.commands import shell
from exgrad_jax.evaluation.images import open_test_set
from exgrad_jax.runs.folder import Run
from experiments.benchmarking import timing


@dataclasses.dataclass(frozen=True)
class Flags:
    """Runs each from nothing, under the run's own threat. Times include compiling, and passes include padding."""

    run: tyro.conf.Positional[str]
    model: str | None = None
    """module:factory, for a model of your own."""
    test_size: int = 1000
    versions: tuple[Literal["quick", "standard"], ...] = ("quick", "standard")


@contextlib.contextmanager
def counted_passes() -> Iterator[list[int]]:
    """Gives a list that gets the forward passes of each call of a model. A gradient counts as two."""
    passes, evaluate, logits = [], CompiledModel.evaluate, CompiledModel.logits

    def counted_evaluate(model: CompiledModel, images: Any, labels: Any, targets: Any, loss: Any) -> Any:
        passes.append(len(images) * (2 if loss else 1))
        return evaluate(model, images, labels, targets, loss)

    def counted_logits(model: CompiledModel, images: Any, **options: Any) -> Any:
        passes.append(-(-len(images) // model.batch_size) * model.batch_size)
        return logits(model, images, **options)

    with mock.patch.multiple(CompiledModel, evaluate=counted_evaluate, logits=counted_logits):
        yield passes


@shell.plain_errors()
def main() -> None:
    flags = shell.parse(Flags, None, None)
    use_all_cores()
    record = Run(flags.run).record()
    test, logits_fn = open_test_set(record), load_model(flags.run, model=flags.model)
    sample, threat = test.sample(flags.test_size), {name: getattr(record.config, name) for name in ("epsilon", "norm")}
    print(f"{flags.run}, {len(sample):,} images. {timing.hardware()}.\n")
    print(*timing.table(["version"], ["accuracy", "bound", "passes", "seconds", "processor seconds"]), sep="\n")
    for version in flags.versions:
        jax.clear_caches()
        started, used = time.perf_counter(), time.process_time()
        with counted_passes() as passes:
            result = autoattack(logits_fn, test[sample], test.split.labels[sample], version=version, **threat)
        figures = [f"{100 * result.robust_accuracy:.2f}", f"{100 * result.audit.bound:.2f}" if result.audit else ""]
        work = sum(passes), time.perf_counter() - started, time.process_time() - used
        print(timing.row([version, *figures, *(f"{amount:,.0f}" for amount in work)]), flush=True)


if __name__ == "__main__":
    main()
