"""IDBH (Li and Spratling, 2023), an augmentation against robust overfitting, in its weak form for natural images.

Each of its three stages takes one image, as floats from 0 to 255, and its share of the uniform draws.
"""

import itertools

import jax
import jax.numpy as jnp

from exgrad_jax.data import crops

STAGE_DRAWS = 6, 4, 1 + crops.DRAWS
DRAWS = sum(STAGE_DRAWS)
_LUMA = 0.299, 0.587, 0.114


def idbh(image: jax.Array, draws: jax.Array) -> jax.Array:
    """All of it but the flip, on a uint8 image."""
    image = image.astype(jnp.float32)
    for stage, count in zip((crop_and_shift, recolour_or_warp, erase), STAGE_DRAWS, strict=True):
        image, draws = stage(image, draws[:count]), draws[count:]
    return image.astype(jnp.uint8)


def crop_and_shift(image: jax.Array, draws: jax.Array) -> jax.Array:
    """Cuts away up to ten rows and columns in all, for a side of 32, and pastes the rest anywhere on black."""
    (amount, division), *placements = draws.reshape(3, 2)
    total = jnp.floor(11 * amount)
    rows = jnp.floor((total + 1) * division)
    for axis, lines in enumerate((rows, total - rows)):
        side = image.shape[axis]
        cut = jnp.rint(lines * side / 32)
        source, target = jnp.floor((cut + 1) * placements[axis]).astype(jnp.int32)
        kept = jnp.expand_dims(_between(side, target, side - cut), (1 - axis, 2))
        image = kept * jnp.take(image, jnp.arange(side) + source - target, axis, mode="clip")
    return image


def recolour_or_warp(image: jax.Array, draws: jax.Array) -> jax.Array:
    """One of eight changes, equally likely, each as Pillow defines it."""
    which, strength, direction, axis = draws
    choice = (8 * which).astype(jnp.int32)
    grey = jnp.sum(image * jnp.array(_LUMA), -1) if image.shape[-1] == 3 else image.mean(-1)

    def away_from(plain: jax.Array | float, least: float) -> jax.Array:
        return plain + (least + (1.9 - least) * strength) * (image - plain)

    sign = jnp.where(direction < 0.5, -1, 1)
    slant, angle = sign * (0.05 + 0.1 * strength), sign * jnp.deg2rad(1 + 9 * strength)
    shear = jnp.array([[1, slant * (axis < 0.5)], [slant * (axis >= 0.5), 1]])
    turn = jnp.array([[jnp.cos(angle), jnp.sin(angle)], [-jnp.sin(angle), jnp.cos(angle)]])
    changed = (
        away_from(grey[..., None], 0.1),  # saturation
        away_from(_smoothed(image), 0.1),  # sharpness
        away_from(0.0, 0.5),  # brightness
        away_from(grey.mean(), 0.5),  # contrast
        _autocontrast(image),
        jax.vmap(_equalised, 2, 2)(image),
        _warped(image, jnp.where(choice == 6, shear, turn)),
    )
    return jnp.rint(jax.lax.select_n(jnp.minimum(choice, 6), *changed)).clip(0, 255)


def erase(image: jax.Array, draws: jax.Array) -> jax.Array:
    """Half of the time, blacks out a box of 2% to 33% of the area (Zhong et al., 2020)."""
    height, width, _ = image.shape
    top, left, rows, columns = crops.random_box(draws[1:], height, width, areas=(0.02, 0.33), widest=3.3)
    inside = _between(height, top, rows)[:, None] & _between(width, left, columns)
    return jnp.where(inside[..., None] & (draws[0] < 0.5), 0, image)


def _between(side: int, start: jax.Array, length: jax.Array) -> jax.Array:
    return (jnp.arange(side) >= start) & (jnp.arange(side) < start + length)


def _smoothed(image: jax.Array) -> jax.Array:
    """A mean over 3 x 3 pixels in which the centre counts five times. The border stays as it is."""
    spans = slice(0, -2), slice(1, -1), slice(2, None)
    total = sum((image[window] for window in itertools.product(spans, spans)), 4 * image[1:-1, 1:-1])
    return image.at[1:-1, 1:-1].set(total / 13)


def _autocontrast(image: jax.Array) -> jax.Array:
    low, high = image.min((0, 1)), image.max((0, 1))
    return jnp.where(high > low, (image - low) * 255 / jnp.maximum(high - low, 1), image)


def _equalised(channel: jax.Array) -> jax.Array:
    """Replaces each level by the number of darker pixels, in steps that leave out the brightest level."""
    levels = channel.astype(jnp.int32)
    counts = jnp.bincount(levels.ravel(), length=256)
    step = (levels.size - counts[levels.max()]) // 255
    table = (jnp.cumsum(counts) - counts + step // 2) // jnp.maximum(step, 1)
    return jnp.where(step > 0, table[levels], channel)


def _warped(image: jax.Array, matrix: jax.Array) -> jax.Array:
    """Each pixel takes the one nearest to `matrix` times its row and column, counted from the centre, or black."""
    sides = jnp.array(image.shape[:2])
    places = jnp.moveaxis(jnp.indices(image.shape[:2]), 0, -1) + 0.5 - sides / 2
    # An accelerator would round a matrix product to fewer bits than a large image's places need.
    sources = jnp.floor(jnp.sum(matrix * places[..., None, :], -1) + sides / 2).astype(jnp.int32)
    inside = jnp.all((sources >= 0) & (sources < sides), -1, keepdims=True)
    return inside * image.at[sources[..., 0], sources[..., 1]].get(mode="clip")
