import itertools
import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from exgrad_jax.data.fitting import read_test_set
from exgrad_jax.data.sources import load_dataset
from exgrad_jax.data.stream import stream_batches
from tests.data.samples import numbered, numbers


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Prepares numbered images of class i mod 3 with TFDS itself, and returns their folder."""
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    def prepare(title="toys", splits=("train", "test"), withheld=(), label="label"):
        class Toys(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            name = title
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                classes = tfds.features.ClassLabel(names=["ox", "ant", "bee"])
                features = {"id": tfds.features.Text(), "image": tfds.features.Image(), label: classes}
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, _):
                return {split: self._generate_examples(split, 30 * place) for place, split in enumerate(splits)}

            def _generate_examples(self, split, start):
                for i, image in enumerate(numbered(30, start)):
                    number = -1 if split in withheld else i % 3
                    yield i, {"id": f"{split}_{i:05}", "image": Image.fromarray(image), label: number}

        builder = Toys(data_dir=tmp_path / "tfds", file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        return tmp_path / "tfds" / title / "1.0.0"

    return prepare


@pytest.mark.parametrize("image_size", [None, 6])
def test_a_prepared_set_is_read_by_name_or_folder(prepare, image_size):
    folder = prepare()
    data = load_dataset("tfds:toys", image_size=image_size)
    assert data.classes == ("ox", "ant", "bee")
    assert (data.train.pixels is None) == (image_size is not None)
    assert sorted(numbers(data.train) + numbers(data.val)) == list(range(30))
    assert sorted(numbers(data.test)) == list(range(30, 60))
    np.testing.assert_array_equal(data.train.labels, np.array(numbers(data.train)) % 3)
    assert load_dataset(f"tfds:{folder}", image_size=image_size).fingerprint() == data.fingerprint()


def test_many_threads_stream_each_record_with_its_label(prepare):
    prepare()
    split = load_dataset("tfds:toys", image_size=6).train
    with stream_batches(split, batch_size=9, seed=0, first_step=0, resized_crop=True, workers=8) as batches:
        for images, labels in itertools.islice(batches, 40):
            np.testing.assert_array_equal(labels, np.array(numbers(images)) % 3)


def test_a_test_split_alone_is_enough_to_evaluate_on(prepare):
    prepare(splits=("test",))
    test, *_ = read_test_set("tfds:toys", classes=("bee", "ant", "ox"), image_shape=(8, 8, 3))
    assert len(test) == 30 and test.labels.tolist() == [2 - number % 3 for number in numbers(test)]


def test_cifar_regains_the_archives_order(prepare):
    prepare("cifar10")
    assert numbers(load_dataset("tfds:cifar10", test_size=5).test) == [30, 31, 32, 33, 34]


def test_a_test_split_without_labels_gives_way_to_validation(prepare):
    prepare(splits=("train", "validation", "test"), withheld=("test",))
    assert sorted(numbers(load_dataset("tfds:toys").test)) == list(range(30, 60))


def test_a_missing_or_tfrecord_copy_says_how_to_prepare_one(prepare):
    info = prepare() / "dataset_info.json"
    for name in ("mnist", "no such thing"):
        with pytest.raises(OSError, match=f"tfds:{name} is not prepared.*\n.*--file_format=array_record"):
            load_dataset(f"tfds:{name}")
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "tfrecord"}))
    with pytest.raises(ValueError, match="TFRecord.*\n.*--file_format=array_record"):
        load_dataset("tfds:toys")


def test_a_set_without_class_labels_lists_its_features(prepare):
    prepare(label="kind")
    with pytest.raises(ValueError, match="'id', 'image', 'kind'"):
        load_dataset("tfds:toys")


def test_a_truncated_shard_is_named(prepare):
    shard = next(prepare().glob("*test.array_record*"))
    shard.write_bytes(shard.read_bytes()[:500])
    with pytest.raises(ValueError, match="split test is damaged"):
        load_dataset("tfds:toys")
