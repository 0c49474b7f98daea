"""Square Attack (Andriushchenko et al., ECCV 2020): random search, a square window at a time, with no gradients.

The schedule is AutoAttack's: not rescaled to the budget. Windows are drawn for each image, where the authors' code
shares them across a batch, and they are masks, because scatters are slow on CPU.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.attacks.classifier import Reading
from exgrad_jax.attacks.search import Job, Search, choose
from exgrad_jax.attacks.threat import Norm, unit

PROPOSALS = 5000
FIRST_SHARE = 0.8  # of the image that a window covers
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000)  # the proposals after which that share is halved


class State(NamedTuple):
    point: jax.Array
    best: jax.Array
    margin: jax.Array


@dataclasses.dataclass(frozen=True)
class Square(Search):
    """One run of 5000 proposals, each kept if it lowers the margin."""

    passes = PROPOSALS + 1
    stride = 41

    @property
    def losses(self) -> tuple[None]:
        return (None,)

    def start(self, job: Job) -> State:
        _, height, width, channels = job.image.shape
        if self.threat.norm == "linf":
            delta = _signs(_draw(job, PROPOSALS, 1, width, channels))
        else:
            side = max(height // 5, 1)
            rows, columns, margin = height // side, max(width // side, 1), max((height - 5 * side) // 2, 0)
            draws = _draw(job, PROPOSALS, rows, 1, columns, 1, 1 + channels)
            tile = jnp.asarray(pattern(side), draws.dtype).reshape(1, 1, side, 1, side, 1)
            tiles = jnp.where(draws[..., :1] < 0.5, tile, tile.swapaxes(2, 4)) * _signs(draws[..., 1:])
            tiles = tiles.reshape(-1, rows * side, columns * side, channels)
            delta = unit(jnp.pad(tiles, ((0, 0), (margin, height), (margin, width), (0, 0)))[:, :height, :width])
        point = jnp.clip(job.image + self.threat.epsilon * delta, 0, 1)
        return State(point, point, jnp.full(len(point), jnp.inf, point.dtype))

    def update(self, job: Job, state: State, reading: Reading, count: jax.Array) -> State:
        best, margin = choose(reading.margin < state.margin, (state.point, reading.margin), (state.best, state.margin))
        phase = jnp.sum(count[:, None] > np.array([HALVINGS]), axis=1)
        propose = self._propose_linf if self.threat.norm == "linf" else self._propose_l2
        return State(propose(job, best, phase, _draw(job, count, 5 + best.shape[3])), best, margin)

    def _propose_linf(self, job: Job, best: jax.Array, phase: jax.Array, draws: jax.Array) -> jax.Array:
        """Sends a window to a corner of the ball, with one sign a channel."""
        _, window = self._window(best, phase, draws[:, :2])
        step = self.threat.epsilon * _by_channel(_signs(draws[:, 5:]), best)
        return jnp.where(window, jnp.clip(_lines(job.image) + step, 0, 1), _lines(best)).reshape(best.shape)

    def _propose_l2(self, job: Job, best: jax.Array, phase: jax.Array, draws: jax.Array) -> jax.Array:
        """Empties one window into another, which also takes what is left of the budget, in the shape of `pattern`."""
        batch, height, width, channels = best.shape

        def energy(lines: jax.Array) -> jax.Array:
            return jnp.sum(lines**2, axis=1).reshape(batch, width, channels).sum(axis=1)

        def scaled(lines: jax.Array, norm: jax.Array | float) -> jax.Array:
            return lines * _by_channel(norm / (jnp.sqrt(energy(lines)) + 1e-12), best)

        corner, filled = self._window(best, phase, draws[:, :2])
        _, emptied = self._window(best, phase, draws[:, 2:4])
        delta = _lines(best - job.image)
        spare = jnp.maximum(self.threat.epsilon**2 - energy(delta).sum(axis=1, keepdims=True), 0)
        budget = jnp.sqrt(spare / channels + energy(jnp.where(filled | emptied, delta, 0)))
        shape = _place_pattern(best, phase, draws[:, 4] < 0.5, corner) * _by_channel(_signs(draws[:, 5:]), best)
        patch = scaled(shape + scaled(jnp.where(filled, delta, 0), 1.0), budget)
        delta = jnp.where(filled, patch, jnp.where(emptied, 0, delta))
        return jnp.clip(job.image + self.threat.epsilon * unit(delta).reshape(best.shape), 0, 1)

    def _window(self, images: jax.Array, phase: jax.Array, draws: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A window's top left corner, and its mask on `_lines`. Like the authors', it stops short of the far edges."""
        _, height, width, channels = images.shape
        side = jnp.array(window_sides(height, width, self.threat.norm))[phase, None]
        corner = ((np.array([[height, width]]) - side) * draws).astype(int)
        rows = jnp.arange(height)[None] - corner[:, :1]
        columns = jnp.arange(width * channels)[None] - corner[:, 1:] * channels
        return corner, ((rows >= 0) & (rows < side))[:, :, None] & ((columns >= 0) & (columns < side * channels))[
            :, None
        ]


def window_sides(height: int, width: int, norm: Norm) -> list[int]:
    """The side of the window in each phase of the schedule."""
    sides = [round(math.sqrt(FIRST_SHARE / 2**phase * height * width)) for phase in range(len(HALVINGS) + 1)]
    return [min(max(side, 1) if norm == "linf" else max(side, 3) | 1, height, width) for side in sides]


def pattern(side: int) -> np.ndarray:
    """What the L2 attack adds to a window: a bump above a dip, of norm 1."""

    def bump(rows: int) -> np.ndarray:
        ring = np.maximum.outer(abs(np.arange(rows) - rows // 2), abs(np.arange(side) - side // 2))
        heights = np.cumsum(1 / np.arange(side // 2 + 1, 0, -1) ** 2)[::-1][ring]
        return heights / np.linalg.norm(heights)

    both = np.concatenate([bump(side // 2), -bump(side - side // 2)])
    return both / np.linalg.norm(both)


def _place_pattern(images: jax.Array, phase: jax.Array, transposed: jax.Array, corner: jax.Array) -> jax.Array:
    """Each row's pattern at its `corner`, as `_lines`: a view of a canvas of twice the size that holds it."""
    _, height, width, channels = images.shape
    sides = window_sides(height, width, "l2")
    canvases = np.zeros((len(sides), 2, 2 * height, 2 * width), images.dtype)
    for canvas, side in zip(canvases, sides, strict=True):
        canvas[:, height : height + side, width : width + side] = pattern(side), pattern(side).T
    lines = jnp.asarray(canvases.repeat(channels, axis=3))

    def view(*start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(lines, start, (1, 1, height, width * channels))[0, 0]

    return jax.vmap(view)(phase, transposed.astype(int), height - corner[:, 0], (width - corner[:, 1]) * channels)


def _lines(images: jax.Array) -> jax.Array:
    """Images as `[batch, height, width * channels]`: a last axis of three would leave vector units idle."""
    return images.reshape(*images.shape[:2], -1)


def _by_channel(values: jax.Array, images: jax.Array) -> jax.Array:
    """`[batch, channels]` values, shaped to broadcast against `_lines(images)`."""
    return jnp.tile(values, (1, images.shape[2]))[:, None]


def _draw(job: Job, number: jax.Array | int, *shape: int) -> jax.Array:
    """The uniform numbers `[batch, *shape]` of proposal `number`. The start takes those after the last proposal."""
    keys = jax.vmap(jax.random.fold_in)(job.key, jnp.broadcast_to(number, job.key.shape))
    draws = jax.vmap(lambda key: jax.random.uniform(key, (math.prod(shape),), job.image.dtype))(keys)
    return draws.reshape(-1, *shape)


def _signs(draws: jax.Array) -> jax.Array:
    return jnp.where(draws < 0.5, -1, 1).astype(draws.dtype)
