"""What APGD, FAB and Square have in common: each names a point, is told what the model makes of it, and moves on.

A batch holds runs at different passes and on different targets, so nothing in a search is shared between its rows.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from exgrad_jax.attacks.classifier import Loss, Reading
from exgrad_jax.attacks.threat import Threat, per_image


class Job(NamedTuple):
    """The fixed facts of a batch of runs."""

    image: jax.Array
    label: jax.Array
    target: jax.Array
    key: jax.Array


@dataclasses.dataclass(frozen=True)
class Search(abc.ABC):
    """An attack, as pure functions of a state whose field `point` is the batch to evaluate next."""

    threat: Threat

    passes: ClassVar[int]  # through the model, in one run
    stride: ClassVar[int]  # passes between two looks from the host; a multiple of it should just cover `passes`

    @property
    @abc.abstractmethod
    def losses(self) -> tuple[Loss | None, ...]:
        """The loss whose gradient each pass needs, in turn; None is a forward pass."""

    @abc.abstractmethod
    def start(self, job: Job) -> Any:
        """The state before the first pass."""

    @abc.abstractmethod
    def update(self, job: Job, state: Any, reading: Reading, count: jax.Array) -> Any:
        """The next state, given the `reading` at `state.point` and the `count` of earlier passes."""

    def succeeds(self, job: Job, point: jax.Array, reading: Reading) -> jax.Array:
        """Whether `point` is an adversarial image."""
        return reading.wrong


def choose(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    """`where`, row by row, on two pytrees of batches."""
    return jax.tree.map(lambda a, b: jnp.where(per_image(condition, a), a, b), chosen, otherwise)
