"""One image file to pixels, as a viewer shows it: upright, 8 bits a channel, transparent parts on white."""

import io
import math
import struct

import numpy as np
from PIL import ExifTags, Image, ImageOps

from exgrad_jax.data.crops import random_box
from exgrad_jax.data.limits import MAX_FILE_PIXELS

Box = tuple[float, float, float, float]

# Content decides the format, not the suffix. Pillow's other readers are left out: one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF")
_JPEG_BLOCK = 16


def shape_of(content: bytes) -> tuple[int, int, int]:
    """Height, width, and 1 channel for a grey file or else 3."""
    image = _open(content)
    width, height = _upright_size(image)
    return height, width, 1 if Image.getmodebase(image.mode) == "L" and image.mode != "P" else 3


def whole(content: bytes, channels: int) -> np.ndarray:
    """The image at its own size."""
    return np.atleast_3d(np.asarray(_shown(_open(content), "L" if channels == 1 else "RGB")))


def cropped(content: bytes, side: int, draws: np.ndarray | None) -> np.ndarray:
    """The central square, or the random box that `draws` determine, resized to `[side, side, 3]`."""
    image = _open(content)
    width, height = _upright_size(image)
    if draws is None:
        box = _central_square(width, height)
    else:
        top, left, box_height, box_width = map(int, random_box(draws, height, width))
        box = (left, top, left + box_width, top + box_height)
    if image.format in ("JPEG", "MPO") and _orientation(image) == 1:
        image, box = _needed_part(image, content, box, side)
    return np.asarray(_shown(image, "RGB").resize((side, side), Image.Resampling.BILINEAR, box))


def resized(pixels: np.ndarray, side: int) -> np.ndarray:
    """The central square of an `[H, W, C]` array at `side` pixels. Channels go singly, so that none counts as alpha."""
    box = _central_square(pixels.shape[1], pixels.shape[0])
    planes = (Image.fromarray(plane) for plane in pixels.transpose(2, 0, 1))
    return np.stack([np.asarray(plane.resize((side, side), Image.Resampling.BILINEAR, box)) for plane in planes], -1)


def _open(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    if image.width * image.height > MAX_FILE_PIXELS:
        raise ValueError(f"{image.width:,} x {image.height:,} pixels is over the limit of {MAX_FILE_PIXELS:,}")
    return image


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow's TIFF reader alone reports the upright size by itself.
    sideways = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)
    return (image.height, image.width) if sideways else image.size


def _central_square(width: int, height: int) -> Box:
    short = min(width, height)
    left, top = (width - short) // 2, (height - short) // 2
    return left, top, left + short, top + short


def _needed_part(image: Image.Image, content: bytes, box: Box, side: int) -> tuple[Image.Image, Box]:
    """A JPEG that decodes no more than `box` needs at `side` pixels, and where the box lies in it."""
    left, top, right, bottom = box
    # The decoder stops at the height in the frame header. The margin keeps the filters' rows exactly as they are.
    # If an embedded preview has the same header, only that is changed, and the whole image is decoded.
    rows = math.ceil(bottom + (bottom - top) / side) + _JPEG_BLOCK
    bands = len(image.getbands())
    frame = struct.pack(">HBHHB", 8 + 3 * bands, 8, image.height, image.width, bands)
    if rows < image.height:
        image = _open(content.replace(frame, frame[:3] + rows.to_bytes(2) + frame[5:], 1))
    # It can also shrink a large photograph. Leaving twice the pixels needed keeps that invisible.
    shrink, width = int(min(right - left, bottom - top) / (2 * side)), image.width
    if shrink >= 2 and (drafted := image.draft(None, (width // shrink, image.height // shrink))):
        scale = drafted[1][2] / width
        box = (left * scale, top * scale, right * scale, bottom * scale)
    return image, box


def _shown(image: Image.Image, mode: str) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # Pillow's own conversion clips at 255, which turns such an image white.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit values have no fixed scale")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
