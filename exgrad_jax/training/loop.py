"""`train`: from a config to a finished, tested run folder."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from exgrad_jax.backend.compiler import tuned_jit
from exgrad_jax.backend.devices import idle_gpu, join_hosts, memory_advice
from exgrad_jax.method.trees import Tree
from exgrad_jax.models.network import Weights, is_built_in
from exgrad_jax.training import cost
from exgrad_jax.training.checkpoints import Checkpoint, Checkpoints, epoch_name
from exgrad_jax.training.config import Config, flag
from exgrad_jax.training.console import command, duration, threat_text
from exgrad_jax.training.curves import draw_curves, rewrite_history
from exgrad_jax.training.epochs import Epochs
from exgrad_jax.training.evaluator import Evaluator
from exgrad_jax.training.feed import device_augmentations, extra_places
from exgrad_jax.training.history import SELECTION, Line, best_epoch
from exgrad_jax.training.job import Job, check_same_run, prepare, stored_record
from exgrad_jax.training.run import Run
from exgrad_jax.training.step import make_state, make_step
from exgrad_jax.training.trained import FROM_PYTHON, Trained, restore_weights
from exgrad_jax.training.verdicts import add_evaluation, own_evaluations

_MEMORY_ADVICE = "Try a smaller --batch-size, --model or --image-size, --precision=bfloat16, or more devices."


def train(config: Config, *, model: Any = None, data: Any = None) -> Run:
    """Trains and tests a model, or goes on with the run that `config.out` holds. Returns the run folder.

    Args:
        model: In place of `config.model`: an NNX module, a Linen module, a Linen module with its variables, or a
            factory `(classes, image_shape, key)` that returns one of those. The object itself is left unchanged.
        data: In place of `config.data`: a mapping with `x_train`, `y_train`, `x_test` and `y_test`, or a `Dataset`.
    """
    join_hosts(config.distributed)
    return run_job(prepare(config, model, data))


def run_job(job: Job) -> Run:
    run, on_primary = job.run, job.devices.on_primary
    with contextlib.ExitStack() as held, memory_advice(_MEMORY_ADVICE):

        def claim() -> bool:
            if not run.is_finished():  # a finished run is not even locked, so that nothing in it changes
                held.enter_context(run.locked())
            if stored := stored_record(run):  # again, now that no other process can be writing it
                check_same_run(run, stored, job.record)
            return run.is_finished()

        if on_primary(claim):
            job.screen.say(f"{run.path} is finished; nothing was changed.")
            _show_results(job)
            return run
        _introduce(job)
        checkpoints = Checkpoints(run.path / "checkpoints", job.config.select)
        history = _train(job, checkpoints)
        _test(job, checkpoints, history)
        _show_results(job)
    return run


def _introduce(job: Job) -> None:
    config, dataset, say = job.config, job.dataset, job.screen.say
    weights = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(job.network.init).params))
    radius = f", R = {config.radius:g}" if job.record["radius"] else ""
    say(f"device  {job.devices}, precision {config.precision}")
    say(f"model   {config.model}, {weights:,} parameters")
    say(
        f"data    {dataset.name}, {len(dataset.classes)} classes, {' x '.join(map(str, dataset.image_shape))}: "
        f"{len(dataset.train):,} images to train on, {len(dataset.val):,} held out, {job.test_images:,} to test"
    )
    if job.extra:
        say(f"extra   {len(job.extra):,} images, for {extra_places(config, job.batch_size).sum():,} of each batch")
    say(f"method  {config.method}{radius}, {threat_text(config.norm, job.record['epsilon'])}")
    say(f"steps   {config.epochs} x {job.steps_per_epoch:,}, of {job.batch_size:,} images each")
    say(f"folder  {job.run.path}")
    if gpu := idle_gpu():
        job.screen.warn(f'This machine has an {gpu}, but JAX is not using it. Install: pip install "jax[cuda12]"')
    if job.devices.is_cpu:
        passes = cost.training_passes(config, job.steps_per_epoch * job.batch_size)
        flops = passes * cost.forward_flops(job.network, dataset.image_shape)
        if flops > 1e14 and (seconds := cost.rough_seconds(flops)) > 3600:
            job.screen.warn(
                f"On this CPU the run will take roughly {duration(seconds)}. This one finishes in minutes:\n  "
                + _small_command(job)
            )


def _small_command(job: Job) -> str:
    config = job.config
    settings = {
        "data": config.data.replace(FROM_PYTHON, "PATH"),
        "class_list": config.class_list,
        "class_count": config.class_count,
        "image_size": 32 if max(job.dataset.image_shape[:2]) > 32 else None,
        "model": "small-cnn",
        "epochs": 2,
        "train_size": min(len(job.dataset.train), 10_000),
        "test_size": min(job.test_images, 1000),
    }
    return command("exgrad", "train", *(f"{flag(name)}={value}" for name, value in settings.items() if value))


def _train(job: Job, checkpoints: Checkpoints) -> list[Line]:
    config, devices = job.config, job.devices
    start, (weights, momentum, average) = _starting_point(job, checkpoints)
    steps_taken = start.steps_taken(job.steps_per_epoch)
    if steps_taken:
        job.screen.say(f"Going on from step {steps_taken:,} of {job.total_steps:,}.")
    if len(start.history) == config.epochs:
        if devices.is_primary:  # it may have been killed before its last epoch reached these
            rewrite_history(job.run, start.history)
            draw_curves(job.run, start.history)
        return start.history

    build = jax.jit(functools.partial(make_state, config, job.total_steps), out_shardings=devices.copied)
    state = build(*devices.put_copies((weights, momentum, np.int32(steps_taken), average)))
    step = make_step(config, job.network, job.total_steps, device_augmentations(config, job.dataset.train))
    pixels = jax.ShapeDtypeStruct((job.batch_size, *job.dataset.image_shape), np.uint8, sharding=devices.split)
    labels = jax.ShapeDtypeStruct((job.batch_size,), np.int32, sharding=devices.split)
    job.screen.say("Compiling the step...")
    # Ahead of time, so that it cannot compile twice, and a model that it refuses leaves no folder behind.
    jitted = tuned_jit(step, job.compiler_options, donate_argnums=0, out_shardings=devices.copied)
    compiled = jitted.lower(state, pixels, labels).compile()
    devices.on_primary(lambda: job.run.write_json("config.json", job.record))
    epochs = Epochs(job, compiled, state, start, checkpoints)
    epochs.run()
    return epochs.history


def _starting_point(job: Job, checkpoints: Checkpoints) -> tuple[Checkpoint, Tree]:
    """The newest sound checkpoint with its weights, momentum and average, or a fresh model."""
    like, averaging = jax.eval_shape(job.network.init), bool(job.config.ema)

    def recover() -> tuple[Tree, tuple[Any, ...]]:
        newest, damaged = checkpoints.recover()
        for message in damaged:
            job.screen.warn(message)
        if newest is None:
            weights = outcome = jax.device_get(job.network.init())
            momentum = jax.tree.map(np.zeros_like, weights.params)
        else:
            outcome, momentum = restore_weights(newest, job.network), newest.restore("momentum", like.params)
            weights = newest.restore("raw", like) if averaging else outcome
        return (weights, momentum, outcome if averaging else None), newest[1:] if newest else ([], [], 0.0)

    trees, notes = job.devices.from_primary((like, like.params, like if averaging else None), recover)
    return Checkpoint({}, *notes), trees


def _test(job: Job, checkpoints: Checkpoints, history: list[Line]) -> None:
    """Clean and PGD accuracy on all the test images, and both APGDs on as many as the training's size warrants."""
    config, devices, dataset = job.config, job.devices, job.dataset

    def load_best() -> tuple[Weights, str]:
        name = checkpoints.best(history) or checkpoints.names()[-1]
        return restore_weights(checkpoints.load(name), job.network), name

    weights, name = devices.from_primary(jax.eval_shape(job.network.init), load_best)
    if name != epoch_name(epoch := best_epoch(history, config.select) or config.epochs):
        job.screen.warn(f"The checkpoint of epoch {epoch}, the best, was lost. {name} is the best that is left.")
    trained = Trained(job.network, weights, name)
    evaluator = Evaluator(job.run, job.record, trained, dataset.test, job.test_images, job.scorer, job.screen)
    few = cost.apgd_images(config, len(dataset.train), len(dataset.classes), job.test_images)
    attacked = evaluator.measure(("pgd", "apgd_ce", "apgd_t"), few)
    whole = attacked if few == job.test_images else evaluator.measure(("pgd",), job.test_images)
    evaluator.save_examples()

    def finish() -> None:
        own = evaluator.setting | {"chosen_by": config.select}
        add_evaluation(job.run, attacked, own)
        checkpoints.prune(history, spare=False)
        add_evaluation(job.run, whole, own, finished=True)

    devices.on_primary(finish)


def _show_results(job: Job) -> None:
    if not job.devices.is_primary:
        return
    results, config = job.run.results(), job.config
    job.screen.say(f"Checkpoint {results['checkpoint']}, chosen by {SELECTION[config.select]}.")
    job.screen.evaluations(own_evaluations(results))
    if results["images"]["autoattack"] != job.test_images:
        words = [] if is_built_in(config.model) else [f"--model={config.model.replace(FROM_PYTHON, 'MODULE:FACTORY')}"]
        words += ["--data=PATH"] if config.data == FROM_PYTHON else []
        job.screen.say(f"For AutoAttack on all of them: {command('exgrad', 'evaluate', job.run.path, *words)}")
