"""How many images to attack at a time on this hardware."""

import math
import numbers
import os

import jax

from exgrad_jax.backend.convolutions.chunks import chunk_size

_MOST_LANES = 8  # Each holds a batch in memory, and they share Python's interpreter lock.


def attack_batches(batch_size: int | None, count: int, image_shape: tuple[int, ...]) -> tuple[int, int]:
    """For an evaluation of `count` images: how many batches run side by side (the lanes), and the size of each.

    Together they hold `batch_size` images at most.
    """
    if batch_size is not None and (not isinstance(batch_size, numbers.Integral) or batch_size < 1):
        raise ValueError(f"batch_size={batch_size!r} must be a whole number, 1 or more. None picks one for the device.")
    # A core is fastest while its batch fits the cache; an accelerator needs enough work to hide each launch.
    on_cpu = jax.default_backend() == "cpu"
    pixels, least, most = (2**15, 2, 64) if on_cpu else (2**18, 32, 1024)
    ideal = min(max(pixels // math.prod(image_shape[:2]), least), most)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    lanes = min(cores, _MOST_LANES) if on_cpu else 1
    total = min(int(batch_size or lanes * ideal), count)
    lanes = min(lanes, max(total // ideal, 1))
    return lanes, total // lanes


def attack_chunk(largest_activation: int, largest_weight: int, images: int) -> int:
    """How many of a training batch's `images` to attack at a time, so that a CPU works within its cache.

    Sizes are in floats, the activation's for one image. The model must treat each image independently of the others.
    """
    if jax.default_backend() != "cpu":
        return images
    return chunk_size(largest_activation, largest_weight, images)
