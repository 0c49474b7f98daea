"""`evaluate`: a run's accuracy on a test set, as it is and under attack."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from exgrad_jax.attacks.budget import Budget
from exgrad_jax.attacks.catalog import budget_of
from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.backend.devices import Devices, memory_advice
from exgrad_jax.backend.hosts import joined
from exgrad_jax.console import Console
from exgrad_jax.data.classes import some
from exgrad_jax.evaluation.curve import measure_curve
from exgrad_jax.evaluation.display import show_curve, show_evaluations
from exgrad_jax.evaluation.evaluator import Evaluator
from exgrad_jax.evaluation.images import open_test_set
from exgrad_jax.evaluation.outside import Outside
from exgrad_jax.evaluation.runner import make_attackers
from exgrad_jax.evaluation.scoring import Scorer
from exgrad_jax.evaluation.trained import open_trained, shared_record
from exgrad_jax.evaluation.transfer import Source
from exgrad_jax.runs.config import flag
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.metrics import SELECTION
from exgrad_jax.runs.record import RunRecord
from exgrad_jax.runs.results import PAPER_COLUMNS, read_attacks


def evaluate(
    run_dir: str | os.PathLike[str] | None = None,
    *,
    attacks: Sequence[str] = PAPER_COLUMNS,
    test_size: int | None = None,
    checkpoint: Literal["best", "last"] = "best",
    epsilon: float | Iterable[float] | None = None,
    norm: str | None = None,
    data: Any = None,
    bit_depth: int | None = None,
    model: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    save_adversarial: bool = False,
    distributed: str | None = None,
    test_list: str | os.PathLike[str] | None = None,
    transfer_from: str | os.PathLike[str] | None = None,
    transfer_model: Any = None,
    pgd_steps: int | None = None,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
    model_classes: str | os.PathLike[str] | Sequence[str] | None = None,
    image_size: int | None = None,
    resize: int | Sequence[int] | None = None,
    interpolation: str | None = None,
    **budget: int,
) -> Any:
    """Measures a run's test accuracy, adds it to results.json and returns that entry. See `exgrad evaluate --help`.

    With several values of `epsilon`, it returns a list with an entry for each, in rising order.
    Without `run_dir`, it measures a `model` that was trained elsewhere on `data`, and makes `out` its run folder.
    """
    attacks, radii, effort = read_attacks(attacks), _radii(epsilon), Budget(**budget)
    own: dict[str, Any] = {"out": out, "name": name}
    own |= {"image_size": image_size, "resize": resize, "interpolation": interpolation}
    for setting, value in (own | {"model_classes": model_classes}).items():
        if run_dir is not None and value is not None:
            raise ValueError(f"{flag(setting)} is for a model without a run folder. A run has its own.")
    if (batch_size is not None and batch_size < 1) or not 0 <= seed < 2**32:
        raise ValueError("--batch-size must be 1 or more, and --seed from 0 to 2**32 - 1.")
    if len(radii) > 1 and (save_adversarial or transfer_from):
        raise ValueError("--save-adversarial and --transfer-from need a single --epsilon.")
    if transfer_model is not None and not transfer_from:
        raise ValueError("--transfer-model names the model of another run. Give that run with --transfer-from.")
    _check_budget([*effort.changes, *["pgd_steps"] * (pgd_steps is not None)], attacks, bool(transfer_from))

    with joined(distributed), memory_advice("Use a smaller --batch-size."), contextlib.ExitStack() as held:
        devices, random = Devices(), "rand" in attacks
        console, outside = Console(quiet=not devices.is_primary), None
        if run_dir is None:
            own |= {"norm": norm, "epsilon": radii[-1], "bit_depth": bit_depth}
            outside = Outside.open(model, data, test_list, model_classes, devices, random=random, **own)
            run, record = outside.run, outside.record
        else:
            record = shared_record(run := Run(run_dir), devices)
        config, pgds = record.config, [_pgd(record, norm, radius, pgd_steps) for radius in radii]
        source = Source.open(Run(transfer_from), transfer_model, record, devices) if transfer_from else None
        devices.on_primary(lambda: held.enter_context(run.locked()))
        if outside:
            trained, test = outside.trained, outside.test
        else:
            trained = open_trained(run, checkpoint, model, hosts=devices, random=random)
            test = open_test_set(record, data, bit_depth, test_list)
        if source and source.trained.digest == trained.digest:
            raise ValueError(f"--transfer-from={transfer_from} has this model's own weights. Name another run.")
        is_own_data = test.fingerprint == record.dataset.fingerprint["test"]
        sample = test.sample(config.test_size if test_size is None and is_own_data else test_size)
        count, threat = len(sample), pgds[-1].threat
        asked = {"data": test.fingerprint, "test_size": count, "attacks": attacks, "checkpoint": checkpoint}
        asked |= {"norm": threat.norm, "epsilon": [pgd.threat.epsilon for pgd in pgds], "seed": seed}
        asked |= {"pgd_steps": pgd_steps, "transfer_from": source and source.attack} | dataclasses.asdict(effort)
        _check_hosts_agree(devices, asked | {"batch_size": batch_size, "save_adversarial": save_adversarial})
        if outside:
            devices.on_primary(outside.store)

        is_best = devices.on_primary(lambda: _is_best(run, trained.checkpoint))
        console.say(f"{run.path}: {_describe(record, trained.checkpoint, is_best)}; {count:,} test images on {devices}")
        if not (record.outside or devices.on_primary(run.is_finished)):
            console.warn("This run has not finished training.")
        if not is_own_data:
            console.warn("These are not the run's own test images, so its headline figures stay as they are.")

        size = min(batch_size or config.batch_size, count)
        scorers = [Scorer(trained.network, pgd, devices, size, seed, config.deterministic) for pgd in pgds]
        options: dict[str, Any] = {"batch_size": batch_size, "budget": effort, "count": count}
        attackers, evaluators = make_attackers(trained.logits_fn, test, scorers[-1], **options), []
        for scorer in scorers:
            narrowed = {device: attacker.under(scorer.attack.threat) for device, attacker in attackers.items()}
            evaluators.append(Evaluator(run, record, trained, test, scorer, narrowed, console))
        evaluator = evaluators[-1]
        if source:
            evaluator.add_source(source, **options)
        curve = measure_curve(evaluators, attacks, sample) if len(radii) > 1 else []
        entry = evaluator.measure(["clean"] if curve else [*attacks, *([source.attack] if source else [])], count)

        headline, is_usual = {}, seed == 0 and not evaluator.setting["budget"]
        if is_best and is_own_data and (threat.norm, threat.epsilon) == (config.norm, config.epsilon):
            if record.outside and (is_usual or not devices.on_primary(run.is_finished)):
                headline = evaluator.setting | {"finished": True}
            elif is_usual:
                headline = evaluator.setting | {"chosen_by": config.select}
        devices.on_primary(lambda: evaluator.publish([entry], curve, **headline))
        if curve:
            show_curve(console, curve)
        else:
            show_evaluations(console, [entry], by_class=True)
        if save_adversarial:
            console.say(f"The adversarial images are in {evaluator.save_adversarial(attacks, count)}")
        verdicts = evaluator.store.path.parent if curve else evaluator.store.path
        console.say(f"The results are in {run.path / 'results.json'}, and each image's verdict in {verdicts}")
        return devices.on_primary(lambda: curve or entry)


def _radii(epsilon: Any) -> Sequence[float | None]:
    if epsilon is None:
        return [None]
    if not (radii := sorted(set(map(float, np.ravel(epsilon))))):
        raise ValueError("--epsilon needs one value or more.")
    return radii


def _check_budget(changed: list[str], attacks: Sequence[str], transfers: bool) -> None:
    used = {field for attack in (*attacks, *["transfer"] * transfers) for field in budget_of(attack)}
    if ignored := [field for field in changed if field not in used]:
        raise ValueError(f"{flag(ignored[0])} has no effect on --attacks={','.join(attacks)}. Leave it out.")


def _describe(record: RunRecord, checkpoint: str, is_best: bool) -> str:
    config = record.config
    if not record.outside:
        return f"checkpoint {checkpoint}" + (f", chosen by {SELECTION[config.select]}" if is_best else "")
    size = " x ".join(map(str, record.dataset.image_shape))
    if config.resize:
        size += f", cut from a {config.interpolation or 'bilinear'} resize to {' x '.join(map(str, config.resize))}"
    return f"{record.method_name} on images of {size}, with logits for {some(record.classes)}"


def _pgd(record: RunRecord, norm: str | None, epsilon: float | None, steps: int | None) -> PGD:
    config = record.config
    norm = norm or config.norm
    # The run's radius means nothing in another norm, where the usual one is taken.
    epsilon = config.epsilon if epsilon is None and norm == config.norm else epsilon
    if steps is not None and steps < 1:
        raise ValueError(f"--pgd-steps={steps} must be 1 or more.")
    pgd = PGD(None if epsilon is None else float(epsilon), steps=steps or config.eval_attack_steps, norm=norm)
    pgd.threat.check_shape(record.dataset.image_shape)
    return pgd


def _check_hosts_agree(devices: Devices, settings: dict[str, Any]) -> None:
    given = devices.from_each({name: str(value) for name, value in settings.items()})
    for name in settings:
        if len({own[name] for own in given}) > 1:
            raise ValueError(f"The hosts differ in {flag(name)}: {', '.join(own[name] for own in given)}.")


def _is_best(run: Run, checkpoint: str) -> bool:
    with contextlib.suppress(OSError):  # the last checkpoint can be evaluated without a best one
        return checkpoint == run.checkpoint_name("best")
    return False
