"""How a source's images become the training, validation and test parts, the same for every seed.

The orders come from `RandomState`, whose stream NumPy keeps the same in every version.
"""

import dataclasses

import numpy as np

from exgrad_jax.data.dataset import Dataset, Split
from exgrad_jax.data.limits import check_classes

PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HELD_OUT = 1000
_MOST_TEST = 10_000


@dataclasses.dataclass(frozen=True)
class Source:
    """The parts that a source brings. `ordered` marks a test set whose first N images are the customary sample."""

    name: str
    classes: tuple[str, ...]
    train: Split
    val: Split | None = None
    test: Split | None = None
    ordered: bool = False

    @property
    def parts(self) -> dict[str, Split]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: part for name, part in named.items() if part is not None}


def divide(source: Source, train_size: int | None, val_size: int | None, test_size: int | None) -> Dataset:
    """Makes the three parts, each in an order whose first N images are its sample of size N."""
    _check(source)
    train, val, test = source.train, source.val, source.test
    rest = np.arange(len(train))
    test_rule, val_rule = "the given test split", "the given validation split"
    if test is None and val is not None:
        test, val, test_rule = val, None, val_rule
    if test is None:
        held, rest = _hold_out(train.labels, rest, min(_MOST_TEST, max(1, len(rest) // 5)), "the test part")
        test, test_rule = train.take(held), f"a fixed {len(held):,} of the {len(train):,} images, drawn by class"
    if val is None:
        size = val_size or min(_HELD_OUT, max(1, len(rest) // 10))
        held, rest = _hold_out(train.labels, rest, size, "--val-size")
        val, val_rule = train.take(held), "the training images, balanced by class"

    present = len(np.unique(train.labels))
    if train_size is not None and train_size < present:
        raise ValueError(f"--train-size={train_size} cannot cover the {present} classes. Give at least {present}.")
    train = train.take(_first(rest[_interleave(train.labels[rest])], train_size, "--train-size"))
    val = val.take(_first(_interleave(val.labels), val_size, "--val-size"))
    test_order = np.arange(len(test)) if source.ordered else _interleave(test.labels)
    if test_size is not None and test_size < len(test):
        test_rule = f"{'the first' if source.ordered else 'a class-balanced sample'} of {test_rule}"
    test = test.take(_first(test_order, test_size, "--test-size"))
    train_rule = "all the others" if len(train) == len(rest) else f"a class-balanced sample of the other {len(rest):,}"
    rule = (
        f"The {len(test):,} test images are {test_rule}, the {len(val):,} validation images come from {val_rule}, "
        f"and the {len(train):,} trained on are {train_rule}."
    )
    return Dataset(source.name, source.classes, train, val, test, rule)


def _check(source: Source) -> None:
    check_classes(source.name, len(source.classes))
    for name, part in source.parts.items():
        if not len(part):
            raise ValueError(f"{source.name}: the {name} split has no images. Fill it or remove it.")
        if len(unseen := np.setdiff1d(part.labels, source.train.labels)):
            raise ValueError(
                f"{source.name}: class {source.classes[unseen[0]]!r} is in the {name} split but has no training "
                "image. Add some, or leave the class out."
            )


def _ranks(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's place in a fixed shuffle of its class, and a number that breaks ties between classes.

    Both ignore how the classes are mixed, so that an array and class folders of the same images agree.
    """
    random = np.random.RandomState(0)
    by_class = np.argsort(labels, kind="stable")
    grouped = labels[by_class]
    shuffled = by_class[np.lexsort((random.permutation(len(labels)), grouped))]
    rank, tie = np.empty((2, len(labels)), np.int64)
    rank[shuffled] = np.arange(len(labels)) - np.searchsorted(grouped, grouped)
    tie[shuffled] = random.permutation(len(labels))
    return rank, tie


def _interleave(labels: np.ndarray) -> np.ndarray:
    """One image of every class, then a second of every class that has one, and so on."""
    rank, tie = _ranks(labels)
    return np.lexsort((tie, rank))


def _hold_out(labels: np.ndarray, pool: np.ndarray, size: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Divides `pool` into `size` class-balanced indices and the rest, in which every class remains."""
    labels = labels[pool]
    rank, tie = _ranks(labels)
    counts = np.bincount(labels)[labels]
    # Balance must not drain a rare class: beyond a fifth of a class, all give in proportion.
    order = np.lexsort((tie, rank, np.maximum(rank / counts, 0.2)))
    spare = order[(rank < counts - 1)[order]]
    if size > len(spare):
        raise ValueError(
            f"{what} needs {size:,} images, but only {len(spare):,} can be held out with every class left to train "
            "on. Hold out fewer, or add images."
        )
    return pool[np.sort(spare[:size])], np.delete(pool, spare[:size])


def _first(order: np.ndarray, size: int | None, flag: str) -> np.ndarray:
    if size is not None and size > len(order):
        raise ValueError(f"{flag}={size} is more than the {len(order):,} images available. Lower it or leave it out.")
    return order[:size]
