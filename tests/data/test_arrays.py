import zipfile

import numpy as np
import pytest

from exgrad_jax.data.sources import load_dataset
from tests.data.samples import arrays, noise

COLOUR = arrays() | {"x_train": noise(60, 6, 7, 3), "x_test": noise(12, 6, 7, 3, seed=1)}
GREY = arrays() | {"x_train": noise(60, 6, 7, 1), "x_test": noise(12, 6, 7, 1, seed=1)}


def changed(source, prefix, change):
    return {key: change(value) if key.startswith(prefix) else value for key, value in source.items()}


@pytest.mark.parametrize(
    ("plain", "prefix", "change"),
    [
        pytest.param(COLOUR, "y", lambda y: y[:, None], id="column"),
        pytest.param(COLOUR, "y", lambda y: np.eye(3)[y], id="one-hot"),
        pytest.param(COLOUR, "y", lambda y: y.astype(np.float32), id="float labels"),
        pytest.param(GREY, "x", lambda x: x[..., 0], id="no channel axis"),
        pytest.param(GREY, "x", lambda x: x.transpose(0, 3, 1, 2), id="grey first"),
        pytest.param(COLOUR, "x", lambda x: x.transpose(0, 3, 1, 2), id="channels first"),
        pytest.param(COLOUR, "x", lambda x: x / 255, id="unit floats"),
        pytest.param(COLOUR, "x", lambda x: (x / 255).astype(np.float16), id="half floats"),
        pytest.param(COLOUR, "x", lambda x: x.astype(np.float32), id="floats to 255"),
        pytest.param(COLOUR, "x", lambda x: np.asfortranarray(x, np.int64), id="wide integers"),
    ],
)
def test_every_form_gives_the_plain_data(tmp_path, plain, prefix, change):
    np.savez_compressed(tmp_path / "data.npz", **changed(plain, prefix, change))
    assert load_dataset(tmp_path).fingerprint() == load_dataset(plain).fingerprint()


@pytest.mark.parametrize(
    ("prefix", "change", "message"),
    [
        ("x", lambda x: (x / 255 - 0.5) * 4, "x_train ranges from -2 to 2"),
        ("x", lambda x: x / 255 * 4, "ranges from 0 to 4"),
        ("x_test", lambda x: x * np.nan, "x_test ranges from nan"),
        ("x", lambda x: x.astype(np.uint16) * 257, "ranges from 0 to"),
        ("x", lambda x: x // 128, "scale is ambiguous"),
        ("x", lambda x: x[:, :3], "channel axis is ambiguous"),
        ("x", lambda x: x.reshape(len(x), -1), r"shape \(60, 126\)"),
        ("x_test", lambda x: x[:, :5], "one shape"),
        ("y", lambda y: y - 1, "label -1"),
        ("y", lambda y: y / 2, "label 0.5"),
        ("y", lambda y: y[1:], "each of the 60 images"),
        ("y", lambda y: np.eye(3)[y] * 0.7 + 0.1, "not one-hot"),
        ("y", lambda y: y * 10**9, "classes"),
        ("y", lambda y: y * 0, "1 classes"),
        ("y_test", lambda y: y + 1, "class '3' is in the test split"),
        ("y", lambda y: y.astype(object), "pickled"),
    ],
)
def test_doubtful_arrays_are_refused_with_what_was_found(tmp_path, prefix, change, message):
    np.savez(tmp_path / "data.npz", **changed(COLOUR, prefix, change))
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize("keys", [["images", "labels"], [*COLOUR, "x_valid", "y_valid"], [*COLOUR, "x_val"]])
def test_other_keys_are_refused_and_listed(tmp_path, keys):
    np.savez(tmp_path / "data.npz", **dict.fromkeys(keys, np.zeros(1)))
    with pytest.raises(ValueError, match=f"has the keys .*'{keys[-1]}'"):
        load_dataset(tmp_path / "data.npz")


def test_classes_name_the_labels(tmp_path):
    np.savez(tmp_path / "data.npz", **COLOUR, classes=["ox", "cafe\u0301", "ant"])
    classes = load_dataset(tmp_path).classes
    assert classes == ("ox", "caf\xe9", "ant") and {type(name) for name in classes} == {str}
    with pytest.raises(ValueError, match="`classes`"):
        load_dataset(COLOUR | {"classes": ["ox", "ant"]})


def test_a_truncated_file_is_named(tmp_path):
    np.savez(path := tmp_path / "data.npz", **COLOUR)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="data.npz is damaged"):
        load_dataset(path)


@pytest.mark.parametrize(("shape", "message"), [((10**9, 32, 32, 3), "GiB"), ((1, 9000, 9000, 3), "side of 9,000")])
def test_limits_are_applied_from_the_headers(tmp_path, shape, message):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for key in COLOUR:
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path)


def test_a_missing_path_lists_the_choices(tmp_path):
    with pytest.raises(OSError, match="nowhere does not exist. Give digits"):
        load_dataset(tmp_path / "nowhere")
