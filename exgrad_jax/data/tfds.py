"""Data sets that TensorFlow Datasets has prepared as array_record. It needs no TensorFlow and downloads nothing."""

import dataclasses
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from exgrad_jax.data.classes import canonical
from exgrad_jax.data.dataset import Split, digest
from exgrad_jax.data.encoded import Encoded
from exgrad_jax.data.formats import local_path
from exgrad_jax.data.limits import check_classes
from exgrad_jax.data.splits import PART_NAMES, Source

_READ_AT_ONCE = 256


@dataclasses.dataclass(frozen=True, eq=False)
class _Records:
    location: str
    examples: Any
    image_key: str
    stamps: np.ndarray
    checksums: np.ndarray

    def read(self, index: int) -> bytes:
        return self.examples[int(index)][self.image_key]

    def name(self, index: int) -> str:
        return f"Record {index} of {self.location}"

    def old_identity(self, index: int) -> str:
        return str(self.checksums[index])


def read_tfds(name: str, test_only: bool) -> Source:
    builder, title = _builder(name), f"tfds:{name}"
    info = builder.info
    image_key, label_key = _keys(title, info)
    check_classes(title, info.features[label_key].num_classes)
    classes = tuple(map(canonical, info.features[label_key].names))
    if len(set(classes)) < len(classes):
        classes = tuple(f"{number} {name}" for number, name in enumerate(classes))
    is_cifar = info.name in ("cifar10", "cifar100") and "id" in info.features
    undecoded = {image_key: tfds.decode.SkipDecoding()}
    parts: dict[str, Split] = {}
    for split in sorted(info.splits.keys() & PART_NAMES.keys(), key=lambda split: PART_NAMES[split] == "train"):
        if test_only and parts and PART_NAMES[split] == "train":
            break
        examples = builder.as_data_source(split=split, decoders=undecoded)
        part = _split(f"{title}, split {split}", examples, image_key, label_key, is_cifar)
        if len(part):
            parts[PART_NAMES[split]] = part
    if not parts or not (test_only or "train" in parts):
        raise ValueError(f"{title} has the splits {sorted(info.splits)}, but a labelled one named train is needed.")
    return Source(f"tfds:{info.name}", classes, parts, ordered=is_cifar)


def _builder(name: str) -> Any:
    folder = local_path("--data=tfds:FOLDER", name)
    home = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    advice = (
        f"Prepare it once, where TensorFlow is installed: tfds build {name} --file_format=array_record. "
        "TFDS_DATA_DIR says where to look."
    )
    try:
        if (folder / "dataset_info.json").is_file():
            builder = tfds.builder_from_directory(folder)
        else:
            builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=home)
    except (tfds.core.registered.DatasetNotFoundError, ValueError) as error:
        raise OSError(f"tfds:{name} is not prepared in {home}.\n{advice}") from error
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise ValueError(f"{builder.data_dir} is in TFRecord or another format that cannot be read here.\n{advice}")
    return builder


def _keys(title: str, info: Any) -> tuple[str, str]:
    image, label = info.supervised_keys[:2] if info.supervised_keys else ("image", "label")
    features = dict(info.features.items())
    if not all(
        isinstance(key, str) and isinstance(features.get(key), kind)
        for key, kind in ((image, tfds.features.Image), (label, tfds.features.ClassLabel))
    ):
        raise ValueError(f"{title} has the features {sorted(features)}, but one image and its class label are needed.")
    return image, label


def _split(title: str, examples: Any, image_key: str, label_key: str, by_id: bool) -> Split:
    """The labelled records. TFDS marks those whose label is withheld with -1."""
    labels, checksums, ids = np.empty(len(examples), np.int32), np.empty(len(examples), np.uint32), []
    stamps = np.empty(len(examples), np.uint64)
    try:
        for start in range(0, len(examples), _READ_AT_ONCE):
            indices = list(range(start, min(start + _READ_AT_ONCE, len(examples))))
            for index, example in zip(indices, examples.__getitems__(indices), strict=True):
                labels[index], checksums[index] = example[label_key], zlib.crc32(example[image_key])
                stamps[index] = digest(example[image_key])
                ids += [example["id"]] if by_id else []
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"{title} is damaged or cut short ({error}). Prepare it again.") from error
    # Preparation shuffles the records; CIFAR's ids give back the archive's order.
    order = np.argsort(ids) if by_id else np.arange(len(labels))
    order = order[labels[order] >= 0]
    return Split(Encoded(_Records(title, examples, image_key, stamps, checksums), order), labels[order])
