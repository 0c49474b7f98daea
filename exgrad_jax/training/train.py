"""`train`: from a config to a finished, tested run folder."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from exgrad_jax.attacks.doubts import RANDOMISED
from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.backend.devices import memory_advice
from exgrad_jax.backend.hosts import joined
from exgrad_jax.backend.programs import draws_random_numbers
from exgrad_jax.console import Console, command
from exgrad_jax.evaluation.display import show_evaluations
from exgrad_jax.evaluation.evaluator import Evaluator
from exgrad_jax.evaluation.images import store_training_hashes
from exgrad_jax.evaluation.runner import make_attackers
from exgrad_jax.evaluation.scoring import Scorer
from exgrad_jax.evaluation.trained import Trained, restore_weights
from exgrad_jax.imports import is_built_in, is_known
from exgrad_jax.method.definition import Method
from exgrad_jax.method.transform import Attack
from exgrad_jax.method.trees import Tree
from exgrad_jax.runs import logs
from exgrad_jax.runs.checkpoints import Checkpoints, epoch_name
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.metrics import SELECTION, EpochMetrics, best_epoch
from exgrad_jax.runs.record import FROM_PYTHON
from exgrad_jax.runs.results import own_evaluations
from exgrad_jax.training import cost, resuming
from exgrad_jax.training.components import MakeOptimizer
from exgrad_jax.training.feed import device_augmentations
from exgrad_jax.training.introduction import introduce, warn_if_long
from exgrad_jax.training.loop import Loop, OnEpoch
from exgrad_jax.training.setup import Setup, prepare
from exgrad_jax.training.state import TrainState, from_checkpoint, with_keys, without_keys
from exgrad_jax.training.step import TrainStep

_MEMORY_ADVICE = "Try a smaller --batch-size, --model or --image-size, --precision=bfloat16, or more devices."


def train(
    config: Config,
    *,
    model: Any = None,
    data: Any = None,
    method: Method | None = None,
    optimizer: MakeOptimizer | None = None,
    attack: Attack | None = None,
    on_epoch: OnEpoch | None = None,
) -> Run:
    """Trains and tests a model, or goes on with the run that `config.out` holds. Returns the run folder.

    Each object takes the place of the config's setting of that name, and is part of the run's identity.

    Args:
        model: An NNX module, a Linen module, a Linen module with its variables, a PyTorch module, or a factory
            `(classes, image_shape, key)` that returns one of those. The object itself is left unchanged.
        data: A mapping with `x_train`, `y_train`, `x_test` and `y_test`, or a `Dataset`.
        method: The loss, the attack's loss and the coefficients.
        optimizer: From the learning rate's schedule to an optax optimizer, such as `optax.lion`.
        attack: `(loss_of_inputs, inputs, key) -> adversarial inputs`, within the config's epsilon.
        on_epoch: Gets each new line of metrics.jsonl, on the first host.
    """
    if on_epoch is not None and not callable(on_epoch):
        raise ValueError(f"on_epoch={on_epoch!r} must be a function of the epoch's metrics, such as print.")
    with joined(config.distributed):
        setup = prepare(config, model=model, data=data, method=method, optimizer=optimizer, attack=attack)
        return complete(setup, on_epoch)


def complete(setup: Setup, on_epoch: OnEpoch | None = None) -> Run:
    """Does whatever the run still lacks."""
    run, console = setup.run, Console(quiet=not setup.devices.is_primary)
    with contextlib.ExitStack() as held, memory_advice(_MEMORY_ADVICE):

        def claim() -> bool:
            if not run.is_finished():  # a finished run is not even locked, so that nothing in it changes
                held.enter_context(run.locked())
            if stored := resuming.stored_record(run):  # again, now that no other process can be writing it
                resuming.check_same_run(run, stored, setup.record)
            return run.is_finished()

        scorer, checkpoints = _scorer(setup), run.checkpoints()
        if setup.devices.on_primary(claim):
            _revisit(setup, scorer, console)
        else:
            introduce(setup, console)
            _test(setup, scorer, console, _train(setup, scorer, checkpoints, console, on_epoch))
        if setup.devices.is_primary:
            _show_results(setup, console)
    return run


def _revisit(setup: Setup, scorer: Scorer, console: Console) -> None:
    """A finished run stays as it is, but for a new --name and a lost metrics.jsonl."""
    run, record, name = setup.run, setup.record, setup.config.name
    if record.dataset.rules == 1 and (not is_built_in(record.model) or setup.dataset.test.pixels is None):
        _evaluator(setup, scorer, console, setup.devices.on_primary(lambda: run.checkpoint_name("best")))  # it checks
    if not setup.devices.is_primary:
        return
    if not (run.path / "metrics.jsonl").exists():
        logs.write_metrics(run.path, run.metrics())
    if name == run.config().name:
        console.say(f"{run.path} is finished; nothing was changed.")
    else:
        run.write_record(run.record().with_config(name=name))
        console.say(f"{run.path} is finished; only its name was changed, to {name}.")


def _scorer(setup: Setup) -> Scorer:
    config = setup.config
    attack = PGD(config.epsilon, steps=config.eval_attack_steps, norm=config.norm)
    # On a CPU smaller batches are no slower, and waste less on the last one's padding.
    size = min(setup.record.images_per_step, 64) if setup.devices.is_cpu else setup.record.images_per_step
    size = min(size, max(len(setup.dataset.val), setup.test_images))
    return Scorer(setup.network, attack, setup.devices, size, deterministic=config.deterministic)


def _train(
    setup: Setup, scorer: Scorer, checkpoints: Checkpoints, console: Console, on_epoch: OnEpoch | None
) -> list[EpochMetrics]:
    config, devices, size = setup.config, setup.devices, setup.record.images_per_step
    augmentations = device_augmentations(config, setup.dataset.train)
    trainer = TrainStep(setup.components, setup.network, setup.total_steps, augmentations)
    state, progress = _starting_point(setup, trainer, checkpoints, console)
    step = devices.jit(trainer.step, deterministic=config.deterministic, donate_argnums=0, out_shardings=devices.copied)
    loop = Loop(setup, step, scorer, checkpoints, console, state, *progress)
    if loop.steps_taken:
        console.say(f"Going on from step {loop.steps_taken:,} of {setup.total_steps:,}.")
    if loop.steps_taken < setup.total_steps:
        warn_if_long(setup, loop.steps_taken, console)
        console.say("Compiling the step...")
        pixels = jax.ShapeDtypeStruct((size, *setup.dataset.image_shape), np.uint8, sharding=devices.split)
        labels = jax.ShapeDtypeStruct((size,), np.int32, sharding=devices.split)
        # Ahead of time, so that it cannot compile twice, and a model that it refuses leaves no folder behind.
        loop.step = step.lower(state, pixels, labels).compile()

    def begin() -> None:
        setup.run.write_record(setup.record)
        store_training_hashes(setup.run, setup.training_hashes)

    devices.on_primary(begin)
    loop.run(on_epoch)
    return loop.history


def _starting_point(
    setup: Setup, trainer: TrainStep, checkpoints: Checkpoints, console: Console
) -> tuple[TrainState, tuple[Any, ...]]:
    """The state in the newest intact checkpoint, with its history, steps and seconds; or a fresh one."""
    with_its_keys = jax.eval_shape(lambda: trainer.init(setup.network.init()))
    like = jax.eval_shape(without_keys, with_its_keys)

    def recover() -> tuple[Tree, tuple[Any, ...]]:
        newest, damaged = checkpoints.recover()
        for message in damaged:
            console.warn(message)
        if newest:
            step = len(newest.history) * setup.record.steps_per_epoch + len(newest.steps)
            return from_checkpoint(newest, like, step), (newest.history, newest.steps, newest.seconds)
        if setup.config.init and setup.initial_weights is None:
            raise FileNotFoundError(f"--init={setup.config.init} does not exist, and the run has no checkpoint yet.")
        weights = setup.initial_weights or setup.network.fresh_weights()
        return jax.device_get(jax.jit(lambda weights: without_keys(trainer.init(weights)))(weights)), ([], [], 0.0)

    state, progress = setup.devices.from_primary(like, recover)
    place = jax.jit(functools.partial(with_keys, like=with_its_keys), out_shardings=setup.devices.copied)
    return place(setup.devices.put_copies(state)), progress


def _test(setup: Setup, scorer: Scorer, console: Console, history: list[EpochMetrics]) -> None:
    """Clean and PGD accuracy on all the test images, and `quick` on as many as the training's size warrants."""
    config, dataset, checkpoints = setup.config, setup.dataset, setup.run.checkpoints()
    name = setup.devices.on_primary(lambda: checkpoints.best(history, config.select) or checkpoints.names()[-1])
    if name != epoch_name(epoch := best_epoch(history, config.select) or config.epochs):
        console.warn(f"The checkpoint of epoch {epoch}, the best, was lost. {name} is the best that is left.")
    evaluator = _evaluator(setup, scorer, console, name)
    few = cost.quick_images(config, len(dataset.train), len(dataset.classes), setup.test_images)
    evaluations = [evaluator.measure(("pgd", "quick"), few)]
    if few < setup.test_images:
        evaluations.append(evaluator.measure(("pgd",), setup.test_images))
    evaluator.save_examples()

    def finish() -> None:
        checkpoints.prune(history, config.select, spare=False)
        evaluator.publish(evaluations, **evaluator.setting, chosen_by=config.select, finished=True)

    setup.devices.on_primary(finish)


def _evaluator(setup: Setup, scorer: Scorer, console: Console, checkpoint: Any) -> Evaluator:
    def load() -> tuple[Tree, None]:
        return restore_weights(setup.run.checkpoints().load(checkpoint), setup.network), None

    weights, _ = setup.devices.from_primary(jax.eval_shape(setup.network.init), load)
    trained = Trained(setup.network, weights, checkpoint)
    attackers = make_attackers(trained.logits_fn, setup.test, scorer, count=setup.test_images)
    return Evaluator(setup.run, setup.record, trained, setup.test, scorer, attackers, console)


def _show_results(setup: Setup, console: Console) -> None:
    results, config, model = setup.run.results(), setup.config, setup.record.model
    console.say(f"Checkpoint {results['checkpoint']}, chosen by {SELECTION[config.select]}.")
    show_evaluations(console, own_evaluations(setup.run))
    if results["images"]["autoattack"] != setup.test_images:
        words = [] if is_known(model) else ["--model=" + ("MODULE:FACTORY" if FROM_PYTHON in model else model)]
        words += ["--data=PATH"] if config.data.startswith(FROM_PYTHON) else []
        looks_random = RANDOMISED in results["evaluations"][-1]["warnings"]
        words += ["--attacks=rand"] if looks_random and _is_random(setup) else []
        console.say(f"For AutoAttack on all of them: {command('exgrad', 'evaluate', setup.run.path, *words)}")


def _is_random(setup: Setup) -> bool:
    """Whether the model draws random numbers in evaluation mode. One that mixes a batch's images only looks so."""
    weights, images = jax.eval_shape(setup.network.init), np.zeros((2, *setup.dataset.image_shape), np.float32)
    return draws_random_numbers(jax.make_jaxpr(setup.network.logits)(weights, images).jaxpr)
