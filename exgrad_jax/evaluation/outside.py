"""A model that was trained elsewhere, with a run folder of its own, so that it is evaluated and reported as any run."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from exgrad_jax.attacks.threat import default_epsilon
from exgrad_jax.backend.devices import Devices
from exgrad_jax.data.classes import read_class_order, some
from exgrad_jax.data.crops import Framing
from exgrad_jax.data.dataset import RULES
from exgrad_jax.data.encoded import files_of
from exgrad_jax.data.fitting import Survey, survey_test_set
from exgrad_jax.data.sources import check_has_no_framing
from exgrad_jax.evaluation.images import EvaluationSet, other_test_set, with_timm_framing
from exgrad_jax.evaluation.trained import Trained, fingerprints, named_weights, network_for, shared_record
from exgrad_jax.imports import TIMM, is_built_in
from exgrad_jax.models.building import WrongClasses, model_name, open_timm
from exgrad_jax.runs.checkpoints import Checkpoint, epoch_name
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.fingerprint import Fingerprint
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import FROM_PYTHON, DataRecord, RunRecord, absolute, installed_versions

_IMAGENET_SIDE, _IMAGENET_RESIZE = 224, 256


@dataclasses.dataclass(frozen=True)
class Outside:
    run: Run
    record: RunRecord
    trained: Trained
    test: EvaluationSet
    fingerprints: dict[str, Fingerprint]

    @classmethod
    def open(
        cls,
        model: Any,
        data: Any,
        test_list: Any,
        model_classes: Any,
        devices: Devices,
        *,
        random: bool = False,
        **settings: Any,
    ) -> "Outside":
        """Writes nothing. `settings` are those of `Config`. A model that the folder holds must be this one.

        With `random`, the model may be random in evaluation mode.
        """
        if model is None or data is None:
            raise ValueError("Name a run folder. Or, for a model that was trained elsewhere, give --model and --data.")
        if isinstance(model, str) and is_built_in(model):
            raise ValueError(
                f"--model={model} names no trained model. Give timm:NAME, or module:factory for a function "
                "that builds the network and loads its weights."
            )
        names = {
            "model": model if isinstance(model, str) else FROM_PYTHON + model_name(model),
            "data": absolute(os.fspath(data)) if isinstance(data, str | os.PathLike) else f"{FROM_PYTHON}object",
        }
        config = Config.from_settings(settings | names)
        survey = survey_test_set(data, config.bit_depth)
        config = _framed(config, survey).updated(
            epsilon=default_epsilon(config.norm) if config.epsilon is None else config.epsilon
        )
        shape = survey.shape_at(config.image_size)
        moments = (0.0,) * shape[2], (1.0,) * shape[2]  # the model normalises for itself
        record = RunRecord(
            config=config,
            classes=_classes(config, survey, model_classes),
            dataset=DataRecord(survey.name, shape, {}, {}, "", *moments, RULES, test_list and absolute(test_list)),
            images_per_step=config.batch_size,
            method_name=names["model"].removeprefix(FROM_PYTHON),
            coefficients=(0, 0, 0),
            versions=installed_versions(),
            device=str(devices),
            outside=True,
        )
        test = other_test_set(record, survey.source, test_list)
        if config.image_size and not settings["image_size"] and not names["model"].startswith(TIMM):
            _check_default_size(test, survey.name)
        try:
            network = network_for(record, model, random=random)
        except WrongClasses as error:
            raise ValueError(f"{error} Name each of its logits, in order, in a file for --model-classes.") from error
        trained = Trained(network, network.fresh_weights(), epoch_name(0))
        sizes, hashes = {"train": 0, "val": 0, "test": len(test.split)}, {"test": test.fingerprint}
        found = fingerprints(network, trained.weights, shape)
        record = dataclasses.replace(
            record,
            dataset=dataclasses.replace(record.dataset, images=sizes, fingerprint=hashes, content=test.content),
            fingerprints={"model": found["logits"]},
            init_weights=trained.digest,
        )
        run = Run(config.out or Path("runs", record.folder_name))
        if devices.on_primary(run.exists):
            record = _checked(run, shared_record(run, devices), record)
        return cls(run, record, trained, test, found)

    def store(self) -> None:
        """The caller holds the run's lock."""
        if self.run.exists():
            _checked(self.run, self.run.record(), self.record)
        else:
            self.run.check_unused()
        self.run.write_record(self.record)
        checkpoints, known_by = self.run.checkpoints(), {name: vars(one) for name, one in self.fingerprints.items()}
        checkpoints.save(Checkpoint(named_weights(self.trained.weights), [], [], 0.0, known_by), Config.select)
        checkpoints.wait()


def _framed(config: Config, survey: Survey) -> Config:
    """Image files are resized and cropped as the model's settings say, or else as is usual for ImageNet."""
    if not survey.has_files:
        check_has_no_framing(survey.name, Framing.of(config.resize, config.interpolation))
        return config
    if str(config.model).startswith(TIMM):
        return with_timm_framing(config)
    side = config.image_size or (None if survey.shape else _IMAGENET_SIDE)
    if side is None:
        return config
    return config.updated(
        image_size=side, resize=config.resize or (_IMAGENET_RESIZE if side == _IMAGENET_SIDE else side)
    )


def _check_default_size(test: EvaluationSet, name: str) -> None:
    """Many networks run at any size, so a wrong one would only lower their accuracy."""
    typical = int(np.median(files_of(test.split).facts["shape"][:, :2].min(1)))
    if typical < _IMAGENET_SIDE / 2:
        raise ValueError(
            f"The files in {name} have a side of about {typical} pixels, far below the default of {_IMAGENET_SIDE}. "
            "Give the size that the model takes, with --image-size."
        )


def _classes(config: Config, survey: Survey, model_classes: Any) -> tuple[str, ...]:
    """The name of each of the model's logits."""
    given = read_class_order(model_classes) if model_classes else None
    if not str(config.model).startswith(TIMM):
        if given and not survey.fits(given):
            raise ValueError(f"--model-classes names {some(given)}, but {survey.name} has {some(survey.classes)}.")
        return given or survey.classes
    source = open_timm(config.model)
    classes = given or source.class_names or survey.classes
    # Names that the user gave are matched when the images are read, with an error that names the class at fault.
    if len(classes) != source.class_count or not (given or survey.fits(classes)):
        raise ValueError(
            f"{config.model} has {source.class_count:,} classes, which are not those of "
            f"{model_classes or survey.name}: {some(given or survey.classes)}. If they are only named otherwise, list "
            "them with --model-classes. To give it new ones, use exgrad train --recipe=finetune."
        )
    return classes


def _checked(run: Run, stored: RunRecord, given: RunRecord) -> RunRecord:
    """The stored record, with any new name. As for a trained run, another threat adds to the folder."""
    if not stored.outside:
        raise ValueError(f"{run.path} holds a training run. Choose another --out.")
    same_threat = given.with_config(norm=stored.config.norm, epsilon=stored.config.epsilon)
    is_reordered = stored.classes != given.classes
    if differing := ["its logits stand for other classes"] if is_reordered else stored.differences(same_threat):
        raise ValueError(f"{run.path} holds another model or data: {'; '.join(differing)}. Choose another --out.")
    return stored.with_config(name=given.config.name or stored.config.name)
