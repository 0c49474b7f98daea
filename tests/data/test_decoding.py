import io
import struct

import numpy as np
import pytest
from PIL import Image

from exgrad_jax.data import decoding
from exgrad_jax.data.crops import DRAWS, random_box
from tests.data.samples import noise


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def flat(mode, colour):
    image = Image.new(mode, (12, 10), colour)
    if mode == "P":
        image.putpalette([0, 0, 0, 200, 100, 50])
    return image


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        pytest.param(saved(flat("L", 90), "JPEG"), (90, 90, 90), id="grey"),
        pytest.param(saved(flat("1", 1), "PNG"), (255, 255, 255), id="bits"),
        pytest.param(saved(flat("P", 1), "PNG"), (200, 100, 50), id="palette"),
        pytest.param(saved(flat("P", 1), "GIF", transparency=1), (255, 255, 255), id="clear palette"),
        pytest.param(saved(flat("RGBA", (255, 0, 0, 51)), "PNG"), (255, 204, 204), id="RGBA"),
        pytest.param(saved(flat("LA", (0, 204)), "PNG"), (51, 51, 51), id="LA"),
        pytest.param(saved(flat("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0), id="CMYK"),
        pytest.param(saved(flat("RGB", (9, 99, 199)), "WEBP", lossless=True), (9, 99, 199), id="WebP"),
        *(
            pytest.param(saved(flat("I;16", 100 * 257), kind), (100, 100, 100), id=f"16-bit {kind}")
            for kind in ("PNG", "TIFF", "PPM")
        ),
    ],
)
def test_each_form_has_the_colour_that_a_viewer_shows(content, shown):
    (_, _, channels), _ = decoding.inspect(content)
    for pixels in (decoding.whole(content, channels), decoding.cropped(content, (6, 6, 3), None)):
        assert pixels.dtype == np.uint8
        assert np.abs(pixels - np.array(shown)).max() <= 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_applied(kind, orientation, turns):
    upright = noise(6, 2).repeat(8, 0).repeat(8, 1)
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(Image.fromarray(np.rot90(upright, turns)), kind, exif=exif, lossless=True)
    assert decoding.inspect(content)[0][:2] == (48, 16)
    np.testing.assert_allclose(decoding.whole(content, 1)[..., 0], upright, atol=2)
    np.testing.assert_allclose(decoding.cropped(content, (16, 16, 3), None)[..., 0], upright[16:32], atol=2)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_random_crop_of_a_jpeg_is_that_of_the_whole_image(mode):
    content = saved(Image.fromarray(noise(203, 150, 3)).convert(mode), "JPEG")
    whole = Image.open(io.BytesIO(content)).convert("RGB")
    for draws in np.random.RandomState(0).random_sample((20, DRAWS)):
        top, left, height, width = map(int, random_box(draws, 203, 150))
        expected = whole.resize((48, 48), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
        np.testing.assert_array_equal(decoding.cropped(content, (48, 48, 3), draws), expected)


def test_a_large_photograph_looks_as_if_decoded_whole():
    content = saved(Image.fromarray(noise(25, 19, 3)).resize((601, 803)), "JPEG", quality=95)
    expected = Image.open(io.BytesIO(content)).resize((32, 32), Image.Resampling.BILINEAR, (0, 101, 601, 702))
    assert np.abs(decoding.cropped(content, (32, 32, 3), None) - np.asarray(expected, float)).mean() < 1.5


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_decompression_bomb_is_refused_from_its_header():
    content = saved(flat("RGB", 0), "BMP")
    with pytest.raises(ValueError, match="12,000 x 12,000 pixels"):
        decoding.cropped(content[:18] + struct.pack("<ii", 12_000, 12_000) + content[26:], (8, 8, 3), None)


def test_values_without_a_scale_are_refused():
    with pytest.raises(ValueError, match="no fixed scale"):
        decoding.whole(saved(flat("F", 0.5), "TIFF"), 1)
