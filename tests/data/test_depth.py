import struct
import zlib

import numpy as np
import pytest

from exgrad_jax.data import decoding
from exgrad_jax.data.sources import read_dataset
from tests.data.samples import arrays, noise, write_image


def as_12_bits(pixels):
    return np.rint(pixels / 255 * 4095).astype(np.uint16)


def colour_png(values):
    """A PNG with 16 bits for each colour, which Pillow cannot write."""
    height, width, _ = values.shape
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def write_flat(root, values):
    for index, value in enumerate(values):
        write_image(root / str(index % 2) / f"{index}.png", np.full((4, 4), value, np.uint16))
    return root


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_grey_files_are_scaled_by_their_bit_depth(tmp_path, suffix):
    pixels = noise(6, 5)
    write_image(path := tmp_path / f"scan.{suffix}", as_12_bits(pixels))
    assert decoding.inspect(path.read_bytes()) == ((6, 5, 1), as_12_bits(pixels).max())
    np.testing.assert_array_equal(decoding.whole(path.read_bytes(), 1, 12)[..., 0], pixels)


def test_colour_files_keep_their_low_bytes():
    pixels = noise(6, 5, 3)
    np.testing.assert_array_equal(decoding.whole(colour_png(as_12_bits(pixels)), 3, 12), pixels)


def test_arrays_are_refused_with_advice_that_works():
    plain = arrays() | {"x_train": noise(60, 8, 8, 3)}
    deep = plain | {key: as_12_bits(plain[key]) for key in ("x_train", "x_test")}
    with pytest.raises(ValueError, match="0 to 4095.*--bit-depth=12"):
        read_dataset(deep)
    assert read_dataset(deep, bit_depth=12).fingerprint() == read_dataset(plain).fingerprint()


def test_a_depth_that_is_too_small_or_has_no_use_is_refused(tmp_path):
    with pytest.raises(ValueError, match="up to 4095, but --bit-depth=10 allows at most 1023"):
        read_dataset(write_flat(tmp_path, [4095] * 10), bit_depth=10)
    with pytest.raises(ValueError, match="has none"):
        read_dataset(arrays(), bit_depth=12)


def test_dark_images_load_if_16_bits_are_stated(tmp_path):
    assert (read_dataset(write_flat(tmp_path, [2570] * 10), bit_depth=16).train.pixels == 10).all()


def test_a_mixture_of_depths_is_warned_of(tmp_path):
    (warning,) = read_dataset(write_flat(tmp_path, [4095] * 5 + [65535] * 5)).warnings
    assert "5 of the 10 16-bit images" in warning
