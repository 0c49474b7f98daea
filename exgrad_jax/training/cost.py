"""The work of a run, counted in forward passes: an input gradient costs two, and a weight gradient three."""

import bisect
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from exgrad_jax.attacks import screen
from exgrad_jax.attacks.budget import STANDARD
from exgrad_jax.attacks.quick import audit_size
from exgrad_jax.backend import as_written
from exgrad_jax.backend.programs import product_flops
from exgrad_jax.models.network import Network, Weights
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.record import RunRecord
from exgrad_jax.training.components import Components
from exgrad_jax.training.step import TrainStep

_FEWEST_TESTED = 10
_WIDTH = 2**15  # of a layer that is only traced; beside it, the products of a loss or an attack count for nothing


def passes_per_step(components: Components, image_shape: tuple[int, ...] = (32, 32, 3), classes: int = 10) -> int:
    """Counted from the step's program. The number does not depend on the model, so a one-layer one stands in."""

    def apply(weights: Weights, images: jax.Array, key: jax.Array | None = None, dtype: Any = None) -> Any:
        scale, kernel = weights.params
        features = (images.mean((1, 2, 3))[:, None] * scale[None]).astype(dtype or jnp.float32)
        outputs = (features @ kernel.astype(features.dtype)).astype(jnp.float32)
        return outputs[:, jnp.arange(classes) % _WIDTH], outputs.mean()

    network = Network(lambda: Weights((jnp.ones(_WIDTH), jnp.ones((_WIDTH, _WIDTH))), jnp.zeros(())), apply)
    config = components.config.updated(freeze=None)
    components = dataclasses.replace(components, config=config, optimizer=optax.sgd)
    flops = step_flops(components, network, (config.batch_size, *image_shape))
    return round(flops / (config.batch_size * forward_flops(network, image_shape)))


def step_flops(components: Components, network: Network, batch_shape: tuple[int, ...]) -> int:
    """Of the convolutions and matrix products in one step's program, with direct convolutions."""
    step = TrainStep(components, network, 1)
    state = jax.eval_shape(lambda: step.init(network.init()))
    pixels, labels = jax.ShapeDtypeStruct(batch_shape, jnp.uint8), jnp.zeros(batch_shape[0], jnp.int32)
    with as_written(True):
        return product_flops(jax.make_jaxpr(step.step)(state, pixels, labels).jaxpr)


def training_passes(components: Components, record: RunRecord) -> int:
    """Of single images, over the whole run."""
    images = record.config.epochs * record.steps_per_epoch * record.images_per_step
    return images * passes_per_step(components, record.dataset.image_shape, len(record.classes))


def quick_images(config: Config, train_images: int, classes: int, test_images: int) -> int:
    """How many test images the quick evaluation can take for about a tenth of the training's work.

    It takes ExGrad's work whatever the method, so that the runs of a comparison share their images.
    """
    training = config.epochs * train_images * (2 * config.gradient_steps + 13)
    fitting = bisect.bisect(range(1, test_images + 1), training / 10, key=lambda images: quick_passes(images, classes))
    return min(max(fitting, _FEWEST_TESTED), test_images)


def quick_passes(images: int, classes: int) -> int:
    """Roughly: half of the images hold out, and a tenth of those are close."""
    targets, survivors = min(STANDARD.targets, classes - 1), images // 2
    apgds = 2 * (STANDARD.apgd_steps + 1) * (1 + targets)
    autoattack = apgds + 3 * STANDARD.fab_steps * targets + STANDARD.square_queries
    return survivors * (targets * (2 * screen.STEPS + 1) + apgds // 10) + audit_size(survivors) * autoattack


def forward_flops(network: Network, image_shape: tuple[int, ...]) -> int:
    """For one image, with direct convolutions."""
    with as_written(True):
        program = jax.make_jaxpr(network.apply)(jax.eval_shape(network.init), jnp.zeros((1, *image_shape)))
    return product_flops(program.jaxpr)
