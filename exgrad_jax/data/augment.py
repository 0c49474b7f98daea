"""Augmentation on the device. Each image is treated alone, so a sharded batch needs no communication."""

import jax
import jax.numpy as jnp

from exgrad_jax.data.crops import DRAWS, random_box

KINDS = ("resized-crop", "crop", "flip")


def augment(key: jax.Array, images: jax.Array, kinds: tuple[str, ...]) -> jax.Array:
    """Augments uint8 `[batch, H, W, C]` images. The kinds apply in the order of `KINDS`, however they are listed."""
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise ValueError(f"--augment={unknown[0]} is unknown. Choose among {', '.join(KINDS)}.")
    for index, (kind, transform) in enumerate(zip(KINDS, (_resized_crop, _crop, _flip), strict=True)):
        if kind in kinds:
            images = jax.vmap(transform)(jax.random.split(jax.random.fold_in(key, index), len(images)), images)
    return images


def _flip(key: jax.Array, image: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


def _crop(key: jax.Array, image: jax.Array) -> jax.Array:
    rows, columns = image.shape[0] // 8, image.shape[1] // 8
    padded = jnp.pad(image, ((rows, rows), (columns, columns), (0, 0)))
    corner = jax.random.randint(key, (3,), 0, jnp.array([2 * rows + 1, 2 * columns + 1, 1]))
    return jax.lax.dynamic_slice(padded, tuple(corner), image.shape)


def _resized_crop(key: jax.Array, image: jax.Array) -> jax.Array:
    height, width, _ = image.shape
    top, left, box_height, box_width = random_box(jax.random.uniform(key, (DRAWS,), jnp.float32), height, width)
    stretched = _stretch(image, top, box_height).swapaxes(0, 1)
    return jnp.rint(_stretch(stretched, left, box_width).swapaxes(0, 1)).astype(jnp.uint8)


def _stretch(image: jax.Array, start: jax.Array, length: jax.Array) -> jax.Array:
    """Interpolates `length` rows from `start` linearly to the full height. It only enlarges, so nothing aliases."""
    size = len(image)
    position = start + jnp.clip((jnp.arange(size, dtype=jnp.float32) + 0.5) * length / size - 0.5, 0, length - 1)
    above, below = (image[edge(position).astype(jnp.int32)].astype(jnp.float32) for edge in (jnp.floor, jnp.ceil))
    return above + (position % 1)[:, None, None] * (below - above)
