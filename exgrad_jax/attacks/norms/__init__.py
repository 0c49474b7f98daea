"""The norms that bound a perturbation, one file each, found by file name. `Norm` lists what a file defines."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from jax import Array

NAMES: tuple[str, ...] = tuple(file.name for file in pkgutil.iter_modules(__path__) if not file.name.startswith("_"))


class Norm(Protocol):
    """The contents of a norm's file. Arrays are `[batch, ...]`, and `epsilon` may be traced."""

    DEFAULT_EPSILON: float

    def diameter(self, pixels: float) -> float:
        """The largest distance between two images in [0, 1]. `pixels` is infinite while the shape is unknown."""

    def size(self, rows: Any, xp: Any) -> Any:
        """The norm of each row of a matrix. `xp` is `jax.numpy` for attacks, and NumPy for the re-check."""

    def direction(self, gradient: Array) -> Array:
        """The direction of steepest ascent, with norm 1; zero where the gradient is zero."""

    def project(self, point: Array, origin: Array, epsilon: float) -> Array:
        """The point of the ball around `origin` that is nearest to `point`, whatever the pixel range."""

    def sample_ball(self, key: Array, like: Array, epsilon: float) -> Array:
        """Perturbations with the shape and dtype of `like`, uniform in the ball. PGD starts from them."""

    def sample_direction(self, key: Array, like: Array) -> Array:
        """One random vector with the shape and dtype of `like`. APGD scales it to the surface of the ball."""

    def fab_speeds(self, weight: Array) -> tuple[Array, Array]:
        """Optional, for FAB: which pixels the shortest move to a plane changes, and their relative speeds.

        `weight` is the absolute value of the plane's normal. Every speed must be positive.
        """


def load(name: str) -> Norm:
    """The file of the norm called `name`."""
    if name not in NAMES:
        raise ValueError(f"norm={name!r} is not a known norm. Use {' or '.join(map(repr, NAMES))}.")
    return cast(Norm, importlib.import_module(f"{__name__}.{name}"))
