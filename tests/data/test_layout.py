import pytest

from exgrad_jax.data.sources import read_dataset
from tests.data.samples import write_classes


def laid_out(root, layout):
    """Five images in each of the folders that `layout` lists, with spaces between them."""
    write_classes(root, dict.fromkeys(layout.split(), 5))
    return root


@pytest.mark.parametrize(
    "layout",
    [
        "train test_tube",
        "bus train test_tube",
        "bus test train",
        "bullet_train freight_train",
        "bullet_train/a bullet_train/b test_tube/c test_tube/d",
        "bullet_train/a car/b",
        "valid/a valid/b invalid/c",
        "cat/images dog/images",
        "cat/images/front cat/images/side dog/images/front dog/images/side",
        "cat/siamese cat/other dog/pug dog/other",
        "dev/a ops/b",
        "test/a valid/b other/c",
    ],
)
def test_ordinary_class_folders_are_classes(tmp_path, layout):
    data = read_dataset(laid_out(tmp_path, layout))
    assert data.classes == tuple(sorted({folder.split("/")[0] for folder in layout.split()}))
    assert sum(map(len, data.splits)) == 5 * len(layout.split()) and not data.warnings


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("archive/data/train", "archive/data/test"),
        ("train/train", "test/test"),
        ("training_set/training_set", "test_set/test_set"),
        ("TrainSet", "TestSet"),
        ("trainset", "testset"),
        ("train2017", "val2017"),
        ("Final_Training/Images", "Final_Test/Images"),
        ("train", "val/images"),
    ],
)
def test_splits_are_found_under_their_usual_names_and_wrappers(tmp_path, train, test):
    laid_out(tmp_path / train, "test_tube/a test_tube/b train/a train/b"), laid_out(tmp_path / test, "test_tube train")
    data = read_dataset(tmp_path)
    assert data.classes == ("test_tube", "train") and not data.warnings
    assert (len(data.train) + len(data.val), len(data.test)) == (20, 10)


def test_classes_are_found_inside_wrappers(tmp_path):
    assert read_dataset(laid_out(tmp_path, "archive/pets/cat archive/pets/dog")).classes == ("cat", "dog")


def test_a_test_split_of_one_class_is_no_wrapper(tmp_path):
    data = read_dataset(laid_out(tmp_path, "train/cat train/dog test/dog/pug test/dog/collie"))
    assert data.test.labels.tolist() == [1] * 10


@pytest.mark.parametrize("other", ["test", "test/images", "test/test", "test/unknown", "train_old/cat", "samples"])
def test_images_that_are_left_out_are_named(tmp_path, other):
    data = read_dataset(laid_out(tmp_path, f"train/cat train/dog {other}"))
    assert sum(map(len, data.splits)) == 10
    (warning,) = data.warnings
    assert other.split("/")[0] in warning and "not used" in warning


@pytest.mark.parametrize(
    "layout",
    [
        "train test",
        "train test1",
        "train test train_masks",
        "seg_train seg_test seg_pred",
        "images masks",
        "train/images train/masks",
        "cat/train cat/test dog/train dog/test",
        "a/cat a/dog b/cat b/dog",
        "a/a/cat a/a/dog b/b/cat b/b/dog",
        "test/cat test/dog",
    ],
)
def test_folders_that_are_no_classes_are_refused_with_the_layout_found(tmp_path, layout):
    with pytest.raises(ValueError, match=r"Found: \S+/\d+\.png"):
        read_dataset(laid_out(tmp_path, layout))


def test_a_folder_of_other_files_names_their_format(tmp_path):
    (tmp_path / "train.csv").write_text("label,pixel0\n1,0\n")
    with pytest.raises(ValueError, match=r"Found: train.csv \(a text file"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("content", [b"0000.png\tcat\n", "0000.png\tcat\n0001.png\tdog\n".encode("utf-16")])
def test_annotations_that_give_an_image_no_class_are_refused(tmp_path, content):
    laid_out(tmp_path, "train/cat train/dog"), write_classes(tmp_path / "val", {"images": 2})
    (tmp_path / "val/val_annotations.txt").write_bytes(content)
    with pytest.raises(ValueError, match=r"val_annotations.txt gives no class for 000\d.png.*UTF-8"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("text", ['"0000.png"\t"dog"\n', "\ufeffname\tclass\r\n\r\n0000.png \t dog\r\n"])
def test_annotations_read_the_same_however_they_were_saved(tmp_path, text):
    laid_out(tmp_path, "train/cat train/dog"), write_classes(tmp_path / "val", {"images": 1})
    (tmp_path / "val/val_annotations.txt").write_bytes(text.encode())
    assert read_dataset(tmp_path).test.labels.tolist() == [1]


def test_a_url_is_refused_as_one():
    with pytest.raises(ValueError, match="gs://bucket/data is a URL"):
        read_dataset("gs://bucket/data")
