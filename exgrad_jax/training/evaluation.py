"""Evaluating a run folder: the paper's five columns, or some of them."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.attacks.threat import Norm
from exgrad_jax.backend.devices import Devices, memory_advice
from exgrad_jax.data.dataset import Dataset
from exgrad_jax.training.console import Screen
from exgrad_jax.training.evaluator import Evaluator
from exgrad_jax.training.history import SELECTION
from exgrad_jax.training.identity import Record
from exgrad_jax.training.run import Run, write_arrays
from exgrad_jax.training.scoring import Scorer
from exgrad_jax.training.trained import count_tested, open_checkpoint, open_dataset, open_trained
from exgrad_jax.training.verdicts import HEADLINE, add_evaluation, read_attacks


def evaluate(
    run_dir: str | os.PathLike[str],
    *,
    attacks: Sequence[str] = HEADLINE,
    test_size: int | None = None,
    checkpoint: Literal["best", "last"] = "best",
    epsilon: float | None = None,
    norm: Norm | None = None,
    data: Any = None,
    model: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    save_adversarial: bool = False,
) -> dict[str, Any]:
    """Measures a run's test accuracy, adds it to results.json and returns that entry. See `exgrad evaluate --help`."""
    run, devices = Run(run_dir), Devices()
    record, config = run.record(), run.config()
    columns = read_attacks(attacks)
    if (batch_size is not None and batch_size < 1) or not 0 <= seed < 2**32:
        raise ValueError("--batch-size must be 1 or more, and --seed from 0 to 2**32 - 1.")
    if devices.hosts > 1:
        raise ValueError("An evaluation uses the devices of one host. Start it as a single process.")
    norm = norm or config.norm
    # The run's radius means nothing in the other norm, where the usual one is taken.
    epsilon = config.epsilon if epsilon is None and norm == config.norm else epsilon
    attack = PGD(None if epsilon is None else float(epsilon), steps=config.eval_attack_steps, norm=norm)
    attack.threat.check_shape(tuple(record["dataset"]["image_shape"]))
    screen = Screen()

    with run.locked(), memory_advice("Use a smaller --batch-size."):
        trained = open_trained(run, checkpoint, model)
        dataset = open_dataset(config, data)
        is_own_data = _check_data(record, dataset, named=data is not None)
        count = count_tested(config.test_size if test_size is None else test_size, dataset)
        is_best = checkpoint == "best" or _is_best(run, trained.checkpoint)
        chosen = f", chosen by {SELECTION[config.select]}" if is_best else ""
        screen.say(f"{run.path}: checkpoint {trained.checkpoint}{chosen}; {count:,} test images on {devices}")
        if not run.is_finished():
            screen.warn("This run has not finished training.")
        if not is_own_data:
            screen.warn("These are not the run's own test images, so its headline figures stay as they are.")

        scorer = Scorer(trained.network, attack, devices, min(batch_size or config.batch_size, count), seed)
        evaluator = Evaluator(run, record, trained, dataset.test, count, scorer, screen, batch_size)
        entry = evaluator.measure(columns, count)
        is_own = is_best and is_own_data and (norm, attack.epsilon, seed) == (config.norm, config.epsilon, 0)
        add_evaluation(run, entry, evaluator.setting | {"chosen_by": config.select} if is_own else None)
        screen.evaluations([entry], by_class=True)
        if save_adversarial:
            path = evaluator.path.with_name(f"{evaluator.path.stem}-adversarial-{count}.npz")
            write_arrays(path, evaluator.adversarial(columns, np.arange(count)))
            screen.say(f"The adversarial images are in {path}")
        screen.say(f"The figures are in {run.path / 'results.json'}, and each image's verdict in {evaluator.path}")
    return entry


def _is_best(run: Run, name: str) -> bool:
    try:
        return open_checkpoint(run, "best").name == name
    except OSError:  # the last checkpoint can be evaluated without a best one
        return False


def _check_data(record: Record, dataset: Dataset, named: bool) -> bool:
    """Whether these are the run's own test images. Others need the same classes and shape, and must be asked for."""
    stored = record["dataset"]
    if dataset.test.fingerprint() == stored["fingerprint"]["test"]:
        return True
    if not named:
        raise ValueError(
            f"The test images in {record['data']} have changed since the run. Give the original ones with --data, or "
            "name these with --data to evaluate on them all the same."
        )
    if list(dataset.image_shape) != stored["image_shape"]:
        raise ValueError(
            f"--data has images of shape {dataset.image_shape}, and the run {tuple(stored['image_shape'])}."
        )
    # Data without class names has numbers for them, which can only be taken on trust.
    numbers = [str(number) for number in range(len(record["classes"]))]
    given = list(dataset.classes)
    if len(given) != len(numbers) or (given != record["classes"] and numbers not in (given, record["classes"])):
        raise ValueError(f"--data has the classes {_some(given)}, and the run {_some(record['classes'])}.")
    return False


def _some(classes: list[str]) -> str:
    return ", ".join(classes[:10]) + (f", ... ({len(classes)})" if len(classes) > 10 else "")
