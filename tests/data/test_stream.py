import itertools

import numpy as np
import pytest
from PIL import Image

from exgrad_jax.data import decoding
from exgrad_jax.data.sources import load_dataset
from exgrad_jax.data.stream import stream_batches
from tests.data.samples import arrays, noise, numbers, run_python, write_classes


def first(count, split, **options):
    defaults = {"batch_size": 4, "seed": 0, "first_step": 0, "resized_crop": True, "workers": 2}
    with stream_batches(split, **defaults | options) as batches:
        return list(itertools.islice(batches, count))


@pytest.fixture
def photos(tmp_path):
    for index in range(20):
        (folder := tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.fromarray(noise(30 + index, 40, 3, seed=index)).save(folder / f"{index}.jpg")
    return load_dataset(tmp_path, image_size=16).train


@pytest.mark.parametrize("streamed", [False, True])
def test_each_epoch_is_a_new_order_with_no_image_twice(tmp_path, streamed):
    write_classes(tmp_path, {"a": 21, "b": 21})
    split = load_dataset(tmp_path, image_size=8 if streamed else None, train_size=30).train
    batches = first(70, split)
    for images, labels in batches:
        assert (images.dtype, labels.dtype) == (np.uint8, np.int32)
        assert labels.tolist() == [number // 21 for number in numbers(images)]
    epochs = np.reshape([numbers(images) for images, _ in batches], (10, 28))
    assert {len(set(epoch)) for epoch in epochs} == {28}
    assert len({tuple(epoch) for epoch in epochs}) == 10
    assert set(epochs.ravel()) == set(numbers(split))


@pytest.mark.parametrize(("start", "rows", "workers"), [(0, slice(None), 0), (4, slice(None), 3), (2, slice(2, 4), 1)])
def test_a_batch_depends_only_on_the_seed_and_its_number(photos, start, rows, workers):
    whole, resumed = first(8, photos)[start:], first(8 - start, photos, first_step=start, rows=rows, workers=workers)
    for (images, labels), part in zip(whole, resumed, strict=True):
        np.testing.assert_equal(part, (images[rows], labels[rows]))
    assert not np.array_equal(first(1, photos, seed=1)[0][0], first(1, photos)[0][0])


def test_crops_are_new_every_time_or_else_the_evaluation_view(photos):
    def views(resized_crop):
        return {image.tobytes() for images, _ in first(30, photos, resized_crop=resized_crop) for image in images}

    assert len(views(True)) == 120
    assert views(False) == {image.tobytes() for image in photos.images(np.arange(len(photos)))}


def test_only_this_hosts_rows_are_decoded(photos, monkeypatch):
    calls = []
    monkeypatch.setattr(decoding, "cropped", lambda *arguments: calls.append(arguments) or 0)
    first(3, photos, rows=slice(1, 2), workers=0)
    assert len(calls) == 3


def test_a_file_spoilt_during_training_is_named(photos, tmp_path):
    for path in tmp_path.glob("*/*.jpg"):
        path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"\d\.jpg cannot be read"):
        first(1, photos)


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(ValueError, match="--batch-size=55"):
        first(1, load_dataset(arrays()).train, batch_size=55)


def test_an_unguarded_script_streams_on_through_signals_to_its_group(photos, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import os, signal, sys
sys.path.insert(0, os.getcwd())
from exgrad_jax.data.sources import load_dataset
from exgrad_jax.data.stream import stream_batches
os.setpgid(0, 0)
print("started")
split = load_dataset({str(tmp_path)!r}, image_size=16).train
with stream_batches(split, batch_size=4, seed=0, first_step=0, resized_crop=True, workers=2) as batches:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
        next(batches)
        os.killpg(os.getpid(), number)
        print(sum(len(next(batches)[0]) for _ in range(10)))
""")
    assert run_python(script).split() == ["started", "40", "40", "40"]
