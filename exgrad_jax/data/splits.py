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
    """What a reader found: the `parts` that the source has, among "train", "val" and "test"."""

    name: str
    classes: tuple[str, ...]
    parts: dict[str, Split]
    ordered: bool = False  # Papers test on the first N test images, so their order must stay.
    has_16_bits: bool = False  # Arrays were scaled by the bit depth.
    warnings: tuple[str, ...] = ()


def has_equal_classes(labels: np.ndarray) -> bool:
    """Whether the largest class is at most 1.1 times the smallest that is present."""
    counts = np.unique(labels, return_counts=True)[1]
    return not len(counts) or bool(10 * counts.max() <= 11 * counts.min())


def sample_order(labels: np.ndarray) -> np.ndarray:
    """An order in which the first N images, for every N, hold each class in proportion to its size.

    Each class keeps its own order. With about equal classes, the given order is kept altogether.
    """
    return np.arange(len(labels)) if has_equal_classes(labels) else _proportional(labels)


def in_sample_order(split: Split, rules: int) -> Split:
    """The split in a fixed shuffle whose first N images are its sample of size N."""
    order = _interleave(split.labels)
    return split.take(order[sample_order(split.labels[order])] if rules > 1 else order)


def divide(source: Source, train_size: int | None, val_size: int | None, test_size: int | None, rules: int) -> Dataset:
    """Makes the three parts, each in an order whose first N images are its sample of size N."""
    _check(source)
    train, val, test = source.parts["train"], source.parts.get("val"), source.parts.get("test")
    # Decided once, from all the training images: a small part of equal classes may be uneven through rounding.
    is_balanced = rules == 1 or has_equal_classes(train.labels)
    rest = np.arange(len(train))
    test_rule, val_rule = "the given test split", "the given validation split"
    if test is None and val is not None:
        test, val, test_rule = val, None, val_rule
    if test is None:
        size = min(_MOST_TEST, max(1, len(rest) // 5))
        held, rest = _hold_out(train.labels, rest, size, is_balanced, "the test part")
        test, test_rule = train.take(held), f"a fixed {len(held):,} of the {len(train):,} images, drawn by class"
    elif not source.ordered:
        test = in_sample_order(test, rules)
    if val is None:
        size = val_size or min(_HELD_OUT, max(1, len(rest) // 10))
        held, rest = _hold_out(train.labels, rest, size, is_balanced, "--val-size")
        val = train.take(held)
        val_rule = f"the training images, {'balanced by class' if is_balanced else 'in proportion to the classes'}"
    else:
        val = in_sample_order(val, rules)

    present = len(np.unique(train.labels))
    if train_size is not None and train_size < present:
        raise ValueError(f"--train-size={train_size} cannot cover the {present} classes. Give at least {present}.")
    train = train.take(_first(rest[_interleave(train.labels[rest])], train_size, "--train-size"))
    val = val.take(_first(np.arange(len(val)), val_size, "--val-size"))
    if test_size is not None and test_size < len(test):
        kind = "class-balanced" if rules == 1 or has_equal_classes(test.labels) else "stratified"
        test_rule = f"the first of {test_rule}" if source.ordered else f"a {kind} sample of {test_rule}"
    test = test.take(_first(np.arange(len(test)), test_size, "--test-size"))
    train_rule = "all the others" if len(train) == len(rest) else f"a class-balanced sample of the other {len(rest):,}"
    rule = (
        f"The {len(test):,} test images are {test_rule}, the {len(val):,} validation images come from {val_rule}, "
        f"and the {len(train):,} trained on are {train_rule}."
    )
    return Dataset(source.name, source.classes, train, val, test, rule, source.warnings + _empty_classes(source), rules)


def _check(source: Source) -> None:
    check_classes(source.name, len(source.classes))
    for name, part in source.parts.items():
        if not len(part):
            raise ValueError(f"{source.name}: the {name} split has no images. Fill it or remove it.")
        if len(unseen := np.setdiff1d(part.labels, source.parts["train"].labels)):
            raise ValueError(
                f"{source.name}: class {source.classes[unseen[0]]!r} is in the {name} split but has no training "
                "image. Add some, or leave the class out."
            )


def _empty_classes(source: Source) -> tuple[str, ...]:
    """A warning if some classes have no image."""
    empty = np.setdiff1d(np.arange(len(source.classes)), source.parts["train"].labels)
    if not len(empty):
        return ()
    others = f" (nor have {len(empty) - 1:,} more)" if len(empty) > 1 else ""
    return (
        f"{source.name}: class {source.classes[empty[0]]!r} has no images{others}, but is one of the model's "
        f"{len(source.classes):,} outputs. Labels count from 0: renumber them, or choose classes with --class-list.",
    )


def _ranks(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's position in a fixed shuffle of its class, and a number that breaks ties between classes.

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


def _proportional(labels: np.ndarray) -> np.ndarray:
    """Sorts by (position in the class + u) / size of the class, with u uniform in [0, 1).

    A class of n images then has n * t of them below any key t, on average. With a constant u, all the classes of one
    image would enter a sample together.
    """
    by_class = np.argsort(labels, kind="stable")
    grouped = labels[by_class]
    first, end = np.searchsorted(grouped, grouped), np.searchsorted(grouped, grouped, side="right")
    keys = (np.arange(len(labels)) - first + np.random.RandomState(1).random_sample(len(labels))) / (end - first)
    return by_class[np.argsort(keys, kind="stable")]


def _hold_out(
    labels: np.ndarray, pool: np.ndarray, size: int, is_balanced: bool, what: str
) -> tuple[np.ndarray, np.ndarray]:
    """Divides `pool` into `size` indices, in sample order, and the rest, in which every class remains."""
    labels = labels[pool]
    rank, tie = _ranks(labels)
    counts = np.bincount(labels)[labels]
    if is_balanced:
        # Classes give equally until they have given a fifth of their images, and in proportion after that.
        order = np.lexsort((tie, rank, np.maximum(rank / counts, 0.2)))
    else:
        order = _interleave(labels)
        order = order[_proportional(labels[order])]
    spare = order[(rank < counts - 1)[order]]
    if size > len(spare):
        raise ValueError(
            f"{what} needs {size:,} images, but only {len(spare):,} can be held out with every class left to train "
            "on. Hold out fewer, or add images."
        )
    held = spare[:size]
    if is_balanced:
        held = np.sort(held)
        held = held[_interleave(labels[held])]
    return pool[held], np.delete(pool, held)


def _first(order: np.ndarray, size: int | None, flag: str) -> np.ndarray:
    if size is not None and size > len(order):
        raise ValueError(f"{flag}={size} is more than the {len(order):,} images available. Lower it or leave it out.")
    return order[:size]
