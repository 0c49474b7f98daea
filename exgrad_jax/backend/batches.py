"""How many images to attack at a time on this hardware."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax

from exgrad_jax.backend import processor
from exgrad_jax.backend.chunks import share_by_chunks
from exgrad_jax.backend.cores import COMPILER_OPTIONS, usable_cores
from exgrad_jax.backend.independence import floats_per_image
from exgrad_jax.backend.sharding import on_each_core

_CACHED_FLOATS = 2**17  # in a chunk's largest activation
_MOST_LANES = 8  # Each holds a batch in memory, and they share Python's interpreter lock.


def attack_batches(batch_size: int | None, count: int, image_shape: tuple[int, ...]) -> tuple[int, int]:
    """For an evaluation of `count` images: how many batches run side by side (the lanes), and the size of each.

    Together they hold `batch_size` images at most.
    """
    if batch_size is not None and (not isinstance(batch_size, numbers.Integral) or batch_size < 1):
        raise ValueError(f"batch_size={batch_size!r} must be a whole number, 1 or more. None picks one for the device.")
    # A core is fastest while its batch fits the cache; an accelerator needs enough work to hide each launch.
    on_cpu = jax.default_backend() == "cpu"
    pixels, least, most = (2**15, 4, 64) if on_cpu else (2**18, 32, 1024)
    ideal = min(max(pixels // math.prod(image_shape[:2]), least), most)
    lanes = min(usable_cores(), _MOST_LANES) if on_cpu else 1
    total = min(int(batch_size or lanes * ideal), count)
    lanes = min(lanes, max(total // ideal, 1))
    return lanes, total // lanes


def fitted_attack_batch(lanes: int, size: int, count: int) -> int:
    """The size of each lane for `count` images, which may be too few to fill lanes of the usual `size`.

    On an accelerator a smaller batch would hardly be faster. Sizes are powers of two, so that few are ever compiled.
    """
    fitted = 2 ** math.ceil(math.log2(max(count / lanes, 1)))
    return min(size, fitted) if jax.default_backend() == "cpu" else size


def lane_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for the programs of a lane, which is one of the batches that an evaluation attacks side by side.

    On a CPU a lane has a core to itself, so threads within its loops would only contend.
    On a GPU its programs are repeatable, since an attack is run again to recover the images behind its verdicts.
    They stay tuned, because AutoAttack is slower without that.
    """
    on_cpu = COMPILER_OPTIONS | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    on_others = processor.REPEATABLE if jax.default_backend() == "gpu" else None
    return jax.jit(function, compiler_options=on_cpu if processor.is_cpu() else on_others, **options)


def attack_by_chunks(
    attack: Callable[..., jax.Array], model: Callable[[Any, jax.Array], Any], weights: Any, *batches: jax.Array
) -> jax.Array:
    """`attack(weights, images, ...)`. On a CPU each core attacks its own images, a few at a time, if it can.

    It can if `model(weights, images)` treats the images of a batch one by one, as the rest of `attack` must.
    """
    logits_fn = functools.partial(model, weights)
    activation = floats_per_image(logits_fn, batches[0].shape[1:]) if processor.is_cpu() else None
    if activation is None:
        return attack(weights, *batches)
    # Every chunk reads all the weights, so a large model needs more images to be worth that.
    ideal = max(_CACHED_FLOATS, sum(leaf.size for leaf in jax.tree.leaves(weights)) / 4) / activation

    def of_share(weights: Any, *shares: jax.Array) -> jax.Array:
        return share_by_chunks(functools.partial(attack, weights), ideal, *shares, hoist=True)

    return on_each_core(of_share, *batches, whole=(weights,))
