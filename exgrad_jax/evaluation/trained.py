"""A run's trained model, opened from its folder."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.backend import programs
from exgrad_jax.backend.devices import Devices
from exgrad_jax.imports import is_built_in, is_known
from exgrad_jax.models.building import make_network
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.runs.checkpoints import Checkpoint, digest, named
from exgrad_jax.runs.fingerprint import FLOAT32_ROUNDING, Fingerprint, jitter, noise
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import FROM_PYTHON, RunRecord

_GRADIENT_TOLERANCE = 0.2  # Rounding can flip a ReLU, which moves a gradient far more than it moves the logits.
_ADVICE = {
    "logits": "Give the model as it was then.",
    "gradients": "To attack it with these, as in BPDA, use autoattack(load_model(run, model=...), ...) in Python.",
}


@dataclasses.dataclass(frozen=True)
class Trained:
    network: Network
    weights: Weights  # in NumPy
    checkpoint: str  # the name of its folder
    stored_digest: str | None = None  # of the weights as the checkpoint groups them, which freezing does not change

    @property
    def digest(self) -> str:
        return self.stored_digest or digest(named_weights(self.weights))

    def logits_fn(self, device: Any = None) -> Callable[[Any], jax.Array]:
        weights = jax.device_put(self.weights, device)
        return lambda images: self.network.logits(weights, images)


def load_model(run_dir: str | os.PathLike[str], *, checkpoint: str = "best", model: Any = None) -> Callable[..., Any]:
    """A run's classifier, as a function from NHWC images in [0, 1] to logits, in inference mode.

    Args:
        checkpoint: "best" or "last".
        model: For a run of your own model, that model again: a run folder never imports code by itself.
    """
    run = Run(run_dir)
    logits_fn, shape = open_trained(run, checkpoint, model, ["logits"]).logits_fn(), run.record().dataset.image_shape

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


def open_trained(
    run: Run,
    which: str = "best",
    model: Any = None,
    compared: Iterable[str] = _ADVICE,
    hosts: Devices | None = None,
    *,
    random: bool = False,
) -> Trained:
    """Refuses a `model` that does not compute, with the checkpoint's weights, what the run's own did.

    With `hosts`, the first of them reads the folder for all. With `random`, the model may be random in evaluation mode.
    """
    record = shared_record(run, hosts) if hosts else run.record()
    verb = "evaluated" if record.outside else "trained"
    if model is None and not is_known(record.model):
        hint = "module:factory" if record.model.startswith(FROM_PYTHON) else record.model
        raise ValueError(
            f"{run.path} {verb} a model that is not built in, and a run folder never imports code by itself. "
            f"If you trust it, name it again: --model={hint}, or model=... in Python."
        )
    is_named_again = record.outside and model is not None
    network = network_for(record, model, pretrained=is_named_again, random=random)
    shape = record.dataset.image_shape

    def load() -> tuple[Weights, tuple[str, str, dict[str, Any]]]:
        checkpoint = run.checkpoint(which)
        stored = stored_weights(checkpoint)
        fresh = named_weights(network.fresh_weights()) if is_named_again else None
        if fresh is not None and digest(regrouped(fresh, stored, network)) != digest(stored):
            raise ValueError(
                f"{run.path} holds the evaluation of {record.model}, and this model has other weights. To evaluate it, "
                "leave out the run folder and give --data and a new --out."
            )
        return restore_weights(checkpoint, network), (checkpoint.name, digest(stored), checkpoint.fingerprints or {})

    weights, about = hosts.from_primary(jax.eval_shape(network.init), load) if hosts else load()
    checkpoint, stored_digest, known_by = about
    expected = {name: Fingerprint(**parts) for name, parts in known_by.items()}
    if model is not None and is_built_in(record.model):
        expected = fingerprints(network_for(record), weights, shape)
    found = fingerprints(network, weights, shape) if expected else {}
    for name in compared:
        if expected and not expected[name].matches(found[name]):
            raise ValueError(
                f"This is not the model that the run {verb}, {record.model}: with the weights of {run.path} it gives "
                f"other {name}. {_ADVICE[name]}"
            )
    return Trained(network, weights, checkpoint, stored_digest)


def shared_record(run: Run, hosts: Devices) -> RunRecord:
    return RunRecord.from_json(hosts.on_primary(lambda: run.record().to_json()))


def network_for(record: RunRecord, model: Any = None, **options: bool) -> Network:
    """`options` are those of `make_network`."""
    config, data = record.config, record.dataset
    model = record.model if model is None else model
    return make_network(
        model, len(record.classes), data.image_shape, data.moments, config.seed, str(config.activation), **options
    )


def named_weights(weights: Weights) -> dict[str, Any]:
    return named("params", weights.params) | named("statistics", weights.statistics)


def stored_weights(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """A checkpoint's `named_weights`, without the optimizer's state."""
    return {name: array for name, array in checkpoint.arrays.items() if name.startswith(("params.", "statistics."))}


def regrouped(arrays: dict[str, Any], like: Iterable[str], network: Network) -> dict[str, Any]:
    """`named_weights`, each in the group that it has among the names in `like`.

    A PyTorch weight is in "params" if it needs a gradient, and else in "statistics". That changes nothing that the
    module computes, so the weight is looked up by its name in the state dict alone.
    """
    if not network.state_dict:
        return arrays
    by_state_name = {name.partition(".")[2]: name for name in like}
    return {by_state_name.get(name.partition(".")[2], name): array for name, array in arrays.items()}


def restore_weights(checkpoint: Checkpoint, network: Network) -> Weights:
    like = jax.eval_shape(network.init)
    checkpoint = checkpoint._replace(arrays=regrouped(stored_weights(checkpoint), named_weights(like), network))
    return Weights(checkpoint.restore("params", like.params), checkpoint.restore("statistics", like.statistics))


def fixed_images(image_shape: tuple[int, ...]) -> np.ndarray:
    """Four images to fingerprint a model on. Each has a slope under its noise, so that flipping it changes it."""
    slopes = np.stack(np.meshgrid(*(np.linspace(-1, 1, side) for side in image_shape), indexing="ij"), -1)
    tilted = np.moveaxis(slopes @ noise((3, 4), seed=1), -1, 0)
    return (0.5 + 0.45 * np.tanh(0.7 * (tilted + noise(tilted.shape, seed=2)))).astype(np.float32)


@jax.default_matmul_precision("highest")
def fingerprints(network: Network, weights: Weights, image_shape: tuple[int, ...]) -> dict[str, Fingerprint]:
    """Of the model's logits, and of the gradient that an attack gets."""
    images = fixed_images(image_shape)
    amount = rounding(network, weights, images)
    run = functools.cache(lambda amount: network.logits_and_gradient(weights, jitter(images, amount)))
    return {
        "logits": Fingerprint.measure(lambda amount: [run(amount)[:1]], amount),
        "gradients": Fingerprint.measure(lambda amount: [run(amount)[1:]], amount, least=_GRADIENT_TOLERANCE),
    }


def rounding(network: Network, weights: Weights, images: np.ndarray) -> float:
    """The relative error of one of the model's operations. It is large if the model itself asks for 16 bits."""
    program = network.logits.trace(weights, images).jaxpr.jaxpr
    return 2**-9 if programs.short_float(program) or programs.coarse_product(program) else FLOAT32_ROUNDING
