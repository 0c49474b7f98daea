"""What an evaluation attack is: it proposes a point, receives the model's output there, and proposes the next one.

The rows of a batch are at different steps and have different targets, so an attack must treat each row separately.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from exgrad_jax.attacks import norms
from exgrad_jax.attacks.budget import STANDARD, Budget
from exgrad_jax.attacks.classifier import ModelOutput
from exgrad_jax.attacks.losses import Loss
from exgrad_jax.attacks.threat import Threat, per_image


class Batch(NamedTuple):
    """Each row's clean image, label, target class and random key."""

    image: jax.Array
    label: jax.Array
    target: jax.Array
    key: jax.Array


@dataclasses.dataclass(frozen=True)
class EvaluationAttack(abc.ABC):
    """An attack, as pure functions of a state. The state's field `point` holds the images to evaluate next."""

    threat: Threat
    budget: Budget = STANDARD

    losses: ClassVar[tuple[Loss | None, ...]]  # whose gradient each pass needs, in rotation; None is a forward pass
    check_every: ClassVar[int]  # passes between checks for a success; a multiple of `len(losses)`
    targeted: ClassVar[bool] = False  # whether it runs once for each of the likeliest wrong classes
    stays_in_ball: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not self.supports(self.threat.norm):
            supported = " or ".join(repr(norm) for norm in norms.NAMES if self.supports(norm))
            raise ValueError(
                f"{type(self).__name__} does not support norm={self.threat.norm!r}. Use {supported}, or leave this "
                "attack out."
            )

    @property
    @abc.abstractmethod
    def passes(self) -> int:
        """Through the model, for one image, target and start."""

    @property
    def restarts(self) -> int:
        return 1

    def supports(self, norm: str) -> bool:
        """An attack that uses only the methods of `Threat` supports every norm."""
        return True

    @abc.abstractmethod
    def start(self, batch: Batch) -> Any:
        """The state before the first pass."""

    @abc.abstractmethod
    def update(self, batch: Batch, state: Any, output: ModelOutput, count: jax.Array) -> Any:
        """The next state, given the `output` at `state.point` and each row's `count` of earlier passes."""

    def succeeds(self, batch: Batch, point: jax.Array, output: ModelOutput) -> jax.Array:
        """Whether `point` is an adversarial image."""
        return output.misclassified


def choose(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    """`where`, row by row, on two pytrees of batches."""
    return jax.tree.map(lambda a, b: jnp.where(per_image(condition, a), a, b), chosen, otherwise)
