"""Each image's verdict under each attack, and the cascade: which attack still has to try which images.

An image is robust if it is classified correctly and survives every attack. So each stage of AutoAttack needs only the
images that the earlier stages left. Importing this does not import JAX.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from exgrad_jax.attacks.catalog import ATTACKS, AUTOATTACK

UNTRIED, BROKEN, SURVIVED = -1, 0, 1


def margin_of(attack: str) -> str:
    """The name under which `Verdicts.numbers` holds an attack's least margins."""
    return f"{attack}.margin"


class Verdicts:
    """The verdicts on `count` images, for one model and threat.

    Attributes:
        table: for "clean" and for any attack's name, `int8[count]`. A column is untried when it is first used.
        numbers: `float32[count]` in the same way, for what is not a verdict, such as `margin_of` an attack.
    """

    def __init__(self, count: int) -> None:
        self.table: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(count, UNTRIED, np.int8))
        self.numbers: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(count, UNTRIED, np.float32))

    def record(self, name: str, indices: ArrayLike, broken: ArrayLike, margins: ArrayLike | None = None) -> None:
        """Stores the verdicts of one attack. For "clean", `broken` means misclassified."""
        self.table[name][np.asarray(indices, int)] = np.where(broken, BROKEN, SURVIVED)
        if margins is not None:
            self.numbers[margin_of(name)][np.asarray(indices, int)] = margins

    def arrays(self, attack: str) -> dict[str, np.ndarray]:
        """All that is kept of an attack, by name: its verdicts, and then its numbers."""
        names = [margin_of(attack)] if attack in (*ATTACKS, "screen") else []
        names += ["rand.clean", "rand.robust"] if attack == "rand" else []
        return {attack: self.table[attack]} | {name: self.numbers[name] for name in names}

    def untried(self, name: str, indices: ArrayLike, after: Iterable[str] = ()) -> np.ndarray:
        """The `indices` that `name` has not tried, except those misclassified or broken by an attack in `after`."""
        indices = np.asarray(indices, int)
        already_broken = (self._columns(after, indices) == BROKEN).any(axis=0)
        return indices[(self.table[name][indices] == UNTRIED) & ~already_broken]

    def survivors(self, names: Iterable[str], indices: ArrayLike) -> np.ndarray | None:
        """Whether each image is correct when clean and under all of `names`; None until that is known for every one."""
        columns = self._columns(names, np.asarray(indices, int))
        survived, broken = (columns == SURVIVED).all(axis=0), (columns == BROKEN).any(axis=0)
        return survived if np.all(survived | broken) else None

    def pending(
        self, names: Iterable[str], indices: ArrayLike, stages: Sequence[str] = AUTOATTACK
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yields in order each attack that `names` still need, with the indices that it has to try.

        Record "clean" beforehand, and each attack's verdicts before asking for the next.

        Args:
            names: single attacks, which get every correctly classified image, and "autoattack".
            indices: the images to evaluate.
            stages: the attacks that "autoattack" stands for. Each gets only what the earlier ones left.
        """
        names = list(names)
        others = [name for name in names if name not in ("clean", "autoattack")]
        for name in dict.fromkeys(["pgd", *stages, *others]):
            if name in names:
                remaining = self.untried(name, indices)
            elif name in stages and "autoattack" in names:
                remaining = self.untried(name, indices, after=stages[: stages.index(name)])
            else:
                continue
            if len(remaining):
                yield name, remaining

    def _columns(self, names: Iterable[str], indices: np.ndarray) -> np.ndarray:
        """The verdicts under "clean" and under `names`, one row each; "autoattack" stands for its stages."""
        attacks = [attack for name in names for attack in (AUTOATTACK if name == "autoattack" else [name])]
        return np.stack([self.table[name][indices] for name in ("clean", *attacks)])
