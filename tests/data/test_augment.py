import math
import random

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.stats import ks_2samp

from exgrad_jax.data import augment as module
from exgrad_jax.data.crops import DRAWS, random_box
from tests.data.samples import noise, run_python

augment = jax.jit(module.augment, static_argnums=2)


def test_crop_and_flip_reach_every_shift_and_side_and_nothing_else():
    image = noise(32, 16, 3)
    padded = np.pad(image, ((4, 4), (2, 2), (0, 0)))
    crops = [padded[top : top + 32, left : left + 16] for top in range(9) for left in range(5)]
    batch = np.tile(image, (1000, 1, 1, 1))
    for kinds, views in ((("crop",), crops), (("flip", "crop"), crops + [crop[:, ::-1] for crop in crops])):
        seen = np.asarray(augment(jax.random.key(0), batch, kinds))
        assert {view.tobytes() for view in seen} == {view.tobytes() for view in views}


def test_no_kind_changes_nothing_and_an_unknown_one_is_refused():
    images = noise(2, 8, 8, 1)
    np.testing.assert_array_equal(augment(jax.random.key(0), images, ()), images)
    with pytest.raises(ValueError, match="--augment=rotate"):
        augment(jax.random.key(0), images, ("rotate",))


def test_the_resized_crop_on_the_device_is_pillows_of_some_box():
    ramps = np.stack([*np.meshgrid(np.arange(24), np.arange(20)), noise(20, 24)], -1).astype(np.uint8)
    boxes = set()
    for result in np.asarray(augment(jax.random.key(0), np.tile(ramps, (30, 1, 1, 1)), ("resized-crop",))):
        boxes.add(box := (*result[0, 0, :2].tolist(), *(result[-1, -1, :2] + 1).tolist()))
        expected = Image.fromarray(ramps).crop(box).resize((24, 20), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(result, np.asarray(expected, float), atol=1)
    assert len(boxes) > 25


def box_by_rejection(generator, height, width):
    for _ in range(10):
        area = height * width * generator.uniform(0.08, 1)
        aspect = math.exp(generator.uniform(math.log(3 / 4), math.log(4 / 3)))
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return generator.randint(0, height - h), generator.randint(0, width - w), h, w
    return 0, (width - round(height * 4 / 3)) // 2, height, round(height * 4 / 3)


@pytest.mark.parametrize(("height", "width"), [(375, 500), (40, 300)])
def test_boxes_have_torchvisions_distribution(height, width):
    generator = random.Random(0)
    expected = np.array([box_by_rejection(generator, height, width) for _ in range(3000)])
    boxes = np.array([random_box(row, height, width) for row in np.random.RandomState(0).random_sample((3000, DRAWS))])
    assert ks_2samp(boxes, expected).pvalue.min() > 0.001  # Eight comparisons in all.
    assert (boxes[:, :2] >= 0).all() and (boxes[:, :2] + boxes[:, 2:] <= (height, width)).all()


def test_a_sharded_batch_gives_the_same_images_without_communication():
    script = """
import re, jax, numpy as np
from exgrad_jax.data.augment import AUGMENTATIONS, augment, cutmix
jax.config.update("jax_num_cpu_devices", 4)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))
images = np.random.RandomState(0).randint(0, 256, (8, 16, 16, 3), np.uint8)
step = jax.jit(lambda images: augment(jax.random.key(0), images, AUGMENTATIONS))
sharded = jax.device_put(images, sharding)
compiled = step.lower(sharded).compile()
print(re.findall("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text()))
print(np.array_equal(compiled(sharded), step(images)))
"""
    assert run_python("-c", script).split() == ["[]", "True"]


@pytest.mark.parametrize("shape", [(8, 8), (5, 12)])
def test_cutmix_pastes_a_box_and_mixes_the_labels_by_its_area(shape):
    labels = np.arange(200) % 4
    images = np.broadcast_to(labels[:, None, None, None], (200, *shape, 3)).astype(np.float32)
    mixed, rows = map(np.asarray, module.cutmix(jax.random.key(0), images, labels, 4))
    np.testing.assert_allclose(rows, (mixed[..., None] == np.arange(4)).mean((1, 2, 3)), atol=1e-6)
    pasted = (mixed != images)[..., 0]
    assert np.array_equal(pasted, pasted.any(2, keepdims=True) & pasted.any(1, keepdims=True))
    # A side of s = sqrt(uniform) keeps s - s^2 / 4 inside the image on average, and that squared averages 0.321.
    assert pasted.mean() == pytest.approx(0.321, abs=0.05)
