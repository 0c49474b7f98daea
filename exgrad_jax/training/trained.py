"""A run's model and data, opened from its folder."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from exgrad_jax.data.dataset import Dataset
from exgrad_jax.data.sources import load_dataset
from exgrad_jax.models.architectures import Moments
from exgrad_jax.models.network import Network, Weights, is_built_in, make_network
from exgrad_jax.training.checkpoints import Checkpoint, Checkpoints, digest, named
from exgrad_jax.training.config import Config
from exgrad_jax.training.identity import Record
from exgrad_jax.training.run import Run

FROM_PYTHON = "python:object"  # stands in config.json for a model or data that was passed to train()


@dataclasses.dataclass(frozen=True)
class Trained:
    network: Network
    weights: Weights  # in NumPy
    checkpoint: str  # the name of its folder

    @property
    def digest(self) -> str:
        return digest(named("params", self.weights.params) | named("statistics", self.weights.statistics))

    def logits_fn(self, device: Any = None) -> Callable[[Any], jax.Array]:
        weights = jax.device_put(self.weights, device)
        apply = jax.jit(lambda weights, images: self.network.apply(weights, images)[0])
        return lambda images: apply(weights, images)


def load_model(run_dir: str | os.PathLike[str], *, checkpoint: str = "best", model: Any = None) -> Callable[..., Any]:
    """A run's classifier, as a function from NHWC images in [0, 1] to logits, in inference mode.

    Args:
        checkpoint: "best" or "last".
        model: For a run of your own model, that model again: a run folder never imports code by itself.
    """
    run = Run(run_dir)
    logits_fn = open_trained(run, checkpoint, model).logits_fn()
    shape, _ = input_form(run.record())

    def checked(images: Any) -> jax.Array:
        images = jnp.asarray(images)
        if images.shape[1:] != shape or not jnp.issubdtype(images.dtype, jnp.floating):
            raise ValueError(
                f"images are {images.dtype} of shape {images.shape}, but this model takes floats in [0, 1] of shape "
                f"(batch, {', '.join(map(str, shape))})."
            )
        # The plain convolutions, unless the caller has chosen: exact, and open to every JAX transformation.
        with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
            return logits_fn(images)

    return checked


def open_trained(run: Run, which: str = "best", model: Any = None) -> Trained:
    record = run.record()
    if model is None and not is_built_in(record["model"]):
        hint = "module:factory" if record["model"] == FROM_PYTHON else record["model"]
        raise ValueError(
            f"{run.path} trained a model that is not built in, and a run folder never imports code by itself. "
            f"If you trust it, name it again: --model={hint}, or model=... in Python."
        )
    network = network_for(record, model)
    checkpoint = open_checkpoint(run, which)
    return Trained(network, restore_weights(checkpoint, network), checkpoint.name)


def open_checkpoint(run: Run, which: str) -> Checkpoint:
    if which not in ("best", "last"):
        raise ValueError(f"checkpoint={which!r} must be 'best' or 'last'.")
    checkpoints = Checkpoints(run.path / "checkpoints", run.record()["select"])
    names = checkpoints.names()
    if which == "last":
        name = names[-1] if names else None
    elif run.is_finished():
        name = run.results()["checkpoint"]
    else:
        name = checkpoints.best(checkpoints.load(names[-1]).history) if names else None
    if name not in names:
        raise FileNotFoundError(f"{run.path} has no {which} checkpoint{f': {name} is missing' if name else ' yet'}.")
    return checkpoints.load(name)


def network_for(record: Record, model: Any = None) -> Network:
    model = record["model"] if model is None else model
    return make_network(
        model, len(record["classes"]), *input_form(record), record["seed"], Config.from_settings(record).activation
    )


def input_form(record: Record) -> tuple[tuple[int, ...], Moments]:
    """The shape of a run's images, and the moments that its built-in model normalises them with."""
    data = record["dataset"]
    return tuple(data["image_shape"]), (tuple(data["mean"]), tuple(data["deviation"]))


def restore_weights(checkpoint: Checkpoint, network: Network) -> Weights:
    like = jax.eval_shape(network.init)
    return Weights(checkpoint.restore("params", like.params), checkpoint.restore("statistics", like.statistics))


def open_dataset(config: Config, data: Dataset | Mapping[str, Any] | str | os.PathLike[str] | None = None) -> Dataset:
    """The data of a config, or `data` in its place, with the whole test set: a smaller one is its beginning."""
    if isinstance(data, Dataset):
        return data
    if data is None and config.data == FROM_PYTHON:
        raise ValueError("This run's data was passed from Python. Give it again: --data=PATH, or data=... in Python.")
    return load_dataset(
        config.data if data is None else data,  # type: ignore[arg-type]
        train_size=config.train_size,
        val_size=config.val_size,
        image_size=config.image_size,
        class_list=config.class_list,
        class_count=None if config.class_list else config.class_count,
    )


def count_tested(test_size: int | None, dataset: Dataset) -> int:
    if test_size is not None and not 1 <= test_size <= len(dataset.test):
        raise ValueError(f"--test-size={test_size} must be from 1 to {len(dataset.test):,}, the size of the test set.")
    return test_size or len(dataset.test)
