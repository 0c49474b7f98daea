import tracemalloc
import zipfile

import numpy as np
import pytest

from exgrad_jax.data.dataset import Split
from exgrad_jax.data.extra import open_extra
from exgrad_jax.data.stream import stream_extra

SHAPE, CLASSES = (6, 7, 3), ("ant", "bee", "cat", "dog")
PIXELS, LABELS = np.random.RandomState(0).randint(256, size=(40, *SHAPE), dtype=np.uint8), np.arange(40) % 4


def saved(folder, save=np.savez, **arrays):
    save(folder / "extra.npz", **arrays or {"image": PIXELS, "label": LABELS})
    return str(folder / "extra.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"note": "generated", "image": PIXELS, "label": LABELS},
        {"x": PIXELS.transpose(0, 3, 1, 2) / 255, "y": np.eye(4)[LABELS]},
        {"images": np.asfortranarray(PIXELS), "labels": LABELS[:, None]},
    ],
    ids=["plain", "floats, channels first, one-hot", "Fortran"],
)
def test_files_as_people_save_them_give_the_same_images(tmp_path, save, arrays):
    extra, chosen = open_extra(saved(tmp_path, save, **arrays), SHAPE, CLASSES), np.array([39, 0, 7, 7])
    assert np.array_equal(extra.images(chosen), PIXELS[chosen]) and np.array_equal(extra.labels, LABELS)


def test_a_dark_image_keeps_the_files_scale(tmp_path):
    images = PIXELS.astype(np.float32)
    images[3] = 1
    assert (open_extra(saved(tmp_path, image=images, label=LABELS), SHAPE, CLASSES).images(np.array([3])) == 1).all()


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    changed = PIXELS.copy()
    changed[20, 0, 0, 0] ^= 1
    ways = [
        {},
        {"save": np.savez_compressed},
        {"image": changed, "label": LABELS},
        {"image": PIXELS, "label": 3 - LABELS},
    ]
    plain, *others = (open_extra(saved(tmp_path, **way), SHAPE, CLASSES).fingerprint for way in ways)
    assert [other == plain for other in others] == [True, False, False]


def test_the_images_are_never_held_whole(tmp_path):
    path = saved(tmp_path, image=np.full((10_000, 32, 32, 3), 9, np.uint8), label=np.arange(10_000) % 4)
    tracemalloc.start()
    open_extra(path, (32, 32, 3), CLASSES).images(np.arange(100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6  # of 30


def test_hosts_draw_the_rows_of_one_batch_and_a_resumed_run_the_same(tmp_path):
    extra, places = open_extra(saved(tmp_path), SHAPE, CLASSES), np.arange(8) > 3

    def draw(first_step, skip, rows):
        with stream_extra(extra, places, seed=1, first_step=first_step, rows=rows) as batches:
            return [next(batches) for _ in range(skip + 1)][-1]

    pixels, labels = draw(0, 3, slice(None))
    assert np.array_equal(np.concatenate([draw(3, 0, rows)[0] for rows in (slice(4), slice(4, 8))]), pixels)
    assert not np.array_equal(draw(2, 0, slice(None))[0], pixels)
    found = [np.flatnonzero((image == PIXELS).all((1, 2, 3)))[0] for image in pixels[4:]]
    assert np.array_equal(labels[4:], LABELS[found])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": PIXELS, "target": LABELS}, r"keys \['data', 'target'\]"),
        ({"image": PIXELS[:, :5], "label": LABELS}, r"shape \(5, 7, 3\)"),
        ({"image": PIXELS, "label": LABELS + 1}, "the label 4"),
        ({"image": PIXELS, "label": LABELS[1:]}, "each of the 40 images"),
        ({"image": PIXELS / 128 - 1, "label": LABELS}, "not normalised"),
        ({"image": PIXELS[:0], "label": LABELS[:0]}, "one image or more"),
        ({"image": PIXELS.astype(object), "label": LABELS}, "pickled"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        open_extra(saved(tmp_path, **arrays), SHAPE, CLASSES)


def test_an_array_that_is_cut_short_is_refused(tmp_path):
    with zipfile.ZipFile(saved(tmp_path)) as whole, zipfile.ZipFile(tmp_path / "cut.npz", "w") as cut:
        cut.writestr("image.npy", whole.read("image.npy")[:-9])
        cut.writestr("label.npy", whole.read("label.npy"))
    with pytest.raises(ValueError, match="cut short"):
        open_extra(str(tmp_path / "cut.npz"), SHAPE, CLASSES)


def test_named_classes_are_matched_to_the_runs(tmp_path):
    plain = open_extra(saved(tmp_path), SHAPE, CLASSES).fingerprint
    extra = open_extra(saved(tmp_path, image=PIXELS, label=LABELS, classes=CLASSES[::-1]), SHAPE, CLASSES)
    assert np.array_equal(extra.labels, 3 - LABELS) and extra.fingerprint != plain


def test_a_label_is_a_name_if_the_classes_are_numbers_except_in_a_run_stored_under_the_first_rules(tmp_path):
    path, classes = saved(tmp_path), ("3", "2", "1", "0")
    assert np.array_equal(open_extra(path, SHAPE, classes).labels, 3 - LABELS)
    assert np.array_equal(open_extra(path, SHAPE, classes, rules=1).labels, LABELS)


def test_the_bit_depth_scales_extra_images_too(tmp_path):
    path = saved(tmp_path, image=np.rint(PIXELS / 255 * 4095).astype(np.uint16), label=LABELS)
    assert np.array_equal(open_extra(path, SHAPE, CLASSES, bit_depth=12).images(slice(None)), PIXELS)


def test_digests_are_those_of_the_same_images_in_a_split(tmp_path):
    path = saved(tmp_path, image=PIXELS / 255, label=LABELS)
    for _ in ("computed", "cached"):
        assert np.array_equal(open_extra(path, SHAPE, CLASSES).digests(), Split(PIXELS, LABELS).digests())
