"""A run's data, and the images to test it on: its own, or others that are matched to its classes."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from exgrad_jax.attacks.classifier import batches
from exgrad_jax.data.crops import Framing
from exgrad_jax.data.dataset import RULES, Dataset, Split, pixel_digests
from exgrad_jax.data.extra import Extra
from exgrad_jax.data.fitting import read_test_set
from exgrad_jax.data.sources import read_dataset
from exgrad_jax.data.splits import sample_order
from exgrad_jax.models.building import open_timm
from exgrad_jax.runs import files
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import FROM_PYTHON, RunRecord, short_hash

_TRAINING_HASHES = "training-hashes.npz"
_DECODED_AT_ONCE = 64


@dataclasses.dataclass(frozen=True, eq=False)
class EvaluationSet:
    split: Split
    fingerprint: str
    order: np.ndarray  # the first N of these indices are the sample of N images
    warnings: tuple[str, ...] = ()
    dataset: Dataset | None = None  # if these are the run's own test images
    content: str | None = None  # for an outside model, a hash that ignores its crop and its order of classes

    @classmethod
    def of(cls, dataset: Dataset) -> "EvaluationSet":
        # The first rules put the test images in an order whose samples gave every class the same weight.
        order = sample_order(dataset.test.labels) if dataset.rules == 1 else np.arange(len(dataset.test))
        return cls(dataset.test, dataset.test.fingerprint(), order, dataset=dataset)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.split.store.shape

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        """These images as floats in [0, 1]. No more than these are ever decoded or converted."""
        return as_floats(self.split.images(indices))

    def sample(self, size: int | None) -> np.ndarray:
        if size is not None and not 1 <= size <= len(self.order):
            raise ValueError(f"--test-size={size} must be from 1 to {len(self.order):,}, the size of the test set.")
        return self.order[:size]


def as_floats(pixels: np.ndarray) -> np.ndarray:
    return np.divide(pixels, 255, dtype=np.float32)


def open_dataset(config: Config, data: Any = None, classes: Sequence[str] | None = None, rules: int = RULES) -> Dataset:
    """The data of a config, or `data` in its place, with the whole test set."""
    if isinstance(data, Dataset):
        return data
    return read_dataset(
        _source(config, data),
        train_size=config.train_size,
        val_size=config.val_size,
        image_size=config.image_size,
        bit_depth=config.bit_depth,
        class_list=config.class_list,
        class_count=None if config.class_list else config.class_count,
        classes=classes,
        rules=rules,
        framing=Framing.of(config.resize, config.interpolation),
    )


def with_timm_framing(config: Config) -> Config:
    """The config, with the size and the crop that its timm model expects wherever it gives none."""
    framing = open_timm(config.model).framing(config.image_size)
    return config.updated(**{name: getattr(config, name) or own for name, own in framing.items()})


def open_test_set(
    record: RunRecord, data: Any = None, bit_depth: int | None = None, test_list: Any = None
) -> EvaluationSet:
    """The run's own test images if `data` holds them. Otherwise all the test images in `data`, or those listed."""
    record, own = record.with_config(bit_depth=bit_depth or record.config.bit_depth), record.dataset
    config, is_other = record.config, data is not None or bool(test_list)
    if record.outside or test_list:
        test = other_test_set(record, _source(config, data), test_list or (own.test_list if data is None else None))
        if is_other or test.fingerprint == own.fingerprint["test"]:
            return test
    else:
        with contextlib.suppress(*[ValueError, OSError] if is_other else []):  # other data need not be fit to train on
            dataset = open_dataset(config, data, record.classes, own.rules)
            if dataset.classes == record.classes and dataset.test.fingerprint() == own.fingerprint["test"]:
                return EvaluationSet.of(dataset)
    if not is_other:
        raise ValueError(
            f"The test images in {config.data} have changed since the run. Give the original ones with --data, or "
            "name these with --data to evaluate on them all the same."
        )
    return other_test_set(record, data)


def other_test_set(record: RunRecord, data: Any, test_list: Any = None) -> EvaluationSet:
    """The test images in `data`, matched to the run's classes and brought to its shape."""
    config = record.config
    split, warnings, originals = read_test_set(
        data,
        classes=record.classes,
        image_shape=record.dataset.image_shape,
        image_size=config.image_size,
        bit_depth=config.bit_depth,
        class_subset=bool(config.class_list or config.class_count),
        framing=Framing.of(config.resize, config.interpolation),
        test_list=test_list,
    )
    # The images and labels that a run was trained beside leave no doubt.
    if not record.outside and split.fingerprint() == record.dataset.fingerprint["test"]:
        warnings = []
    content = _content(originals, record.classes) if record.outside else None
    return EvaluationSet(split, split.fingerprint(), np.arange(len(split)), tuple(warnings), content=content)


def _content(originals: Split, classes: Sequence[str]) -> str:
    names = (classes[label] for label in originals.labels)
    return short_hash(sorted(zip(originals.digests().tolist(), names, strict=True)))


def _source(config: Config, data: Any) -> Any:
    if data is None and config.data.startswith(FROM_PYTHON):
        raise ValueError("This run's data was passed from Python. Give it again: --data=PATH, or data=... in Python.")
    return config.data if data is None else data


def training_hashes(dataset: Dataset, extra: Extra | None) -> np.ndarray:
    """A hash of each image that a run learns from, or chooses its checkpoint by."""
    parts = [dataset.train.digests(), dataset.val.digests(), *([extra.digests()] if extra else [])]
    return np.unique(np.concatenate(parts))


def store_training_hashes(run: Run, hashes: np.ndarray) -> None:
    """Keeps the hashes in the run's folder, so that any test set can be checked against them later."""
    if not (path := run.path / _TRAINING_HASHES).exists():
        files.write_arrays(path, {"hashes": hashes})


def stored_training_hashes(run: Run) -> np.ndarray:
    if not (path := run.path / _TRAINING_HASHES).exists():
        return np.zeros(0, np.uint64)
    return files.read_arrays(path, "Delete it: the next evaluation on the run's own data writes it again.")["hashes"]


def also_in_training(run: Run, test: EvaluationSet) -> np.ndarray:
    """Which test images the run has learnt from. Formats 1 and 2 stored no hashes, so there it takes the run's data."""
    if test.dataset:
        store_training_hashes(run, training_hashes(test.dataset, None))
    hashes = stored_training_hashes(run)
    found = np.isin(test.split.digests(), hashes)
    if len(hashes) and not test.dataset and test.split.pixels is None:
        # The run may have hashed its files' pixels, not their bytes.
        for part in batches(np.arange(len(found)), _DECODED_AT_ONCE):
            found[part] |= np.isin(pixel_digests(test.split.images(part)), hashes)
    return found


def leak_warning(leaked: int, images: int) -> str:
    return (
        f"{leaked:,} of the {images:,} test images are also among the training images, byte for byte. Accuracy on "
        "new images may be lower."
    )
