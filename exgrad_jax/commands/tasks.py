"""A sweep's runs: checking them all, listing them, and doing what each still lacks."""

import dataclasses
import functools
import gc
from pathlib import Path

import jax

from exgrad_jax.commands import grid
from exgrad_jax.models.network import is_built_in
from exgrad_jax.training import cost, identity
from exgrad_jax.training.config import Config
from exgrad_jax.training.console import Screen, duration
from exgrad_jax.training.evaluation import evaluate
from exgrad_jax.training.job import check_config, check_same_run, prepare, stored_record
from exgrad_jax.training.loop import run_job
from exgrad_jax.training.run import Run
from exgrad_jax.training.verdicts import own_evaluations


@dataclasses.dataclass(frozen=True)
class Task:
    """It holds no data and no model, so a sweep's memory is that of one run."""

    index: int
    config: Config
    run: Run
    columns: list[str]  # the accuracies that are wanted
    test_images: int
    flops: float  # of training and its curves

    def is_done(self) -> bool:
        whole = (entry for entry in own_evaluations(self.run.results()) if entry["images"] == self.test_images)
        return self.run.is_finished() and any(all(entry[name] is not None for name in self.columns) for entry in whole)

    def state(self) -> str:
        if self.run.is_finished():
            return "done" if self.is_done() else "to evaluate"
        return f"epoch {len(self.run.metrics())}/{self.config.epochs}" if self.run.exists() else "to train"


def plan(configs: list[Config], out: Path, columns: list[str], only: int | None = None) -> list[Task]:
    """Refuses whatever the trainer would, and writes nothing. With `only`, no other run's data is read."""
    configs = grid.distinct(map(check_config, configs))
    if only is not None and not 0 <= only < len(configs):
        raise ValueError(f"--index={only} must be from 0 to {len(configs) - 1}: this sweep has {len(configs)} runs.")
    if Run(out).exists():
        raise ValueError(f"--out={out} is a run folder. A sweep needs a folder to put its run folders in.")
    inspect = functools.cache(_inspect)  # the seeds of a setting read its data once
    tasks = []
    for index in range(len(configs)) if only is None else [only]:
        config = configs[index]
        record, test_images, flops = inspect(dataclasses.replace(config, seed=0, out=out))
        # An automatic precision stays out of the name, so that another kind of machine finds the same folder.
        record = record | {"seed": config.seed, "precision": config.precision}
        run = Run(out / identity.default_folder(record).name)
        if stored := stored_record(run):
            settled = {"precision": stored["precision"]} if config.precision == "auto" else {}
            check_same_run(run, stored, record | settled)
        tasks.append(Task(index, dataclasses.replace(config, out=run.path), run, columns, test_images, flops))
    return tasks


def show(tasks: list[Task]) -> None:
    say, left = Screen().say, 0.0
    say(f"{'index':>5}  {'state':13}  {'TFLOP':>11}  {'time':>9}  folder")
    for task in tasks:
        seconds = cost.rough_seconds(task.flops) / jax.device_count()
        left += seconds * (1 - len(task.run.metrics()) / task.config.epochs)
        say(f"{task.index:5}  {task.state():13}  {task.flops / 1e12:11,.2f}  {duration(seconds):>9}  {task.run.path}")
    say(f"Roughly {duration(left)} of training is left on this machine. Compiling and the final attacks come on top.")


def complete(tasks: list[Task]) -> list[str]:
    """Goes on past a run that fails, and returns a line for each of those. A signal stops them all."""
    screen, failures = Screen(), []
    for task in tasks:
        screen.say(f"[{task.index}] {task.run.path}: {task.state()}")
        if task.is_done():
            continue
        try:
            _complete(task)
        except (FloatingPointError, MemoryError, ValueError, OSError) as error:
            failures.append(f"[{task.index}] {task.run.path}: {error}")
            screen.warn(failures[-1])
        _release()
    return failures


def _release() -> None:
    """JAX would keep every run's compiled programs, with the weights and images that they close over."""
    jax.clear_caches()
    gc.collect()


def _complete(task: Task) -> None:
    config = task.config
    if not task.run.is_finished():
        run_job(prepare(config))
    if not task.is_done():
        model = None if is_built_in(config.model) else config.model
        evaluate(task.run, attacks=task.columns, test_size=task.test_images, data=config.data, model=model)


def _inspect(config: Config) -> tuple[identity.Record, int, float]:
    job = prepare(config)
    scored = len(job.dataset.val) * (2 if config.select == "val-margin" else 1)
    scored += job.test_images if job.config.test_curves else 0
    passes = cost.training_passes(job.config, job.steps_per_epoch * job.batch_size)
    passes += config.epochs * scored * (2 * config.eval_attack_steps + 2)
    return job.record, job.test_images, passes * cost.forward_flops(job.network, job.dataset.image_shape)
