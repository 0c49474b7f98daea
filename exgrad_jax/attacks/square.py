"""Square Attack (Andriushchenko et al., ECCV 2020): random search, a square window at a time, with no gradients.

The schedule is AutoAttack's: not rescaled to the budget. Windows are drawn for each image, where the authors' code
shares them across a batch, and they are masks, because scatters are slow on CPU.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.attacks.base import Batch, EvaluationAttack, choose
from exgrad_jax.attacks.classifier import ModelOutput
from exgrad_jax.attacks.threat import unit

START_DRAW = 5000  # the number of the random draw that makes the start, whatever the budget
FIRST_SHARE = 0.8  # of the image that a window covers
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # the proposals after which that share is halved


class State(NamedTuple):
    point: jax.Array
    best: jax.Array
    margin: jax.Array


class Square(EvaluationAttack):
    """Proposals, each kept if it lowers the margin."""

    losses = (None,)
    check_every = 41

    @property
    def passes(self) -> int:
        return self.budget.square_queries + 1

    def supports(self, norm: str) -> bool:
        return norm in VARIANTS

    def start(self, batch: Batch) -> State:
        delta = VARIANTS[self.threat.norm].start(batch)
        point = jnp.clip(batch.image + self.threat.epsilon * delta, 0, 1)
        return State(point, point, jnp.full(len(point), jnp.inf, point.dtype))

    def update(self, batch: Batch, state: State, output: ModelOutput, count: jax.Array) -> State:
        best, margin = choose(output.margin < state.margin, (state.point, output.margin), (state.best, state.margin))
        phase = jnp.sum(count[:, None] > np.array([HALVINGS]), axis=1)
        draws = _draw(batch, count, 5 + best.shape[3])  # two corners, whether to transpose, and each channel's sign
        proposal = VARIANTS[self.threat.norm].propose(batch.image, best, self.threat.epsilon, phase, draws)
        return State(proposal, best, margin)


def _start_linf(batch: Batch) -> jax.Array:
    """Vertical stripes."""
    return _signs(_draw(batch, START_DRAW, 1, *batch.image.shape[2:]))


def _propose_linf(images: jax.Array, best: jax.Array, epsilon: float, phase: jax.Array, draws: jax.Array) -> jax.Array:
    """Sets a window to a corner of the ball, with one sign for each channel."""
    _, window = _window(best, window_sides(best.shape[1], best.shape[2]), phase, draws[:, :2])
    step = epsilon * _by_channel(_signs(draws[:, 5:]), best)
    return jnp.where(window, jnp.clip(_lines(images) + step, 0, 1), _lines(best)).reshape(best.shape)


def _start_l2(batch: Batch) -> jax.Array:
    """A grid of tiles, each holding `pattern`."""
    _, height, width, channels = batch.image.shape
    side = max(height // 5, 1)
    rows, columns, border = height // side, max(width // side, 1), max((height - 5 * side) // 2, 0)
    draws = _draw(batch, START_DRAW, rows, 1, columns, 1, 1 + channels)
    tile = jnp.asarray(pattern(side), draws.dtype).reshape(1, 1, side, 1, side, 1)
    tiles = jnp.where(draws[..., :1] < 0.5, tile, tile.swapaxes(2, 4)) * _signs(draws[..., 1:])
    tiles = tiles.reshape(-1, rows * side, columns * side, channels)
    return unit(jnp.pad(tiles, ((0, 0), (border, height), (border, width), (0, 0)))[:, :height, :width])


def _propose_l2(images: jax.Array, best: jax.Array, epsilon: float, phase: jax.Array, draws: jax.Array) -> jax.Array:
    """Moves the perturbation of one window, and any unused budget, into another window in the shape of `pattern`."""
    count, height, width, channels = best.shape
    sides = window_sides(height, width, odd=True)

    def energy(lines: jax.Array) -> jax.Array:
        return jnp.sum(lines**2, axis=1).reshape(count, width, channels).sum(axis=1)

    def scaled(lines: jax.Array, norm: jax.Array | float) -> jax.Array:
        return lines * _by_channel(norm / (jnp.sqrt(energy(lines)) + 1e-12), best)

    corner, filled = _window(best, sides, phase, draws[:, :2])
    _, emptied = _window(best, sides, phase, draws[:, 2:4])
    delta = _lines(best - images)
    spare = jnp.maximum(epsilon**2 - energy(delta).sum(axis=1, keepdims=True), 0)
    budget = jnp.sqrt(spare / channels + energy(jnp.where(filled | emptied, delta, 0)))
    shape = _place_pattern(best, sides, phase, draws[:, 4] < 0.5, corner) * _by_channel(_signs(draws[:, 5:]), best)
    patch = scaled(shape + scaled(jnp.where(filled, delta, 0), 1.0), budget)
    delta = jnp.where(filled, patch, jnp.where(emptied, 0, delta))
    return jnp.clip(images + epsilon * unit(delta).reshape(best.shape), 0, 1)


class Variant(NamedTuple):
    """Square in one norm: its first perturbation, of norm 1, and its proposals."""

    start: Callable[[Batch], jax.Array]
    propose: Callable[..., jax.Array]


VARIANTS = {"linf": Variant(_start_linf, _propose_linf), "l2": Variant(_start_l2, _propose_l2)}


def window_sides(height: int, width: int, odd: bool = False) -> list[int]:
    """The side of the window in each phase of the schedule. `odd` raises each to an odd number, 3 or more."""
    sides = [round(math.sqrt(FIRST_SHARE / 2**phase * height * width)) for phase in range(len(HALVINGS) + 1)]
    return [min(max(side, 3) | 1 if odd else max(side, 1), height, width) for side in sides]


def pattern(side: int) -> np.ndarray:
    """What the L2 attack adds to a window: a bump above a dip, of norm 1."""

    def bump(rows: int) -> np.ndarray:
        ring = np.maximum.outer(abs(np.arange(rows) - rows // 2), abs(np.arange(side) - side // 2))
        heights = np.cumsum(1 / np.arange(side // 2 + 1, 0, -1) ** 2)[::-1][ring]
        return heights / np.linalg.norm(heights)

    both = np.concatenate([bump(side // 2), -bump(side - side // 2)])
    return both / np.linalg.norm(both)


def _window(images: jax.Array, sides: list[int], phase: jax.Array, draws: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A window's top left corner, and its mask on `_lines`. Like the authors', it stops short of the far edges."""
    _, height, width, channels = images.shape
    side = jnp.array(sides)[phase, None]
    corner = ((jnp.array([[height, width]]) - side) * draws).astype(int)
    rows = jnp.arange(height)[None] - corner[:, :1]
    columns = jnp.arange(width * channels)[None] - corner[:, 1:] * channels
    in_rows, in_columns = (rows >= 0) & (rows < side), (columns >= 0) & (columns < side * channels)
    return corner, in_rows[:, :, None] & in_columns[:, None]


def _place_pattern(
    images: jax.Array, sides: list[int], phase: jax.Array, transposed: jax.Array, corner: jax.Array
) -> jax.Array:
    """Each row's pattern at its `corner`, as `_lines`. It is cut out of a canvas of twice the image's size."""
    _, height, width, channels = images.shape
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


def _draw(batch: Batch, number: jax.Array | int, *shape: int) -> jax.Array:
    """The uniform numbers `[batch, *shape]` of proposal `number`."""
    keys = jax.vmap(jax.random.fold_in)(batch.key, jnp.broadcast_to(number, batch.key.shape))
    draws = jax.vmap(lambda key: jax.random.uniform(key, (math.prod(shape),), batch.image.dtype))(keys)
    return draws.reshape(-1, *shape)


def _signs(draws: jax.Array) -> jax.Array:
    return jnp.where(draws < 0.5, -1, 1).astype(draws.dtype)
