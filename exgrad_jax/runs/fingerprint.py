"""Recognises a model, a loss or an optimizer by what it computes on fixed inputs.

A hash would change with the last bit, and so with the hardware. A fingerprint keeps a few numbers that summarise each
result, and how far rounding may move them.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

FLOAT32_ROUNDING = 4e-6
_LEAST_TOLERANCE = 2e-4
_PROJECTIONS = 4

Results = Iterable[Sequence[Any]]  # each result is a list of arrays


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    values: list[list[float]]  # for each result, the logarithm of its norm and its direction's random projections
    tolerances: list[float]
    # Summaries of the numbers in the code, under the versions that traced it. Other versions may trace other numbers.
    constants: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    @classmethod
    def measure(
        cls, compute: Callable[[float], Results], rounding: float = FLOAT32_ROUNDING, least: float = _LEAST_TOLERANCE
    ) -> "Fingerprint":
        """`compute(amount)` must `jitter` its inputs by that amount, which shows how much it magnifies rounding."""
        exact, jittered = (np.array([_summary(result) for result in compute(amount)]) for amount in (0.0, rounding))
        tolerances = least + 10 * np.abs(exact - jittered).max(axis=1)
        return cls(exact.round(7).tolist(), tolerances.round(7).tolist())

    def with_constants(self, versions: str, arrays: Sequence[np.ndarray]) -> "Fingerprint":
        """Fixed inputs can miss a threshold, or the weight of one class among many. The code's own numbers cannot."""
        summaries = {tuple(_summary([array])) for array in arrays}
        return dataclasses.replace(self, constants={versions: np.ravel(sorted(summaries)).round(7).tolist()})

    def matches(self, other: "Fingerprint") -> bool:
        if np.shape(self.values) != np.shape(other.values):
            return False
        for versions in self.constants.keys() & other.constants.keys():
            own, others = self.constants[versions], other.constants[versions]
            if len(own) != len(others) or not np.allclose(own, others, 0, _LEAST_TOLERANCE):
                return False
        gaps = np.abs(np.subtract(self.values, other.values)).max(axis=1)
        return bool(np.all(gaps <= np.maximum(self.tolerances, other.tolerances)))


def noise(shape: Sequence[int], seed: int = 0) -> np.ndarray:
    """Normal float32 numbers, the same on every machine."""
    return np.resize(np.roll(_normal_numbers(), 7919 * seed), shape)


def jitter(array: Any, amount: float) -> np.ndarray:
    return np.asarray(array * (1 + amount * noise(np.shape(array), seed=-1)), np.float32)


@functools.cache
def _normal_numbers() -> np.ndarray:
    # The length is a prime, so the numbers do not repeat along any axis of a large array.
    return np.random.RandomState(0).standard_normal(65_537).astype(np.float32)


def _summary(arrays: Sequence[Any]) -> list[float]:
    squares, projections = 0.0, np.zeros(_PROJECTIONS)
    for number, array in enumerate(arrays):
        flat = np.nan_to_num(np.ravel(array).astype(float), posinf=0, neginf=0)
        squares += flat @ flat
        projections += [flat @ noise(flat.shape, 1000 + _PROJECTIONS * number + i) for i in range(_PROJECTIONS)]
    norm = np.sqrt(squares) + 1e-12
    return [np.log(norm), *projections / norm]
