"""The coefficient problem: maximise J(beta) = mean_j log sigmoid(b_j + a_j . beta) where sum(beta) = 1, |beta| <= R.

The paper iterates projected gradient ascent. Here the domain is mapped on the unit disc, and a fixed number of
Newton rounds follow the first-order answer, so the solver is straight-line code. Products are written as sums,
which no accelerator rounds to TF32 or bfloat16.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from exgrad_jax.attacks.threat import unit

Coefficients = Sequence[float | None]

CANDIDATES = ("clean", "adv", "awp")
_ROUNDS = 5
_MULTIPLIER_STEPS = 4
_STEP_LENGTHS = np.append(0.5 ** np.arange(23), 0).astype(np.float32)
_SUM_TOLERANCE = 2e-3  # lets through a triplet rounded to three decimals
_RADIUS_TOLERANCE = 1e-6


class Domain(NamedTuple):
    """The feasible set, `centre + reach * (u @ axes)` for |u| <= 1: a disc, a chord of it, or a point."""

    centre: np.ndarray  # [3]
    axes: np.ndarray  # [2, 3], orthonormal rows; zero for each direction that is not free
    reach: jax.Array | float
    free: tuple[int, ...]

    @property
    def used(self) -> tuple[bool, ...]:
        """Which candidates can get a coefficient other than zero."""
        return tuple(i in self.free or self.centre[i] != 0 for i in range(3))

    def slopes(self, responses: jax.Array) -> jax.Array:
        """`[n, 3]` responses to the candidates, as `[n, 2]` responses to u."""
        # Without the subtraction, rounding would send equal responses to the rim instead of the centre.
        differences = responses - responses[:, self.free[0], None]
        return self.reach * jnp.sum(differences[:, None] * self.axes.astype(responses.dtype), -1)

    def point(self, u: jax.Array) -> jax.Array:
        return self.centre.astype(u.dtype) + self.reach * jnp.sum(u[:, None] * self.axes.astype(u.dtype), 0)


def solve_coefficients(
    responses: jax.Array, margins: jax.Array, radius: float, coefficients: Coefficients = (None, None, None)
) -> jax.Array:
    """The best (clean, adv, awp) coefficients; NaN if a response or margin is not finite.

    Args:
        responses: `[batch, 3]`, a: how a small step along each candidate changes each image's scaled margin.
        margins: `[batch]`, b: the scaled margins before that step.
        radius: R, the bound on the norm of the coefficients themselves; at least 1/sqrt(3).
        coefficients: Values to hold fixed, with `None` for those to solve for.
    """
    return maximise(make_domain(radius, coefficients), jnp.asarray(responses), jnp.asarray(margins))


def make_domain(radius: float, coefficients: Coefficients) -> Domain:
    """Checks that some coefficients are feasible, and describes them all. A traced radius cannot be checked."""
    if len(coefficients) != 3 or not all(c is None or math.isfinite(c) for c in coefficients):
        raise ValueError(f"coefficients={coefficients} must be three finite numbers or None: (clean, adv, awp).")
    free = tuple(i for i, c in enumerate(coefficients) if c is None)
    centre = np.array([c or 0.0 for c in coefficients], float)
    axes = np.zeros((2, 3))
    if not free:
        if abs(centre.sum() - 1) > _SUM_TOLERANCE:
            raise ValueError(f"coefficients={coefficients} sum to {centre.sum():g}, but must sum to 1.")
        return Domain(centre, axes, 0.0, ())

    centre[list(free)] = (1 - centre.sum()) / len(free)
    least = float(np.linalg.norm(centre))
    if isinstance(radius, jax.core.Tracer):
        reach = jnp.where(radius < least - _RADIUS_TOLERANCE, jnp.nan, jnp.sqrt(jnp.maximum(radius**2 - least**2, 0)))
    elif least - _RADIUS_TOLERANCE <= radius < math.inf:
        reach = math.sqrt(max(float(radius) ** 2 - least**2, 0))  # type: ignore[assignment]
    elif len(free) == 3 or not math.isfinite(radius):
        raise ValueError(
            f"radius={radius:g} must be finite and at least 1/sqrt(3) = 0.5774, the smallest norm of three "
            "coefficients that sum to 1. The paper uses 0.8 to 1.2."
        )
    else:
        raise ValueError(
            f"coefficients={coefficients} lie outside the domain: summing to 1, their norm is at least {least:.4f}, "
            f"above radius={radius:g}. Raise the radius, or fix all three."
        )
    if len(free) > 1:
        axes[0, list(free[:2])] = np.array([1, -1]) / math.sqrt(2)
    if len(free) > 2:
        axes[1] = np.array([1, 1, -2]) / math.sqrt(6)
    return Domain(centre, axes, reach, free if len(free) > 1 else ())


def first_order(domain: Domain, gradient: jax.Array) -> jax.Array:
    """The feasible coefficients that lie farthest along J's `gradient`, `[3]`."""
    return domain.point(unit(domain.slopes(gradient[None]))[0])


def maximise(domain: Domain, responses: jax.Array, margins: jax.Array) -> jax.Array:
    """`solve_coefficients` on a domain that is already made."""
    chex.assert_shape(margins, (None,), custom_message="margins must be [batch]")
    chex.assert_shape(responses, (len(margins), 3), custom_message="responses must be [batch, 3]")
    dtype = jnp.result_type(responses, margins, jnp.float32)
    responses, margins = responses.astype(dtype), margins.astype(dtype)
    if not domain.free:
        return jnp.asarray(domain.centre, dtype)
    offsets = margins + jnp.sum(responses * domain.centre.astype(dtype), -1)
    beta = domain.point(_maximise_on_disc(domain.slopes(responses), offsets))
    return jnp.where(jnp.all(jnp.isfinite(offsets)), beta, jnp.nan)


@jax.jit
def _maximise_on_disc(slopes: jax.Array, offsets: jax.Array) -> jax.Array:
    """The u of norm 1 or less that maximises mean log sigmoid(offsets + slopes @ u)."""
    # Gradient and curvature share a positive factor, chosen so that neither underflows.
    scale = jnp.maximum(jnp.max(jnp.abs(slopes)), 1e-30)
    shape = slopes / scale

    def scores(u: jax.Array) -> jax.Array:
        return offsets + jnp.sum(slopes * u[..., None, :], -1)

    def weights(u: jax.Array) -> jax.Array:
        return jax.nn.softmax(jax.nn.log_sigmoid(-scores(u)))

    def gradient(u: jax.Array) -> jax.Array:
        return jnp.sum(weights(u)[..., None] * shape, -2)

    def advance(u: jax.Array, target: jax.Array) -> jax.Array:
        """Goes towards `target` while J rises. It tests J's slope, since J's differences vanish in float32."""
        lengths = jnp.asarray(_STEP_LENGTHS, u.dtype)
        gradients = gradient(u + lengths[:, None] * (target - u))
        rounding = 4 * jnp.finfo(u.dtype).eps * jnp.sum(jnp.abs(gradients), -1)
        rise = jnp.maximum(jnp.sum(gradients * (target - u), -1) + rounding, jnp.where(lengths == 0, 0, -jnp.inf))
        near = jnp.argmax(rise >= 0)
        far = jnp.maximum(near - 1, 0)
        between = jnp.where(near > 0, rise[near] / (rise[near] - rise[far]), 0)
        return u + (lengths[near] + between * (lengths[far] - lengths[near])) * (target - u)

    def newton_round(u: jax.Array, _: None) -> tuple[jax.Array, None]:
        bends = scale * weights(u) * jax.nn.sigmoid(scores(u))
        return advance(u, _model_optimum(u, gradient(u), shape, bends)), None

    centre = jnp.zeros_like(slopes[0])
    u = advance(centre, unit(gradient(centre)[None])[0])
    return jax.lax.scan(newton_round, u, length=_ROUNDS, unroll=True)[0]


def _model_optimum(u: jax.Array, gradient: jax.Array, rows: jax.Array, bends: jax.Array) -> jax.Array:
    """The maximum, on the disc, of the quadratic at `u` whose curvature is -sum_j bends_j rows_j rows_j^T."""
    x, y = rows.T
    angle = jnp.arctan2(2 * jnp.sum(bends * x * y), jnp.sum(bends * (x * x - y * y))) / 2
    cos, sin = jnp.cos(angle), jnp.sin(angle)

    def reflect(v: jax.Array) -> jax.Array:  # into the eigenbasis and, being its own inverse, back
        return jnp.stack([cos * v[..., 0] + sin * v[..., 1], sin * v[..., 0] - cos * v[..., 1]], -1)

    curvature = jnp.sum(bends[:, None] * reflect(rows) ** 2, 0)
    curvature += 1e-7 * jnp.sum(curvature) + 1e-20  # so that u stays put along a flat direction
    pull = reflect(gradient) + curvature * reflect(u)
    # From this lower bound, Newton's steps on 1/|v| rise monotonically to the Lagrange multiplier of |v| = 1.
    multiplier = jnp.maximum(jnp.max(jnp.abs(pull) - curvature), 0)
    for _ in range(_MULTIPLIER_STEPS):
        squares = (pull / (curvature + multiplier)) ** 2
        excess = jnp.sqrt(jnp.sum(squares)) - 1
        multiplier += jnp.where(excess > 0, excess * jnp.sum(squares) / jnp.sum(squares / (curvature + multiplier)), 0)
    v = pull / (curvature + multiplier)
    return reflect(v / jnp.maximum(jnp.sqrt(jnp.sum(v * v)), 1))
