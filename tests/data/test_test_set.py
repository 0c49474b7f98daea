import time
import types

import numpy as np
import pytest

from exgrad_jax.data.crops import Framing
from exgrad_jax.data.dataset import Split
from exgrad_jax.data.encoded import Encoded
from exgrad_jax.data.fitting import read_test_set, survey_test_set
from exgrad_jax.data.folders import listed
from exgrad_jax.data.sources import read_dataset
from tests.data.samples import arrays, numbered, numbers, write_classes, write_image

CLASSES, SHAPE = ("cat", "ant", "bee"), (8, 8, 3)


def read(source, classes=CLASSES, image_shape=SHAPE, **options):
    """The class that each numbered test image gets, and the warnings."""
    test, warnings, _ = read_test_set(source, classes=classes, image_shape=image_shape, **options)
    assert test.store.shape[1:] == image_shape
    return {number: classes[label] for number, label in zip(numbers(test), test.labels, strict=True)}, warnings


def only_test(labels, **others):
    return {"x_test": numbered(len(labels)), "y_test": np.array(labels), **others}


@pytest.mark.parametrize("below", ["", "test", "val", "seg_test/seg_test"])
def test_class_folders_give_all_their_images_matched_by_name(tmp_path, below):
    written = write_classes(tmp_path / below, {"ant": 20, "cat": 30})
    assert read(tmp_path) == (written, [])


def test_a_folder_of_one_class_is_enough(tmp_path):
    written = write_classes(tmp_path, {"train": 3})
    assert read(tmp_path, ("bus", "train")) == (written, [])


def test_only_the_test_split_is_read_even_if_a_class_is_named_train(tmp_path):
    write_classes(tmp_path / "train", {"bus": 3, "train": 3})
    written = write_classes(tmp_path / "test", {"bus": 2, "train": 2}, 100)
    assert read(tmp_path, ("train", "bus")) == (written, [])


def test_an_npz_needs_only_its_test_arrays(tmp_path):
    np.savez(tmp_path / "test.npz", **only_test([0, 1, 2, 2], classes=["ant", "bee", "cat"]))
    assert read(tmp_path / "test.npz") == ({0: "ant", 1: "bee", 2: "cat", 3: "cat"}, [])


def test_labels_find_the_classes_of_a_run_whose_folders_were_sorted_as_text():
    classes = tuple(sorted(map(str, range(12))))
    assert read(only_test(range(12)), classes) == ({number: str(number) for number in range(12)}, [])


def test_leading_zeros_do_not_make_another_class(tmp_path):
    write_classes(tmp_path, {"001": 1, "002": 1})
    assert read(tmp_path, ("2", "1", "0")) == ({0: "1", 1: "2"}, [])


def test_numbers_are_matched_to_names_by_place_with_a_warning():
    found, (warning,) = read(only_test([0, 1, 2]))
    assert found == dict(enumerate(CLASSES)) and "matched by place" in warning


def test_an_unknown_class_is_refused_unless_the_run_chose_some_classes(tmp_path):
    write_classes(tmp_path, {"ant": 1, "dog": 1})
    with pytest.raises(ValueError, match="the model has no class 'dog'"):
        read(tmp_path)
    assert read(tmp_path, class_subset=True) == ({0: "ant"}, [])


def test_a_source_with_no_test_split_gives_the_images_that_training_holds_out():
    test, (warning,), _ = read_test_set("digits", classes=tuple("0123456789"), image_shape=(8, 8, 1))
    assert test.fingerprint() == read_dataset("digits").test.fingerprint() and "holds out" in warning


@pytest.mark.parametrize("image_size", [None, 8], ids=["held", "streamed"])
def test_a_dataset_gives_its_test_split_in_its_order(tmp_path, image_size):
    write_classes(tmp_path / "train", dict.fromkeys(CLASSES, 3))
    written = write_classes(tmp_path / "test", dict.fromkeys(CLASSES, 4), 100)
    data = read_dataset(tmp_path, image_size=image_size)
    found, warnings = read(data, image_size=image_size)
    assert (found, warnings) == (written, []) and list(found) == numbers(data.test)


def test_a_streamed_dataset_keeps_its_bit_depth(tmp_path):
    for index in range(10):
        write_image(tmp_path / CLASSES[index % 2] / f"{index}.png", np.full((8, 8), 4095, np.uint16))
    test, *_ = read_test_set(read_dataset(tmp_path, image_size=8, bit_depth=12), classes=CLASSES, image_shape=SHAPE)
    assert (test.images(np.arange(len(test))) == 255).all()


@pytest.mark.parametrize("as_dataset", [False, True])
def test_the_first_images_are_a_proportional_sample(as_dataset):
    source = arrays(60, 500) | {"y_test": np.repeat([0, 1, 2], [400, 50, 50])}
    source = read_dataset(source, rules=1) if as_dataset else source
    test, *_ = read_test_set(source, classes=("0", "1", "2"), image_shape=SHAPE)
    np.testing.assert_allclose(np.bincount(test.labels[:50]), [40, 5, 5], atol=1)


def test_files_of_another_size_are_resized_with_a_warning_and_arrays_are_refused(tmp_path):
    written = write_classes(tmp_path, {"ant": 2, "bee": 2})
    found, (warning,) = read(tmp_path, image_shape=(4, 6, 3))
    assert found == written and "resized" in warning
    with pytest.raises(ValueError, match=r"shape \(8, 8, 3\), but the model takes \(4, 6, 3\)"):
        read(only_test([0, 1, 2]), image_shape=(4, 6, 3))


def test_empty_class_folders_are_refused(tmp_path):
    (tmp_path / "ant").mkdir()
    with pytest.raises(ValueError, match="no test images"):
        read(tmp_path)


@pytest.mark.parametrize("line", ["{0}/{1}\n", "{1}\r\n", "val\\{0}\\{1}\n\n", " ./{0}/{1} \n"])
def test_a_list_chooses_the_files_however_it_spells_them(tmp_path, line):
    written = write_classes(tmp_path / "val", {"ant": 5, "cat": 5})
    wanted = {number: written[number] for number in (8, 1, 3)}
    text = "".join(line.format(name, f"{number:04}.png") for number, name in wanted.items())
    (tmp_path / "list.txt").write_text(text, "utf-8-sig")
    assert read(tmp_path, test_list=tmp_path / "list.txt") == (wanted, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat/0001.png", "'cat/0001.png' matches no test image"),
        ("0000.png", "matches several"),
        ("ant/0001.png\n0001.png", "is listed twice"),
        ("\n", "names no image"),
    ],
)
def test_a_list_that_does_not_name_each_file_once_is_refused(tmp_path, text, message):
    write_classes(tmp_path / "val", {"ant": 2})
    write_classes(tmp_path / "val", {"cat": 1})
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, test_list=tmp_path / "list.txt")


def test_a_long_list_is_quick_even_if_every_class_uses_the_same_file_names(tmp_path):
    rows = np.arange(40_000)
    split = Split(Encoded(types.SimpleNamespace(name="/val/{}/0.png".format), rows), rows)
    (tmp_path / "list.txt").write_text("".join(f"{row}/0.png\n" for row in rows[::2]) + "/val/11/0.png")
    start = time.process_time()
    assert listed(split, tmp_path / "list.txt").labels.tolist() == sorted([*rows[::2], 11])
    assert time.process_time() - start < 5  # not enough to compare each line with each file


@pytest.mark.parametrize(
    ("folders", "classes", "fits"),
    [
        (("001", "002"), ("0", "1", "2"), True),
        (("ant", "bee"), ("1", "0"), True),
        (("ant", "dog"), CLASSES, True),
        (("1", "2", "3"), CLASSES, False),
        (("dog", "eel"), CLASSES, False),
    ],
)
def test_a_survey_fits_the_classes_that_its_images_can_be_read_for(tmp_path, folders, classes, fits):
    write_classes(tmp_path, dict.fromkeys(folders, 1))
    assert survey_test_set(tmp_path).fits(classes) == fits


def test_resizing_before_the_crop_leaves_out_the_border_and_changes_the_fingerprint(tmp_path):
    framed = np.pad(np.full((8, 12, 3), 200, np.uint8), ((2, 2), (4, 4), (0, 0)))
    write_image(tmp_path / "ant/0.png", framed.repeat(2, 0).repeat(2, 1))
    whole, zoomed = (
        read_test_set(tmp_path, classes=CLASSES, image_shape=SHAPE, image_size=8, framing=framing)[0]
        for framing in (Framing(), Framing((12,), "nearest"))
    )
    assert (whole.images(np.arange(1)).min(), zoomed.images(np.arange(1)).min()) == (0, 200)
    assert whole.fingerprint() != zoomed.fingerprint()
