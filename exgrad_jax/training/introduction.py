"""What the trainer says before its first step: what it is about to do, and what looks wrong."""

import re

import jax
import numpy as np

from exgrad_jax.attacks.checks import model_doubts
from exgrad_jax.backend import cores
from exgrad_jax.backend.devices import rough_seconds
from exgrad_jax.backend.shares import nvidia_gpus
from exgrad_jax.console import Console, command, distance_text, duration, threat_text
from exgrad_jax.evaluation.images import as_floats, leak_warning
from exgrad_jax.imports import is_built_in
from exgrad_jax.runs import defaults
from exgrad_jax.runs.config import Config, flag
from exgrad_jax.runs.record import FROM_PYTHON
from exgrad_jax.training import cost, freezing, hooks
from exgrad_jax.training.feed import extra_places
from exgrad_jax.training.setup import Setup

# In FLOP for one forward pass over every batch. Counting the passes means tracing a step, which a short run can skip.
_SURELY_SHORT = 1e12


def introduce(setup: Setup, console: Console) -> None:
    config, record, dataset, say = setup.config, setup.record, setup.dataset, console.say
    params, statistics = jax.eval_shape(setup.network.init)
    tensors = [*jax.tree.leaves(params), *(statistics[name] for name in setup.network.frozen)]
    say(f"device  {setup.devices}, precision {config.precision}")
    say(f"model   {config.model}, {sum(tensor.size for tensor in tensors):,} parameters")
    if config.init:
        is_new = setup.source and setup.source.record.classes != record.classes
        say(f"init    {config.init}{', with a new last layer for the new classes' if is_new else ''}")
    if frozen := [*setup.network.frozen, *freezing.frozen_names(params, config.freeze)]:
        layers = dict.fromkeys(re.split("[/.]", name)[0] for name in frozen)
        say(f"frozen  {len(frozen)} of {len(tensors)} tensors, in {', '.join(layers)}")
    say(
        f"data    {dataset.name}, {len(dataset.classes)} classes, {' x '.join(map(str, dataset.image_shape))}: "
        f"{len(dataset.train):,} images to train on, {len(dataset.val):,} held out, {setup.test_images:,} to test"
    )
    if setup.extra:
        rows = extra_places(config, record.images_per_step).sum()
        say(f"extra   {len(setup.extra):,} images, for {rows:,} of each batch")
    radius = f", R = {config.radius:g}" if config.radius else ""
    say(f"method  {record.method_name}{radius}")
    say(f"attack  {_attack_text(config)}")
    say(f"update  {config.optimizer}, learning rate {config.learning_rate:g}")
    say(f"steps   {config.epochs} x {record.steps_per_epoch:,}, of {record.images_per_step:,} images each")
    say(f"folder  {setup.run.path}")
    about_data = [*dataset.warnings, *(setup.extra.warnings if setup.extra else ()), *_about_leaks(setup)]
    for warning in (*_about_hooks(setup), *about_data, *_about_model(setup), *_about_speed(setup)):
        console.warn(warning)


def _attack_text(config: Config) -> str:
    text = f"{config.attack} at {threat_text(config.norm, config.epsilon)}"
    if is_built_in(config.attack):
        text += f", {config.gradient_steps} step{'s' * (config.gradient_steps != 1)}"
    return text + (f" of {distance_text(config.step_size)}" if config.step_size else "")


def _about_hooks(setup: Setup) -> list[str]:
    given, components, warnings = setup.given or setup.config, setup.components, []
    if components.attack:
        warnings += hooks.attack_doubts(components, components.attack, setup.dataset.image_shape)
    if setup.config.attack == "n-fgsm" and not defaults.suits_n_fgsm(vars(setup.config)):
        warnings.append(
            "N-FGSM is known to work only with Linf up to 8/255. With a large epsilon its noise wipes out the image. "
            "--attack=pgd --attack-steps=2 is safer."
        )
    if not is_built_in(given.optimizer):
        params = freezing.trainable(jax.eval_shape(setup.network.init).params, given.freeze)
        if hooks.ignores_schedule(components, params):
            warnings.append(
                "Your optimizer ignores the schedule that it is given, so it does not use the learning rate that is "
                "shown and stored. Pass the schedule on, as in lambda schedule: optax.adam(schedule)."
            )
        elif given.learning_rate is None:
            warnings.append("Your optimizer gets the default learning rate, which suits SGD. Set --learning-rate.")
    return warnings


def _about_leaks(setup: Setup) -> list[str]:
    leaked = np.isin(setup.dataset.test.digests(), setup.training_hashes)
    return [leak_warning(int(leaked.sum()), len(leaked))] if leaked.any() else []


def _about_model(setup: Setup) -> list[str]:
    if is_built_in(setup.record.model):
        return []
    weights = setup.network.fresh_weights()
    weights = weights._replace(params=hooks.shaken(weights.params))
    images = as_floats(setup.dataset.train.images(np.arange(min(len(setup.dataset.train), 4))))
    return model_doubts(lambda images: setup.network.apply(weights, images)[0], images)


def _about_speed(setup: Setup) -> list[str]:
    if not setup.devices.is_cpu:
        return []
    install = 'pip install "jax[cuda13]", or "jax[cuda12]" for a driver before version 580'
    warnings = [f"This machine has an {gpu}, but JAX is not using it. Run {install}." for gpu in nvidia_gpus()[:1]]
    if jax.local_device_count() == 1 < cores.usable_cores() and not cores.requested:
        warnings.append("To use every core at full rate, call exgrad_jax.use_all_cores() right after your imports.")
    return warnings


def warn_if_long(setup: Setup, steps_taken: int, console: Console) -> None:
    """Says so if the steps that are left would keep a CPU busy for over an hour."""
    if not setup.devices.is_cpu:
        return
    record, steps_left = setup.record, setup.total_steps - steps_taken
    flops = cost.forward_flops(setup.network, record.dataset.image_shape)
    if flops * steps_left * record.images_per_step <= _SURELY_SHORT:
        return
    seconds = rough_seconds(flops * cost.training_passes(setup.components, record)) * steps_left / setup.total_steps
    if seconds > 3600:
        what = "the rest of the run" if steps_taken else "the run"
        console.warn(
            f"On this CPU {what} will take roughly {duration(seconds)}. This one finishes in minutes:\n  "
            + _small_command(setup)
        )


def _small_command(setup: Setup) -> str:
    config = setup.config
    settings = {
        "data": "PATH" if config.data.startswith(FROM_PYTHON) else config.data,
        "bit_depth": config.bit_depth,
        "class_list": config.class_list,
        "class_count": config.class_count,
        "image_size": 32 if max(setup.dataset.image_shape[:2]) > 32 else None,
        "model": "small-cnn",
        "epochs": 2,
        "train_size": min(len(setup.dataset.train), 10_000),
        "test_size": min(setup.test_images, 1000),
    }
    return command("exgrad", "train", *(f"{flag(name)}={value}" for name, value in settings.items() if value))
