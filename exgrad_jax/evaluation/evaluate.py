"""`evaluate`: a run's accuracy on a test set, as it is and under attack."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, Literal

from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.backend.devices import Devices, memory_advice
from exgrad_jax.backend.hosts import joined
from exgrad_jax.console import Console, threat_text
from exgrad_jax.data.classes import some
from exgrad_jax.evaluation.evaluator import Evaluator
from exgrad_jax.evaluation.images import open_test_set
from exgrad_jax.evaluation.outside import Outside
from exgrad_jax.evaluation.scoring import Scorer
from exgrad_jax.evaluation.trained import open_trained, shared_record
from exgrad_jax.runs.config import flag
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.metrics import SELECTION
from exgrad_jax.runs.record import RunRecord
from exgrad_jax.runs.results import HEADLINE, TITLES, Evaluation, read_attacks

_MOST_CLASSES_SHOWN = 20


def evaluate(
    run_dir: str | os.PathLike[str] | None = None,
    *,
    attacks: Sequence[str] = HEADLINE,
    test_size: int | None = None,
    checkpoint: Literal["best", "last"] = "best",
    epsilon: float | None = None,
    norm: str | None = None,
    data: Any = None,
    bit_depth: int | None = None,
    model: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    save_adversarial: bool = False,
    distributed: str | None = None,
    test_list: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
    model_classes: str | os.PathLike[str] | Sequence[str] | None = None,
    image_size: int | None = None,
    resize: int | Sequence[int] | None = None,
    interpolation: str | None = None,
) -> Evaluation:
    """Measures a run's test accuracy, adds it to results.json and returns that entry. See `exgrad evaluate --help`.

    Without `run_dir`, it measures a `model` that was trained elsewhere on `data`, and makes `out` its run folder.
    """
    attacks = read_attacks(attacks)
    own: dict[str, Any] = {"out": out, "name": name}
    own |= {"image_size": image_size, "resize": resize, "interpolation": interpolation}
    for setting, value in (own | {"model_classes": model_classes}).items():
        if run_dir is not None and value is not None:
            raise ValueError(f"{flag(setting)} is for a model without a run folder. A run has its own.")
    if (batch_size is not None and batch_size < 1) or not 0 <= seed < 2**32:
        raise ValueError("--batch-size must be 1 or more, and --seed from 0 to 2**32 - 1.")
    with joined(distributed), memory_advice("Use a smaller --batch-size."), contextlib.ExitStack() as held:
        devices = Devices()
        console, outside = Console(quiet=not devices.is_primary), None
        if run_dir is None:
            own |= {"norm": norm, "epsilon": epsilon, "bit_depth": bit_depth}
            outside = Outside.open(model, data, test_list, model_classes, devices, **own)
        run = outside.run if outside else Run(run_dir or ".")
        record = outside.record if outside else shared_record(run, devices)
        config, pgd = record.config, _pgd(record, norm, epsilon)
        devices.on_primary(lambda: held.enter_context(run.locked()))
        trained = outside.trained if outside else open_trained(run, checkpoint, model, hosts=devices)
        test = outside.test if outside else open_test_set(record, data, bit_depth, test_list)
        is_own_data = test.fingerprint == record.dataset.fingerprint["test"]
        count = len(test.sample(config.test_size if test_size is None and is_own_data else test_size))
        asked = {"data": test.fingerprint, "test_size": count, "attacks": attacks, "checkpoint": checkpoint}
        asked |= {"norm": pgd.norm, "epsilon": pgd.threat.epsilon, "seed": seed}
        _check_hosts_agree(devices, asked | {"batch_size": batch_size, "save_adversarial": save_adversarial})

        if outside:
            devices.on_primary(outside.store)

        is_best = devices.on_primary(lambda: _is_best(run, trained.checkpoint))
        about = _describe(record, trained.checkpoint, is_best)
        console.say(f"{run.path}: {about}; {count:,} test images on {devices}")
        if not (record.outside or devices.on_primary(run.is_finished)):
            console.warn("This run has not finished training.")
        if not is_own_data:
            console.warn("These are not the run's own test images, so its headline figures stay as they are.")

        size = min(batch_size or config.batch_size, count)
        scorer = Scorer(trained.network, pgd, devices, size, seed, config.deterministic)
        evaluator = Evaluator(run, record, trained, test, count, scorer, console, batch_size)
        entry = evaluator.measure(attacks, count)
        headline = {}
        if is_best and is_own_data and (pgd.norm, pgd.threat.epsilon) == (config.norm, config.epsilon):
            if record.outside and (seed == 0 or not devices.on_primary(run.is_finished)):
                headline = evaluator.setting | {"finished": True}
            elif seed == 0:
                headline = evaluator.setting | {"chosen_by": config.select}
        devices.on_primary(lambda: evaluator.publish([entry], **headline))
        show_evaluations(console, [entry], by_class=True)
        if save_adversarial:
            console.say(f"The adversarial images are in {evaluator.save_adversarial(attacks, count)}")
        console.say(
            f"The results are in {run.path / 'results.json'}, and each image's verdict in {evaluator.store.path}"
        )
        return devices.on_primary(lambda: entry)


def _describe(record: RunRecord, checkpoint: str, is_best: bool) -> str:
    config = record.config
    if not record.outside:
        return f"checkpoint {checkpoint}" + (f", chosen by {SELECTION[config.select]}" if is_best else "")
    size = " x ".join(map(str, record.dataset.image_shape))
    if config.resize:
        size += f", cut from a {config.interpolation or 'bilinear'} resize to {' x '.join(map(str, config.resize))}"
    return f"{record.method_name} on images of {size}, with logits for {some(record.classes)}"


def _pgd(record: RunRecord, norm: str | None, epsilon: float | None) -> PGD:
    config = record.config
    norm = norm or config.norm
    # The run's radius means nothing in another norm, where the usual one is taken.
    epsilon = config.epsilon if epsilon is None and norm == config.norm else epsilon
    pgd = PGD(None if epsilon is None else float(epsilon), steps=config.eval_attack_steps, norm=norm)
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


def show_evaluations(console: Console, entries: list[Evaluation], by_class: bool = False) -> None:
    """A row for each set of images, so that no row mixes two."""
    last = entries[-1]
    names = [name for name in TITLES if any(entry.get(name) is not None for entry in entries)]
    titles = [TITLES[name] for name in names]

    def cell(entry: Evaluation, name: str) -> str:
        return "" if entry.get(name) is None else f"{entry[name]:.2f}±{entry['error'][name]:.2f}"

    console.say(f"Test accuracy in %, with its standard error, under {threat_text(last['norm'], last['epsilon'])}:")
    rows = ([f"{entry['images']:,}", *(cell(entry, name) for name in names)] for entry in entries)
    console.table(["images", *titles], rows)
    if last["cumulative"] and last["autoattack"] is not None:
        stages = ", ".join(f"{TITLES[name]} {value:.2f}" for name, value in last["cumulative"].items())
        console.say(f"Each attack above is measured alone. Cumulative, after each stage: {stages}")
    if by_class:
        worst = sorted(last["by_class"], key=lambda row: row[names[-1]])[:_MOST_CLASSES_SHOWN]
        rows = ([row["class"], str(row["images"]), *(f"{row[name]:.1f}" for name in names)] for row in worst)
        console.table(["class, worst first", "images", *titles], rows)
    for warning in dict.fromkeys([*last["warnings"], *entries[0]["warnings"]]):
        console.warn(warning)
