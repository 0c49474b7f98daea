"""The model that --transfer-from names: the attack is on it, and the evaluated model only judges the images."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from exgrad_jax.backend.devices import Devices
from exgrad_jax.data.classes import some
from exgrad_jax.evaluation.trained import Trained, open_trained, shared_record
from exgrad_jax.imports import is_known
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import RunRecord


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    trained: Trained
    order: np.ndarray  # which of its logits stands for each class of the evaluated model

    @classmethod
    def open(cls, run: Run, model: Any, target: RunRecord, devices: Devices) -> "Source":
        record = shared_record(run, devices)
        if model is None and not is_known(record.model):
            raise ValueError(
                f"{run.path} has a model that is not built in, and a run folder never imports code by itself. If you "
                "trust it, name it with --transfer-model=module:factory."
            )
        if (shape := record.dataset.image_shape) != target.dataset.image_shape:
            raise ValueError(
                f"--transfer-from={run.path} takes images of {shape}, and this model {target.dataset.image_shape}."
            )
        places = {name: place for place, name in enumerate(record.classes)}
        if missing := [name for name in target.classes if name not in places]:
            raise ValueError(f"--transfer-from={run.path} has no logit for {some(missing)}.")
        order = np.array([places[name] for name in target.classes])
        try:
            trained = open_trained(run, "best", model, hosts=devices)
        except ValueError as error:
            raise ValueError(f"--transfer-from={run.path} cannot be opened (see --transfer-model). {error}") from error
        return cls(record.config.name or run.path.resolve().name, trained, order)

    @property
    def attack(self) -> str:
        """The name under which its verdicts are kept."""
        return f"transfer.{self.trained.digest}"

    def logits_fn(self, device: Any) -> Callable[[Any], Any]:
        logits_fn = self.trained.logits_fn(device)
        return lambda images: logits_fn(images)[:, self.order]
