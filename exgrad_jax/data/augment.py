"""Augmentation on the device. Except in CutMix each image is treated alone, so devices need not communicate."""

import jax
import jax.numpy as jnp

from exgrad_jax.data import idbh
from exgrad_jax.data.crops import AUGMENTATIONS, DRAWS, random_box

# These are folded into the one key that a step has for augmenting, so that no two parts share their draws.
_CUTMIX, _IDBH = 1, 2


def augment(key: jax.Array, images: jax.Array, kinds: tuple[str, ...]) -> jax.Array:
    """Augments uint8 `[batch, H, W, C]` images. The kinds apply in one fixed order, however they are listed."""
    if unknown := [kind for kind in kinds if kind not in AUGMENTATIONS]:
        raise ValueError(f"--augment={unknown[0]} is unknown. Choose among {', '.join(AUGMENTATIONS)}.")
    # These random numbers are drawn in one call, because each call adds to the step's compile time.
    draws = jax.random.uniform(key, (len(images), DRAWS + 3), jnp.float32)
    if "resized-crop" in kinds:
        images = jax.vmap(_resized_crop)(images, draws[:, 3:])
    if "crop" in kinds:
        images = jax.vmap(_crop)(images, draws[:, 1:3])
    if "flip" in kinds or "idbh" in kinds:
        images = jnp.where(draws[:, 0, None, None, None] < 0.5, images[:, :, ::-1], images)
    if "idbh" in kinds:
        draws = jax.random.uniform(jax.random.fold_in(key, _IDBH), (len(images), idbh.DRAWS), jnp.float32)
        images = jax.vmap(idbh.idbh)(images, draws)
    return images


def cutmix(key: jax.Array, images: jax.Array, labels: jax.Array, classes: int) -> tuple[jax.Array, jax.Array]:
    """Pastes into each image a box from the one before it (Yun et al., 2019). Labels become rows, mixed by area."""
    draws = jax.random.uniform(jax.random.fold_in(key, _CUTMIX), (3, len(images), 1), jnp.float32)
    rows, columns = (
        jnp.abs((jnp.arange(side) + 0.5) / side - centre) < jnp.sqrt(draws[2]) / 2
        for side, centre in zip(images.shape[1:3], draws[:2], strict=True)
    )
    inside = rows[:, :, None] & columns[:, None]
    share, labels = jnp.mean(inside, (1, 2))[:, None], jax.nn.one_hot(labels, classes)
    images = jnp.where(inside[..., None], jnp.roll(images, 1, 0), images)
    return images, (1 - share) * labels + share * jnp.roll(labels, 1, 0)


def _crop(image: jax.Array, draws: jax.Array) -> jax.Array:
    rows, columns = image.shape[0] // 8, image.shape[1] // 8
    padded = jnp.pad(image, ((rows, rows), (columns, columns), (0, 0)))
    top, left = (draws * jnp.array([2 * rows + 1, 2 * columns + 1], jnp.float32)).astype(jnp.int32)
    return jax.lax.dynamic_slice(padded, (top, left, jnp.int32(0)), image.shape)


def _resized_crop(image: jax.Array, draws: jax.Array) -> jax.Array:
    height, width, _ = image.shape
    top, left, box_height, box_width = random_box(draws, height, width)
    stretched = _stretch(image, top, box_height).swapaxes(0, 1)
    return jnp.rint(_stretch(stretched, left, box_width).swapaxes(0, 1)).astype(jnp.uint8)


def _stretch(image: jax.Array, start: jax.Array, length: jax.Array) -> jax.Array:
    """Interpolates `length` rows from `start` linearly to the full height. It only enlarges, so nothing aliases."""
    size = len(image)
    position = start + jnp.clip((jnp.arange(size, dtype=jnp.float32) + 0.5) * length / size - 0.5, 0, length - 1)
    above, below = (image[edge(position).astype(jnp.int32)].astype(jnp.float32) for edge in (jnp.floor, jnp.ceil))
    return above + (position % 1)[:, None, None] * (below - above)
