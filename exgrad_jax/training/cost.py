"""The work of a run, counted in forward passes: an input gradient costs two, and a parameter gradient three."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.attacks.checks import TARGETS
from exgrad_jax.backend.programs import product_flops
from exgrad_jax.method.coefficients import make_domain
from exgrad_jax.models.network import Network
from exgrad_jax.training.config import Config

_FEWEST_APGD_IMAGES = 10


def passes_per_step(config: Config) -> int:
    domain = make_domain(config.radius, config.coefficients)
    clean, _, awp = domain.used
    candidates = 3 * clean + (6 if config.is_trades else 3) * (1 + (awp or config.match_norm))
    adjoint = config.response == "adjoint" or config.precision == "bfloat16"
    responses = 0 if not domain.free else 2 if adjoint else 1 + sum(domain.used)
    return 2 * config.attack_steps + config.is_trades + candidates + responses + bool(config.ema)


def training_passes(config: Config, images_per_epoch: int) -> int:
    """Of single images, over the whole run."""
    return config.epochs * images_per_epoch * passes_per_step(config)


def apgd_images(config: Config, train_images: int, classes: int, test_images: int) -> int:
    """How many test images both APGDs can attack for about a tenth of the training's work.

    It takes ExGrad's work whatever the method, so that the runs of a comparison share their images.
    """
    training = config.epochs * train_images * (2 * config.attack_steps + 13)
    per_image = 101 * (1 + min(TARGETS, classes - 1))  # gradients, for the half or so of the images that hold out
    return min(max(training // (10 * per_image), _FEWEST_APGD_IMAGES), test_images)


def forward_flops(network: Network, image_shape: tuple[int, ...]) -> int:
    """For one image, with direct convolutions."""
    with jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(network.apply)(jax.eval_shape(network.init), jnp.zeros((1, *image_shape)))
    return product_flops(program.jaxpr)


def rough_seconds(flops: float) -> float:
    """The time that this much work takes on one device, if it goes at two thirds of the speed of a matrix product."""
    return flops / (_usual_rate() * 2 / 3)


def product_rate(dtype: Any = np.float32) -> float:
    """The FLOP/s of a large matrix product on one device: the most that a convolution could reach."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrix, times = jnp.asarray(np.ones((side, side), dtype)), []
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


_usual_rate = functools.cache(product_rate)
