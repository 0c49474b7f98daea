"""Makes a config ready to run: its data, network, record and folder, with every check that can come before the step."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from exgrad_jax.backend.devices import Devices
from exgrad_jax.data.dataset import RULES, Dataset
from exgrad_jax.data.extra import Extra, open_extra
from exgrad_jax.evaluation.images import EvaluationSet, as_floats, open_dataset, training_hashes, with_timm_framing
from exgrad_jax.evaluation.trained import network_for
from exgrad_jax.imports import TIMM, is_built_in
from exgrad_jax.method.coefficients import make_domain
from exgrad_jax.models.architectures import make_plan
from exgrad_jax.models.building import model_name
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.runs.checkpoints import named
from exgrad_jax.runs.config import OF_IMAGES, PATHS, Config, check_used
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import FROM_PYTHON, DataRecord, RunRecord, absolute, installed_versions, short_hash
from exgrad_jax.training import finetuning, freezing, hooks, resuming
from exgrad_jax.training.adversary import make_pgd
from exgrad_jax.training.components import Components, assemble

_OF_DATA = ("data", "train_size", "val_size", *OF_IMAGES, "class_list", "class_count", "init")


@dataclasses.dataclass(frozen=True)
class Setup:
    run: Run
    record: RunRecord
    components: Components
    dataset: Dataset
    extra: Extra | None
    network: Network
    initial_weights: Weights | None  # those of --init
    devices: Devices
    source: finetuning.Source | None
    given: Config | None = None  # before its defaults were filled in

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.record.steps_per_epoch

    @functools.cached_property
    def test(self) -> EvaluationSet:
        return EvaluationSet.of(self.dataset)

    @functools.cached_property
    def training_hashes(self) -> np.ndarray:
        """Of every image that the model has learnt from, in the run that --init names too."""
        own = training_hashes(self.dataset, self.extra)
        return np.union1d(own, self.source.training_hashes) if self.source else own

    @property
    def test_images(self) -> int:
        return len(self.test.sample(self.config.test_size))


def prepare(given: Config, parent: Path = Path("runs"), datasets: dict | None = None, **objects: Any) -> Setup:
    """Writes nothing. If the run's folder holds a run already, it must be this one.

    Args:
        parent: Where the run's folder is, unless the config names it.
        datasets: A cache, for a caller that prepares many runs.
        objects: A `model`, `data`, `method`, `optimizer` or `attack` in place of the config's.
    """
    config, objects = _naming_objects(given, objects)
    devices, source, datasets = Devices(), None, {} if datasets is None else datasets
    stored = resuming.shared_record(Run(config.out), devices) if config.out else None
    if config.init and stored and stored.config.init and not Run(config.init).exists():
        # A run that has begun can go on after the run that it started from was deleted.
        config = finetuning.with_model_of(stored, config)
    elif config.init:
        source = finetuning.Source.open(config.init)
        config = finetuning.with_model_of(source.record, config)
    components = check_components(config, *map(objects.get, ("method", "optimizer", "attack")))

    @functools.cache
    def set_up(rules: int) -> Setup:
        own, data = components.config, objects.get("data")
        dataset = _open_data(own, data, source, rules, datasets)
        if str(own.model).startswith(TIMM) and dataset.train.pixels is None and not isinstance(data, Dataset):
            dataset = _open_data(own := with_timm_framing(own), data, source, rules, datasets)
        return _describe(
            dataclasses.replace(components, config=own), dataset, source, stored, objects.get("model"), devices
        )

    setup = set_up(stored.dataset.rules if stored else RULES)
    if differing := RunRecord.from_json(devices.on_primary(setup.record.to_json)).differences(setup.record):
        raise ValueError(f"The first host was given another run than this one: {'; '.join(differing)}.")
    run = setup.run if config.out else resuming.find_folder(parent, setup.record, lambda n: set_up(n).record, devices)
    if stored := resuming.shared_record(run, devices):
        setup = set_up(stored.dataset.rules)
    record = resuming.settled(setup.record.with_config(out=run.path), stored, devices)
    if stored:
        resuming.check_same_run(run, stored, record)
    if record.images_per_step % devices.count:
        parts = f"{devices.count} {'hosts' if devices.is_cpu else 'devices'}"
        raise ValueError(
            f"A batch of {record.images_per_step} images cannot be split over {parts}. "
            f"Choose a --batch-size that is a multiple of {devices.count}."
        )
    components = dataclasses.replace(components, config=record.config)
    return dataclasses.replace(setup, run=run, record=record, components=components, given=config)


def check_components(config: Config, *objects: Any) -> Components:
    """Refuses all that can be refused without the data."""
    components = assemble(config, *objects)
    check_used(vars(config), [components.config])
    make_domain(components.config.radius or 0, components.method.coefficients)
    make_pgd(components)
    if is_built_in(model := str(components.config.model)):
        make_plan(model, (32, 32, 3))
    return components


def _naming_objects(config: Config, objects: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The config, with a name for each thing that was passed beside it, and those of them that are not names."""
    names = {name: value for name, value in objects.items() if isinstance(value, str | os.PathLike)}
    objects = {name: value for name, value in objects.items() if value is not None and name not in names}
    for name, value in objects.items():
        own = {"data": "object", "method": getattr(value, "name", "object")}.get(name) or model_name(value)
        names[name] = f"{FROM_PYTHON}{own}"
    choices = (config.train_size, config.val_size, config.image_size, config.class_list, config.class_count)
    if isinstance(objects.get("data"), Dataset) and any((*choices, config.resize, config.interpolation)):
        raise ValueError("A Dataset is used as it is. Give the sizes and classes to load_dataset, not to the config.")
    return config.updated(**names), objects


def _open_data(config: Config, data: Any, source: finetuning.Source | None, rules: int, cache: dict) -> Dataset:
    key = (rules, *(getattr(config, name) for name in _OF_DATA))
    if key not in cache:
        cache.clear()
        dataset = open_dataset(config, data, rules=rules)
        # The classes of --init in another order are numbered as they were there, so that its last layer still fits.
        if source and dataset.classes != source.record.classes and set(dataset.classes) == set(source.record.classes):
            dataset = open_dataset(config, data, source.record.classes, rules)
        cache[key] = dataset
    return cache[key]


def _describe(
    components: Components,
    dataset: Dataset,
    source: finetuning.Source | None,
    stored: RunRecord | None,
    model: Any,
    devices: Devices,
) -> Setup:
    """The set-up of a new run."""
    config, shape = components.config, dataset.image_shape
    EvaluationSet.of(dataset).sample(config.test_size)
    make_pgd(components).threat.check_shape(shape)
    extra = None
    if config.extra_data:
        extra = open_extra(config.extra_data, shape, dataset.classes, dataset.rules, config.bit_depth)
    sizes = {"train": len(dataset.train), "val": len(dataset.val), "test": len(dataset.test)}
    hashes = dataset.fingerprint() | ({"extra": extra.fingerprint} if extra else {})
    mean, deviation = source.record.dataset.moments if source else dataset.channel_moments()
    record = RunRecord(
        config=config.updated(**{name: absolute(path) for name in PATHS if (path := getattr(config, name))}),
        classes=dataset.classes,
        dataset=DataRecord(dataset.name, shape, sizes, hashes, dataset.split_rule, mean, deviation, dataset.rules),
        # A training set that is smaller than a batch becomes the batch.
        images_per_step=min(config.batch_size, sizes["train"] // devices.count * devices.count or sizes["train"]),
        method_name=components.method.name,
        coefficients=components.method.coefficients,
        versions=installed_versions(),
        device=str(devices),
        init_weights=source.digest if source else stored.init_weights if stored and config.init else None,
    )
    if stored and stored.dataset.image_shape == shape:  # a resumed run keeps its normalisation
        data = dataclasses.replace(record.dataset, mean=stored.dataset.mean, deviation=stored.dataset.deviation)
        record = dataclasses.replace(record, dataset=data)
    if source and source.record.dataset.image_shape[2] != shape[2]:
        raise ValueError(f"--init={config.init} took images of shape {source.record.dataset.image_shape}, not {shape}.")
    network = network_for(record, model)
    record = _with_fingerprints(record, components, dataset, network, model)
    weights = source.weights_for(network, record) if source else None
    return Setup(Run(config.out or "."), record, components, dataset, extra, network, weights, devices, source)


def _with_fingerprints(
    record: RunRecord, components: Components, dataset: Dataset, network: Network, model: Any
) -> RunRecord:
    config, like, found = record.config, jax.eval_shape(network.init), {}
    freezing.frozen_names(like.params, config.freeze)
    if not is_built_in(record.model):
        build = functools.partial(network_for, record.with_config(seed=0), model, checked=False)
        twins = network if config.seed == 0 else build(), build()
        found, untrained = hooks.model_fingerprints(*twins, dataset.image_shape, record.model.startswith(FROM_PYTHON))
        shapes = short_hash({name: leaf.shape for name, leaf in named("", like).items()})
        record = dataclasses.replace(record, model_shapes=shapes, untrained=untrained)
    if not is_built_in(config.method):
        found["method"] = hooks.method_fingerprint(components, config.batch_size, len(record.classes))
    if not is_built_in(config.optimizer):
        found["optimizer"] = hooks.optimizer_fingerprint(components, freezing.trainable(like.params, config.freeze))
    if not is_built_in(config.attack):
        examples = dataset.train.images(np.arange(config.batch_size) % len(dataset.train))
        found["attack"] = hooks.attack_fingerprint(components, as_floats(examples))
    return dataclasses.replace(record, fingerprints=found)
