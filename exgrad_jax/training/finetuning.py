"""`--init`: starting from another run's weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.evaluation.images import stored_training_hashes
from exgrad_jax.evaluation.trained import fixed_images, named_weights, regrouped, stored_weights
from exgrad_jax.imports import is_built_in, is_known
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.runs.checkpoints import digest
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import RunRecord
from exgrad_jax.training import freezing
from exgrad_jax.training.hooks import shaken


@dataclasses.dataclass(frozen=True)
class Source:
    """The run that --init names."""

    record: RunRecord
    arrays: dict[str, np.ndarray]  # the weights of its best checkpoint
    training_hashes: np.ndarray

    @classmethod
    def open(cls, folder: str) -> "Source":
        run = Run(folder)
        return cls(run.record(), stored_weights(run.checkpoint("best")), stored_training_hashes(run))

    @property
    def digest(self) -> str:
        return digest(self.arrays)

    def weights_for(self, network: Network, record: RunRecord) -> Weights:
        """The source's weights, with the network's own in its last layer if the classes differ."""
        fresh = network.fresh_weights()
        head = set() if record.classes == self.record.classes else _head(network, fresh, record)
        trained = named_weights(Weights(freezing.trainable(fresh.params, record.config.freeze), None))
        if head and not head & trained.keys():
            raise ValueError(
                f"--freeze={record.config.freeze} matches the last layer, which is new and random because the classes "
                "differ from those of --init. Leave it out of the pattern."
            )
        wanted = named_weights(fresh)
        stored = regrouped(self.arrays, wanted, network)
        verb = "evaluated" if self.record.outside else "trained"
        for name in sorted((wanted.keys() | stored.keys()) - head):
            here, there = (arrays[name].shape if name in arrays else "missing" for arrays in (wanted, stored))
            if here != there:
                raise ValueError(
                    f"--init={record.config.init} {verb} {self.record.model} on images of shape "
                    f"{self.record.dataset.image_shape}, and its weights do not fit: {name} is {there} there and "
                    f"{here} here."
                )
        leaves = [own if name in head else stored[name].astype(own.dtype) for name, own in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


def with_model_of(source: RunRecord, config: Config) -> Config:
    """A config that names no model or activation takes those of its --init."""
    if config.model is None and not is_known(source.model):
        raise ValueError(
            f"--init={config.init} holds {source.model}, and a run folder never imports code by itself. Name the "
            "model again, with --model or model=..."
        )
    model = config.model or source.model
    activation = source.config.activation if is_built_in(model) else None
    return config.updated(model=model, activation=config.activation or activation)


def _head(network: Network, weights: Weights, record: RunRecord) -> set[str]:
    """The last layer's weights, whatever their names: those in which one slice alone affects the first logit."""
    images, classes = fixed_images(record.dataset.image_shape), len(record.classes)

    def first_logit(params: Any) -> jax.Array:
        return network.apply(weights._replace(params=params), jnp.asarray(images))[0][:, 0].sum()

    gradients = named_weights(Weights(jax.device_get(jax.jit(jax.grad(first_logit))(shaken(weights.params))), None))
    return {
        name
        for name, gradient in gradients.items()
        for axis in np.flatnonzero(np.array(gradient.shape) == classes)
        if np.moveaxis(gradient, axis, 0)[0].any() and not np.moveaxis(gradient, axis, 0)[1:].any()
    }
