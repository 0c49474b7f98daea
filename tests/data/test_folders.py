import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from exgrad_jax.data import decoding, folders
from exgrad_jax.data.sources import load_dataset, read_dataset
from tests.data.samples import named, noise, numbers, write_classes, write_image

THREE = {"ant": 10, "bee": 10, "cat": 10}


@pytest.mark.parametrize("image_size", [None, 6])
def test_given_splits_are_used_and_labels_follow_the_names(tmp_path, image_size):
    train = write_classes(tmp_path / "train", THREE)
    val = write_classes(tmp_path / "valid", {"ant": 1, "cat": 2}, 100)
    test = write_classes(tmp_path / "Test", {"bee": 3, "cat": 2}, 200)
    data = load_dataset(tmp_path, image_size=image_size)
    assert (named(data, data.train), named(data, data.val), named(data, data.test)) == (train, val, test)
    assert (data.train.pixels is None) == (image_size is not None)


def test_an_extra_test_class_is_refused_by_name(tmp_path):
    write_classes(tmp_path / "train", THREE), write_classes(tmp_path / "test", {"ant": 1, "dog": 1})
    with pytest.raises(ValueError, match="class 'dog'"):
        load_dataset(tmp_path)


def test_val_is_the_test_set_when_there_is_no_other(tmp_path):
    train, val = write_classes(tmp_path / "train", THREE), write_classes(tmp_path / "val", THREE, 100)
    data = load_dataset(tmp_path)
    assert named(data, data.test) == val
    assert named(data, data.train) | named(data, data.val) == train
    assert "test images are the given validation split" in data.split_rule


def test_class_folders_alone_are_divided_with_no_image_in_two_parts(tmp_path, monkeypatch):
    written = write_classes(tmp_path, {"bus": 50, "train": 50, "van": 50})
    monkeypatch.chdir(tmp_path)
    data, small = load_dataset(tmp_path), load_dataset(".", train_size=100)
    assert [np.bincount(part.labels).tolist() for part in (data.train, data.val, data.test)] == [
        [count] * 3 for count in (36, 4, 10)
    ]
    assert named(data, data.train) | named(data, data.val) | named(data, data.test) == written
    assert "30 of the 150 images" in data.split_rule
    assert sorted(np.bincount(small.train.labels)) == [33, 33, 34]
    assert (numbers(small.val), numbers(small.test)) == (numbers(data.val), numbers(data.test))


def test_numbered_folders_keep_the_order_of_a_stored_run(tmp_path):
    written = write_classes(tmp_path, {"2": 5, "10": 5, "1": 5})
    for options, classes in [
        ({}, ("1", "2", "10")),
        ({"rules": 1}, ("1", "10", "2")),
        ({"classes": ["10", "2", "1"]}, ("10", "2", "1")),
    ]:
        data = read_dataset(tmp_path, **options)
        assert data.classes == classes and named(data, data.train).items() <= written.items()


def test_the_first_rules_give_the_fingerprints_that_stored_runs_hold(tmp_path):
    for index, image in enumerate(noise(60, 8, 8, 3)):
        write_image(tmp_path / str(min(index // 4, 11)) / f"{index}.bmp", image)
    # These are the fingerprints that version 0.3.1 gives.
    held = {"train": "bd809fc516057c31", "val": "9dd3036c9dd633ad", "test": "f6b958ab8b398d40"}
    streamed = {"train": "15c3553806cb2184", "val": "6f8f62599ab851c6", "test": "701be23b83208641"}
    assert read_dataset(tmp_path, rules=1).fingerprint() == held
    assert read_dataset(tmp_path, image_size=6, rules=1).fingerprint() == streamed


def test_the_cache_spares_reading_unchanged_files_and_never_hides_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_CLOCK_STEP_SECONDS", 0)
    for index, image in enumerate(noise(10, 8, 8, 3)):
        write_image(tmp_path / "data" / str(index % 2) / f"{index}.bmp", image)
    inspect = Mock(wraps=decoding.inspect)
    monkeypatch.setattr(decoding, "inspect", inspect)

    def load():
        inspect.reset_mock()
        return load_dataset(tmp_path / "data", image_size=8).fingerprint(), len(inspect.call_args_list)

    before, read = load()
    assert read == 10 and load() == (before, 0)
    next((tmp_path / "cache/files").iterdir()).write_bytes(b"damaged")
    assert load() == (before, 10)
    status = (path := tmp_path / "data/0/0.bmp").stat()
    write_image(path, noise(8, 8, 3, seed=1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after, read = load()
    assert read == 1 and after != before


def test_a_streamed_fingerprint_ignores_the_path_but_not_the_files(tmp_path):
    write_classes(tmp_path / "here", THREE)
    there = shutil.copytree(tmp_path / "here", tmp_path / "there")
    before = load_dataset(tmp_path / "here", image_size=8).fingerprint()
    assert load_dataset(there, image_size=8).fingerprint() == before
    Image.fromarray(noise(8, 8, 3)).save(there / "ant/0000.png")
    assert load_dataset(there, image_size=8).fingerprint() != before


def test_clutter_is_no_image_and_no_class(tmp_path):
    root = tmp_path / "my data"
    written = write_classes(root, {"cafe\u0301 noir": 5, "bee": 5})
    written |= write_classes(tmp_path, {"linked": 5}, 50)
    (root / "linked").symlink_to(tmp_path / "linked")
    (root / "bee/0005.png").rename(root / "bee/\xe9t\xe9 1.PNG")
    for folder in (root, root / "bee"):
        write_classes(folder, {".ipynb_checkpoints": 1, "__MACOSX": 1}, 900)
        for name in (".DS_Store", "Thumbs.db", "._x.jpg", "notes.txt"):
            (folder / name).write_text("clutter")
    data = load_dataset(root)
    assert data.classes == ("bee", "caf\xe9 noir", "linked")
    assert sorted(numbers(data.train) + numbers(data.val) + numbers(data.test)) == sorted(written)


def test_small_images_of_one_size_are_held_and_others_stream(tmp_path):
    for index in range(10):
        (folder := tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.new("L", (28, 20), 51).save(folder / f"{index}.png")
    assert load_dataset(tmp_path).train.pixels.shape[1:] == (20, 28, 1)
    Image.new("RGB", (28, 20), (51, 51, 51)).save(folder / "colour.png")
    assert load_dataset(tmp_path).train.pixels.shape[1:] == (20, 28, 3)
    Image.new("L", (30, 40), 51).save(folder / "other.webp", lossless=True)
    data = load_dataset(tmp_path, train_size=2)
    assert data.train.pixels is None and data.image_shape == (224, 224, 3)
    assert data.channel_moments() == ((0.2,) * 3, (1.0,) * 3)


@pytest.mark.parametrize("text", ["caf\xe9\nant", "\ufeffant\r\n\r\n cafe\u0301 \r\n\r\n"])
def test_a_class_list_reads_the_same_however_it_was_saved(tmp_path, text):
    written = write_classes(tmp_path, {"ant": 5, "bee": 5, "cafe\u0301": 5})
    (listed := tmp_path / "classes.txt").write_bytes(text.encode())
    data = load_dataset(tmp_path, class_list=listed)
    assert data.classes == ("ant", "caf\xe9")
    assert {written[number] for number in numbers(data.train)} == {"ant", "cafe\u0301"}
    listed.write_text("ant\nwasp")
    with pytest.raises(ValueError, match="no class 'wasp'"):
        load_dataset(tmp_path, class_list=listed)


def test_class_count_is_a_fixed_draw(tmp_path):
    write_classes(tmp_path, dict.fromkeys("abcdefghij", 4))
    assert load_dataset(tmp_path, class_count=3).classes == ("c", "e", "i")
    (listed := tmp_path / "classes.txt").write_text("a\nb\nc")
    assert load_dataset(tmp_path, class_list=listed, class_count=2).classes == ("b", "c")


@pytest.mark.parametrize("image_size", [None, 8])
@pytest.mark.parametrize(("name", "kept"), [("cut.JPEG", 0.8), ("cut.png", 0.5), ("empty.jpg", 0), ("stub.jpg", 0.01)])
def test_a_truncated_image_is_named_while_loading(tmp_path, name, kept, image_size):
    write_classes(tmp_path, THREE)
    Image.fromarray(noise(64, 64, 3)).save(path := tmp_path / "bee" / name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"bee/{name}"):
        load_dataset(tmp_path, image_size=image_size)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train/empty").mkdir(), "empty has no images"),
        (lambda root: shutil.copy(root / "train/ant/0000.png", root / "test"), "in no class folder"),
        (lambda root: (root / "train/ant/photo.HEIC").touch(), "photo.HEIC"),
        (lambda root: (root / "train/gone").symlink_to("nowhere"), "gone links to"),
        (lambda root: (root / "train/ant/loop").symlink_to("."), "count twice"),
        (lambda root: (root / "val").symlink_to("test"), "count twice"),
        (lambda root: (root / "train").rename(root / "seg_train"), "do not look like one class each"),
        (lambda root: (root / "testing").mkdir(), "both test/ and testing/"),
    ],
)
def test_a_layout_that_would_mislead_is_refused(tmp_path, spoil, message):
    write_classes(tmp_path / "train", THREE), write_classes(tmp_path / "test", {"ant": 1, "bee": 1})
    spoil(tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        load_dataset(tmp_path)
