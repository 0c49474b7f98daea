import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exgrad_jax.data.sources import load_dataset, read_dataset
from exgrad_jax.data.splits import sample_order
from tests.data.samples import arrays, noise, numbered, numbers, run_python


@pytest.mark.parametrize(("count", "held"), [(500, 50), (12_000, 1000)])
def test_a_balanced_tenth_or_thousand_is_held_out(count, held):
    data = load_dataset(arrays(count, classes=10))
    assert np.bincount(data.val.labels).tolist() == [held // 10] * 10
    assert sorted(numbers(data.train) + numbers(data.val)) == list(range(count))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(2, 40), min_size=2, max_size=6), st.data())
def test_smaller_sizes_are_prefixes_that_share_no_image(counts, draw):
    labels = np.random.RandomState(0).permutation(np.repeat(np.arange(len(counts)), counts))
    total = len(labels)
    source = {"x_train": numbered(total), "y_train": labels, "x_test": numbered(total, total), "y_test": labels}
    full = load_dataset(source)
    train_size, test_size = draw.draw(st.integers(len(counts), len(full.train))), draw.draw(st.integers(1, total))
    small = load_dataset(source, train_size=train_size, test_size=test_size)

    assert numbers(small.val) == numbers(full.val)
    assert numbers(small.train) == numbers(full.train)[:train_size]
    assert numbers(small.test) == numbers(full.test.take(np.arange(test_size)))
    assert sorted(numbers(full.train) + numbers(full.val) + numbers(full.test)) == list(range(2 * total))
    assert set(small.train.labels) == set(labels)
    for part in (small.train, small.val, small.test):
        assert part.labels.dtype == np.int32
        assert part.labels.tolist() == [labels[number % total] for number in numbers(part)]
    drawn, available = (np.bincount(data.train.labels) for data in (small, full))
    assert ((drawn >= drawn.max() - 1) | (drawn == available)).all()


def test_unequal_classes_are_held_out_in_proportion():
    data = load_dataset(arrays(1000, classes=2) | {"y_train": np.arange(1000) < 20})
    assert np.bincount(data.val.labels).tolist() == [98, 2]


def test_every_sample_holds_each_class_in_proportion():
    labels = np.repeat([0, 1, 2], [700, 250, 50])
    order = sample_order(labels)
    assert sorted(order) == list(range(1000))
    drawn = np.cumsum(np.eye(3)[labels[order]], 0)
    assert np.abs(drawn - np.arange(1, 1001)[:, None] * [0.7, 0.25, 0.05]).max() < 2


def test_classes_of_one_image_enter_a_sample_at_the_same_rate_as_others():
    labels = np.concatenate([np.zeros(500, int), np.arange(1, 501)])
    assert 80 < np.count_nonzero(labels[sample_order(labels)[:200]]) < 120


def test_labels_that_skip_a_number_can_be_mended_with_a_class_list(tmp_path):
    source = arrays() | {"y_train": np.arange(60) % 3 * 2, "y_test": np.arange(12) % 3 * 2}
    assert "class '1' has no images (nor have 1 more)" in read_dataset(source).warnings[0]
    (listed := tmp_path / "classes.txt").write_text("0\n2\n4")
    data = read_dataset(source, class_list=listed)
    assert (data.classes, data.warnings) == (("0", "2", "4"), ())


def test_the_splits_of_the_digits_never_change():
    # Stored runs hold these hashes: a new order would make every one of them refuse its own data.
    expected = {"train": "67b53bc1cc89f732", "val": "b1731af0905d9da2", "test": "70466b2337929b7b"}
    assert load_dataset("digits").fingerprint() == expected


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    data, reference = load_dataset("digits"), load_digits()
    ours = [
        (*np.rint(image.ravel() / 255 * 16), label)
        for part in (data.train, data.val, data.test)
        for image, label in zip(part.pixels, part.labels, strict=True)
    ]
    assert data.image_shape == (8, 8, 1)
    assert sorted(ours) == sorted(map(tuple, np.column_stack([reference.data, reference.target])))


def test_the_digits_load_no_heavy_library():
    script = "import sys; from exgrad_jax.data import sources, stream; sources.load_dataset('digits');"
    heavy = "{'sklearn', 'tensorflow_datasets', 'grain', 'pooch', 'PIL', 'jax'}"
    assert run_python("-c", script + f"print({heavy} & set(sys.modules))") == "set()"


def test_a_given_validation_split_is_used_whole_unless_a_size_is_set():
    source = arrays() | {"x_val": numbered(9, 900), "y_val": np.arange(9) % 3}
    data = load_dataset(source)
    assert sorted(numbers(data.val)) == list(range(900, 909))
    assert sorted(numbers(data.train)) == list(range(60))
    assert sorted(load_dataset(source, val_size=3).val.labels) == [0, 1, 2]


@pytest.mark.parametrize(
    ("option", "value"),
    [("train_size", 55), ("train_size", 2), ("val_size", 58), ("val_size", 0), ("test_size", 13), ("test_size", -1)]
    + [("class_count", 4), ("image_size", 0), ("image_size", 5000)],
)
def test_an_impossible_size_is_refused_by_its_flag(option, value):
    with pytest.raises(ValueError, match="--" + option.replace("_", "-")):
        load_dataset(arrays(), **{option: value})


def test_a_changed_pixel_or_label_changes_that_fingerprint_alone():
    before = load_dataset(arrays()).fingerprint()
    for key, place in (("x_test", (3, 4, 5, 1)), ("y_test", 0)):
        source = arrays()
        source[key][place] += 1
        after = load_dataset(source).fingerprint()
        assert [part for part in before if before[part] != after[part]] == ["test"]


def test_channel_moments_are_those_of_the_training_part():
    images = noise(60, 160, 160, 3)
    images[..., 2] = 51
    data = load_dataset(arrays() | {"x_train": images, "x_test": noise(12, 160, 160, 3) // 2})
    mean, deviation = data.channel_moments()
    pixels = data.train.pixels.reshape(-1, 3) / 255
    np.testing.assert_allclose(mean, pixels.mean(0))
    np.testing.assert_allclose(deviation, [*pixels.std(0)[:2], 1])


def test_chosen_classes_keep_their_images_under_new_numbers():
    data = load_dataset(arrays(60, 12, 6), class_count=3)
    assert len(data.classes) == 3 and len(data.test) == 6
    assert [data.classes[label] for label in data.train.labels] == [str(n % 6) for n in numbers(data.train)]
    assert load_dataset(arrays(), class_count=3).fingerprint() == load_dataset(arrays()).fingerprint()


def test_image_size_resizes_arrays_too():
    data = load_dataset(arrays(), image_size=12)
    assert data.train.pixels.shape == (54, 12, 12, 3)
    assert numbers(data.train) == numbers(load_dataset(arrays()).train)
