"""A sweep's runs: checking them all, listing them, and doing what each still lacks."""

import dataclasses
import gc
import itertools
import traceback
from pathlib import Path
from typing import Literal

import jax

from exgrad_jax.backend.devices import rough_seconds
from exgrad_jax.commands import grid
from exgrad_jax.console import Console, duration
from exgrad_jax.evaluation.evaluate import evaluate
from exgrad_jax.imports import is_built_in
from exgrad_jax.runs.config import Config, flag
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import RunRecord
from exgrad_jax.runs.results import column, has_old_attack, last_evaluations, own_evaluations
from exgrad_jax.training import cost, train
from exgrad_jax.training.components import assemble
from exgrad_jax.training.setup import prepare

Checkpoint = Literal["best", "last"]
_EVALUATIONS = {"best": own_evaluations, "last": last_evaluations}


@dataclasses.dataclass(frozen=True)
class Task:
    """It holds no data and no model, so a sweep's memory is that of one run."""

    index: int
    config: Config
    record: RunRecord
    run: Run
    attacks: list[str]
    checkpoints: tuple[Checkpoint, ...]
    test_images: int
    forward_flops: int
    flags: str  # the settings in which it differs from other runs of the sweep

    def __str__(self) -> str:
        return " ".join(filter(None, [f"[{self.index}]", self.flags, str(self.run.path)]))

    def has_work(self) -> bool:
        return not self.is_done() or self.is_renamed()

    def is_renamed(self) -> bool:
        return self.run.exists() and self.run.config().name != self.record.config.name

    def is_done(self) -> bool:
        return self.run.is_finished() and all(map(self.is_evaluated, self.checkpoints))

    def is_evaluated(self, checkpoint: Checkpoint) -> bool:
        whole = (entry for entry in _EVALUATIONS[checkpoint](self.run) if entry["images"] == self.test_images)
        complete = (entry for entry in whole if all(entry.get(column(name)) is not None for name in self.attacks))
        return not all(map(has_old_attack, complete))

    def state(self) -> str:
        if self.run.is_finished():
            return "done" if self.is_done() else "to evaluate"
        return f"epoch {len(self.run.metrics())}/{self.config.epochs}" if self.run.exists() else "to train"

    def flops(self) -> float:
        """Of training, and of measuring its accuracy after each epoch."""
        config = self.record.config
        scored = self.record.dataset.images["val"] * (2 if config.select == "val-margin" else 1)
        scored += self.test_images if config.test_curves else 0
        scoring = config.epochs * scored * (2 * config.eval_attack_steps + 2)
        if config.select == "val-quick":
            scoring += config.epochs * cost.quick_passes(self.record.dataset.images["val"], len(self.record.classes))
        return (cost.training_passes(assemble(config), self.record) + scoring) * self.forward_flops


def plan(
    configs: list[Config], out: Path, attacks: list[str], checkpoints: tuple[Checkpoint, ...], only: int | None = None
) -> list[Task]:
    """Refuses whatever the trainer would, and writes nothing. With `only`, no other run's data is read."""
    configs = grid.distinct(configs)
    if only is not None and not 0 <= only < len(configs):
        raise ValueError(f"--index={only} must be from 0 to {len(configs) - 1}: this sweep has {len(configs)} runs.")
    if Run(out).exists():
        raise ValueError(f"--out={out} is a run folder. A sweep needs a folder to put its run folders in.")
    tasks, datasets = [], {}  # type: ignore[var-annotated]
    for index in range(len(configs)) if only is None else [only]:
        setup = prepare(configs[index].updated(out=None), out, datasets)
        flops = cost.forward_flops(setup.network, setup.dataset.image_shape)
        config = configs[index].updated(out=setup.run.path)
        flags = _own_flags(configs[index], configs)
        tasks.append(
            Task(index, config, setup.record, setup.run, attacks, checkpoints, setup.test_images, flops, flags)
        )
    return tasks


def _own_flags(config: Config, configs: list[Config]) -> str:
    own, *others = ({"recipe": each.applied_recipe} | each.settings() for each in (config, *configs))
    differing = (name for name in own if own[name] is not None and any(other[name] != own[name] for other in others))
    return " ".join(f"{flag(name)}={own[name]}" for name in differing)


def show(tasks: list[Task], at_once: int = 1) -> None:
    """The time of a run is that on one device: more of them speed a small network up by little."""
    say, left = Console().say, 0.0
    say(f"{'index':>5}  {'state':13}  {'TFLOP':>11}  {'time':>9}  settings and folder")
    for task in tasks:
        seconds = rough_seconds(flops := task.flops())
        left += seconds * (1 - len(task.run.metrics()) / task.config.epochs) / at_once
        which = f"{task.flags} {task.run.path}".lstrip()
        say(f"{task.index:5}  {task.state():13}  {flops / 1e12:11,.2f}  {duration(seconds):>9}  {which}")
    say(f"Roughly {duration(left)} of training is left on this machine. Compiling and the final attacks come on top.")


def complete(tasks: list[Task]) -> list[str]:
    """Goes on past a run that fails, and returns a line for each of those. A signal stops them all."""
    console, failures = Console(), []
    for task in tasks:
        console.say(f"{task}: {task.state()}")
        if cause := task.has_work() and attempt(task):
            failures.append(f"{task}: {cause}")
            console.warn(failures[-1])
    return failures


def attempt(task: Task) -> str | None:
    """Does what a run lacks, and says why if that fails."""
    try:
        if task.is_renamed() or not task.run.is_finished():
            train.complete(prepare(task.config))
        model = None if is_built_in(task.record.model) else task.record.model
        for checkpoint in itertools.filterfalse(task.is_evaluated, task.checkpoints):
            evaluate(
                task.run,
                attacks=task.attacks,
                test_size=task.test_images,
                checkpoint=checkpoint,
                data=task.config.data,
                model=model,
            )
    except (FloatingPointError, MemoryError, ValueError, OSError) as error:
        return str(error) or type(error).__name__
    except Exception as error:  # most likely from the user's own code, so it is shown where
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    finally:
        _release()
    return None


def _release() -> None:
    """JAX would keep every run's compiled programs, with the weights and images that they close over."""
    jax.clear_caches()
    gc.collect()
