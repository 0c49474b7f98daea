import random

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy.stats import ks_2samp

from exgrad_jax import Config
from exgrad_jax.data import idbh
from exgrad_jax.data.augment import augment

change = jax.jit(idbh.recolour_or_warp)


def picture(mode):
    pixels = np.random.default_rng(0).beta(2, 4, (40, 56, 3)) * [150, 200, 100] + [20, 5, 60]
    return Image.fromarray(pixels.astype(np.uint8)).convert(mode)


def changed(image, choice, strength, sign=0.9, axis=0.9):
    pixels = np.atleast_3d(np.asarray(image, np.float32))
    return np.squeeze(change(pixels, np.float32([(choice + 0.5) / 8, strength, sign, axis])))


def on_many(function, image, count):
    draws = np.random.default_rng(0).random((2000, count), np.float32)
    return np.asarray(jax.jit(jax.vmap(function, (None, 0)))(image, draws))


def box_of(mask):
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    assert mask.sum() == (rows[-1] + 1 - rows[0]) * (columns[-1] + 1 - columns[0])
    return rows[0], columns[0], len(rows), len(columns)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("strength", "wide", "narrow"), [(0, 0.1, 0.5), (1, 1.9, 1.9)])
def test_the_changes_of_colour_are_pillows(mode, strength, wide, narrow):
    image = picture(mode)
    expected = [
        ImageEnhance.Color(image).enhance(wide),
        ImageEnhance.Sharpness(image).enhance(wide),
        ImageEnhance.Brightness(image).enhance(narrow),
        ImageEnhance.Contrast(image).enhance(narrow),
        ImageOps.autocontrast(image),
        ImageOps.equalize(image),
    ]
    for choice, wanted in enumerate(expected):
        np.testing.assert_allclose(changed(image, choice, strength), np.asarray(wanted, float), atol=1)


@pytest.mark.parametrize(("strength", "sign", "slant", "degrees"), [(0, 0.9, 0.05, 1), (1, 0.1, -0.15, -10)])
def test_the_shears_and_the_rotation_are_pillows(strength, sign, slant, degrees):
    image = picture("RGB")
    for choice, axis, wanted in (
        (6, 0.9, image.transform(image.size, Image.Transform.AFFINE, (1, slant, -20 * slant, 0, 1, 0))),
        (6, 0.1, image.transform(image.size, Image.Transform.AFFINE, (1, 0, 0, slant, 1, -28 * slant))),
        (7, 0.9, image.rotate(degrees)),
    ):
        assert np.mean(changed(image, choice, strength, sign, axis) == np.asarray(wanted)) > 0.995


def test_a_blank_image_stays_as_it_is_when_its_levels_are_spread():
    for choice in (4, 5):
        assert (changed(Image.new("RGB", (56, 40), (7, 7, 7)), choice, 0.5) == 7).all()


def test_the_shift_pastes_a_whole_crop_and_is_distributed_as_described():
    places = 1 + np.moveaxis(np.indices((32, 64), np.float32), 0, -1)
    ours, theirs, rng = [], [], random.Random(0)
    for result in on_many(idbh.crop_and_shift, places, 6):
        top, left, height, width = box_of(result[..., 0] > 0)
        row, column = result[top, left].astype(int) - 1
        pasted = result[top : top + height, left : left + width]
        np.testing.assert_array_equal(pasted, places[row : row + height, column : column + width])
        ours.append((32 - height, 64 - width, top, left, row - top, column - left))
        rows = rng.randint(0, total := rng.randint(0, 10))
        columns = 2 * (total - rows)
        top, left, row, column = (rng.randint(0, cut) for cut in (rows, columns) * 2)
        theirs.append((rows, columns, top, left, row - top, column - left))
    assert ks_2samp(ours, theirs).pvalue.min() > 0.001


def test_half_of_the_images_lose_one_box_of_the_stated_size():
    erased = on_many(idbh.erase, np.ones((60, 60, 1), np.float32), idbh.DRAWS - 10)[..., 0] == 0
    heights, widths = np.array([box_of(mask)[2:] for mask in erased if mask.any()]).T
    assert len(heights) == pytest.approx(1000, abs=70)
    np.testing.assert_allclose(np.quantile(heights * widths / 3600, [0, 0.5, 1]), [0.02, 0.175, 0.33], atol=0.015)
    np.testing.assert_allclose(np.quantile(heights / widths, [0, 0.5, 1]), [0.3, 1, 3.3], rtol=0.1)


def test_the_flag_flips_shifts_recolours_and_erases():
    image = np.full((32, 32, 1), 100, np.uint8)
    image[:, 16:] = 120
    kinds = Config(augment="idbh").augmentations
    seen = np.asarray(jax.jit(augment, static_argnums=2)(jax.random.key(0), np.tile(image, (600, 1, 1, 1)), kinds))
    left, right = seen[:, 16, 10, 0], seen[:, 16, 21, 0]
    assert seen.dtype == np.uint8 and seen.shape[1:] == image.shape
    assert np.mean(left > right) == pytest.approx(np.mean(left < right), abs=0.1)
    assert np.mean(seen[:, 0, 0] == 0) > 0.5  # only the shift often reaches a corner
    assert 0.1 < np.mean(seen[:, 16, 16] == 0) < 0.35  # and only the erasing reaches the centre
    assert len(np.unique(left)) > 50
