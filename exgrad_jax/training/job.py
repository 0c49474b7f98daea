"""A config made ready to run: its data, network and folder, with every check that needs no compilation."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from exgrad_jax.attacks.pgd import PGD
from exgrad_jax.backend.devices import Devices
from exgrad_jax.backend.programs import equations
from exgrad_jax.data.dataset import Dataset
from exgrad_jax.data.extra import Extra, open_extra
from exgrad_jax.method.coefficients import make_domain
from exgrad_jax.models.architectures import make_plan
from exgrad_jax.models.network import Network, is_built_in
from exgrad_jax.training import identity
from exgrad_jax.training.checkpoints import digest, named
from exgrad_jax.training.config import Config
from exgrad_jax.training.console import Screen
from exgrad_jax.training.run import FORMAT_VERSION, Run, check_folder
from exgrad_jax.training.scoring import Scorer
from exgrad_jax.training.step import training_attack
from exgrad_jax.training.trained import FROM_PYTHON, count_tested, network_for, open_dataset


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config  # with its epsilon and precision settled
    record: identity.Record  # its config.json
    dataset: Dataset
    extra: Extra | None
    network: Network
    run: Run
    devices: Devices
    screen: Screen

    @property
    def batch_size(self) -> int:
        return int(self.record["images_per_step"])

    @property
    def steps_per_epoch(self) -> int:
        return len(self.dataset.train) // self.batch_size

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def test_images(self) -> int:
        return count_tested(self.config.test_size, self.dataset)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_gpu_deterministic_ops": True} if self.config.deterministic else {}

    @functools.cached_property
    def scorer(self) -> Scorer:
        config = self.config
        attack = PGD(config.epsilon, steps=config.eval_attack_steps, norm=config.norm)
        # On a CPU smaller batches are no slower, and waste less on the last one's padding.
        size = min(self.batch_size, 64) if self.devices.is_cpu else self.batch_size
        size = min(size, max(len(self.dataset.val), self.test_images))
        return Scorer(self.network, attack, self.devices, size, compiler_options=self.compiler_options)


def prepare(config: Config, model: Any = None, data: Any = None) -> Job:
    """Writes nothing. If the folder holds a run already, it must be this one."""
    config = check_config(_naming_objects(config, model, data))
    devices = Devices()
    dataset = open_dataset(config, data)
    count_tested(config.test_size, dataset)
    training_attack(config).threat.check_shape(dataset.image_shape)
    extra = open_extra(config.extra_data, dataset.image_shape, len(dataset.classes)) if config.extra_data else None

    record = {"format_version": FORMAT_VERSION, **identity.describe(config, dataset, extra), "device": str(devices)}
    network = network_for(record, model)
    if not is_built_in(config.model):
        shapes = named("", jax.eval_shape(network.init))
        record["model_shapes"] = identity.short_hash({name: leaf.shape for name, leaf in shapes.items()})
    if differing := identity.differences(devices.on_primary(lambda: record), record):
        raise ValueError(f"The first host was given another run than this one: {'; '.join(differing)}.")
    run = Run(config.out or identity.default_folder(record, *_likeness(config, network, dataset)))
    stored = devices.on_primary(lambda: stored_record(run))
    if config.precision == "auto":
        record["precision"] = stored["precision"] if stored else "mixed" if devices.has_bfloat16 else "float32"
    # A set smaller than a batch becomes the batch.
    fitting = len(dataset.train) // devices.count * devices.count or len(dataset.train)
    record["images_per_step"] = stored["images_per_step"] if stored else min(config.batch_size, fitting)
    if stored:
        check_same_run(run, stored, record)
        record["dataset"] = stored["dataset"]
    if record["images_per_step"] % devices.count:
        raise ValueError(
            f"A batch of {record['images_per_step']} images cannot be split over {devices.count} devices. "
            f"Choose a --batch-size that is a multiple of {devices.count}."
        )
    settled = dataclasses.replace(Config.from_settings(record), out=run.path)
    return Job(settled, record, dataset, extra, network, run, devices, Screen(not devices.is_primary))


def check_config(config: Config) -> Config:
    """Refuses what can be refused without the data, and spells out the default epsilon."""
    make_domain(config.radius, config.coefficients)
    if is_built_in(config.model):
        make_plan(config.model, (32, 32, 3))
    return dataclasses.replace(config, epsilon=training_attack(config).threat.epsilon)


def stored_record(run: Run) -> identity.Record | None:
    if run.exists():
        return run.record()
    check_folder(run.path)
    for name in ("checkpoints", "metrics.jsonl", "results.json", "curves.png"):
        if (run.path / name).exists():
            raise ValueError(f"{run.path} holds {name} but no config.json, so it is not resumed. Choose another --out.")
    return None


def check_same_run(run: Run, stored: identity.Record, record: identity.Record) -> None:
    if differing := identity.differences(stored, record):
        raise ValueError(f"{run.path} holds another run: {'; '.join(differing)}. Choose another --out.")


def _likeness(config: Config, network: Network, dataset: Dataset) -> list[Any]:
    """A model from Python has no name, so its operations and first weights keep it out of another one's folder."""
    if config.model != FROM_PYTHON:
        return []
    weights = network.init()
    program = jax.make_jaxpr(network.apply)(weights, np.zeros((2, *dataset.image_shape), np.float32))
    return [[equation.primitive.name for equation in equations(program.jaxpr)], digest(named("", weights))]


def _naming_objects(config: Config, model: Any, data: Any) -> Config:
    """The config, with what was passed beside it standing in its model and data."""
    names: dict[str, Any] = {}
    if model is not None:
        names["model"] = model if isinstance(model, str) else FROM_PYTHON
    if data is not None:
        names["data"] = data if isinstance(data, str) or hasattr(data, "__fspath__") else FROM_PYTHON
    if isinstance(data, Dataset) and (config.train_size or config.val_size or config.class_list or config.class_count):
        raise ValueError("A Dataset is used as it is. Give the sizes and classes to load_dataset, not to the config.")
    return dataclasses.replace(config, **names)
