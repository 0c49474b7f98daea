"""Inputs that version 0.3.1 misread or wrongly refused. They use only `load_dataset`, so they run on any version."""

import io
import pickle
import struct

import numpy as np
import pytest
import scipy.io

from exgrad_jax import load_dataset
from tests.data.samples import arrays, named, noise, numbered, numbers, write_classes, write_image

THREE = {"ant": 5, "bee": 5, "cat": 5}


def test_folders_0_to_11_agree_with_arrays(tmp_path):
    source = arrays(60, 24, classes=12)
    for part in ("train", "test"):
        for index, (image, label) in enumerate(zip(source[f"x_{part}"], source[f"y_{part}"], strict=True)):
            write_image(tmp_path / part / str(label) / f"{index:02}.png", image)
    data = load_dataset(tmp_path)
    assert data.test.labels.tolist() == [number % 12 for number in numbers(data.test)]
    assert data.fingerprint() == load_dataset(source).fingerprint()


def test_a_download_with_each_split_inside_itself_gives_the_real_classes(tmp_path):
    write_classes(tmp_path / "seg_train/seg_train", THREE)
    test = write_classes(tmp_path / "seg_test/seg_test", THREE, 100)
    write_classes(tmp_path / "seg_pred", {"seg_pred": 5}, 200)
    with pytest.warns(UserWarning, match="seg_pred/ are not used"):
        data = load_dataset(tmp_path)
    assert data.classes == tuple(THREE) and named(data, data.test) == test


def test_labels_from_1_to_10_warn_of_the_empty_class():
    source = arrays(100, 20, classes=10)
    with pytest.warns(UserWarning, match="class '0' has no images"):
        load_dataset(source | {key: source[key] + 1 for key in ("y_train", "y_test")})


@pytest.fixture
def scans(tmp_path):
    """12-bit values in 16-bit files. As 8 bits, they run from 0 to 255 in steps of 17."""
    for index in range(10):
        write_image(tmp_path / str(index % 2) / f"{index}.png", np.arange(16, dtype=np.uint16).reshape(4, 4) * 273)
    return tmp_path


@pytest.mark.parametrize("image_size", [None, 4], ids=["held", "streamed"])
def test_12_bit_scans_are_refused_with_their_range(scans, image_size):
    with pytest.raises(ValueError, match="0 to 4095.*--bit-depth=12"):
        load_dataset(scans, image_size=image_size)


@pytest.mark.parametrize("image_size", [None, 4], ids=["held", "streamed"])
def test_12_bit_scans_load_with_their_bit_depth(scans, image_size):
    images = load_dataset(scans, image_size=image_size, bit_depth=12).train.images(np.arange(1))
    assert images[..., 0].ravel().tolist() == list(range(0, 256, 17))


# Two tags: the orientation "turn by 180 degrees", and a resolution that is text where a fraction belongs.
MALFORMED_TAG = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 0x112, 3, 1, 3, 0x11A, 2, 3, b"72", 0)


@pytest.mark.parametrize("image_size", [None, 16], ids=["held", "streamed"])
@pytest.mark.parametrize(
    ("suffix", "exif", "turns"), [("jpg", MALFORMED_TAG, 2), ("png", b"Exif\0\0junk junk", 0)], ids=["JPEG", "PNG"]
)
def test_an_image_with_bad_exif_is_read(tmp_path, suffix, exif, turns, image_size):
    upright = noise(2, 2).repeat(8, 0).repeat(8, 1)
    for index in range(10):
        write_image(tmp_path / str(index % 2) / f"{index}.{suffix}", np.rot90(upright, turns), exif=exif)
    images = load_dataset(tmp_path, image_size=image_size).train.images(np.arange(1))
    np.testing.assert_allclose(images[0, ..., 0], upright, atol=2)


def written(save):
    save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("train.mat", written(lambda file: scipy.io.savemat(file, arrays())), "MATLAB"),
        ("images.npy", written(lambda file: np.save(file, numbered(4))), "NumPy array"),
        ("data.pkl", pickle.dumps(arrays()), "pickle"),
        ("train.parquet", b"PAR1" + bytes(600) + b"PAR1", "Parquet"),
    ],
    ids=["mat", "npy", "pickle", "parquet"],
)
def test_a_sound_file_of_another_format_is_named_with_what_is_read(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"is a .*{kind}.*\n.*an .npz file") as caught:
        load_dataset(tmp_path / name)
    assert "damaged" not in str(caught.value)


def test_tiny_imagenet_loads_as_it_is_unpacked(tmp_path):
    root, classes = tmp_path / "tiny-imagenet-200", ("n01443537", "n01629819", "n01641577")
    for place, name in enumerate(classes):
        write_classes(root / "train" / name, {"images": 5}, 5 * place)
        (root / "train" / name / f"{name}_boxes.txt").write_text("0000.png\t0\t0\t7\t7\n")
    val = {number: classes[number % 3] for number in write_classes(root / "val", {"images": 6}, 100)}
    lines = (f"{number:04}.png\t{name}\t0\t0\t7\t7\n" for number, name in val.items())
    (root / "val/val_annotations.txt").write_text("".join(lines))
    write_classes(root / "test", {"images": 6}, 200)
    with pytest.warns(UserWarning, match="test is not used"):
        data = load_dataset(root)
    assert data.classes == classes and named(data, data.test) == val


def test_streamed_files_of_the_same_names_and_sizes_but_other_content_have_another_fingerprint(tmp_path):
    def fingerprint(seed):
        for index, image in enumerate(noise(20, 8, 8, 3, seed=seed)):
            write_image(tmp_path / "data" / str(index % 2) / f"{index}.bmp", image)
        return load_dataset(tmp_path / "data", image_size=8).test.fingerprint()

    assert fingerprint(0) == fingerprint(0) != fingerprint(1)


def test_a_sample_of_a_test_set_with_nine_tenths_in_one_class_is_proportional():
    source = arrays(60, 1000) | {"y_test": np.repeat([0, 1, 2], [900, 50, 50])}
    np.testing.assert_allclose(np.bincount(load_dataset(source, test_size=100).test.labels), [90, 5, 5], atol=1)
