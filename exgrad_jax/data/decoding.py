"""One image file to pixels, as a viewer shows it: upright, 8 bits a channel, transparent parts on white."""

import io
import sys

import numpy as np
from PIL import ExifTags, Image, ImageFile

from exgrad_jax.data.crops import DEFAULT_FRAMING, Framing, random_box
from exgrad_jax.data.limits import MAX_FILE_PIXELS

Box = tuple[float, float, float, float]
Shape = tuple[int, int, int]

# The content decides the format, not the suffix. Pillow's other readers are left out, since one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF")
# What turns an image upright, for each value of the EXIF orientation tag.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def inspect(content: bytes) -> tuple[Shape, int]:
    """The upright shape, with 1 channel if the file is grey and else 3, and the largest 16-bit value (or -1).

    It decodes the file, so it raises for any damage that would raise later.
    """
    image = _open(content)
    width, height = image.size
    channels = 1 if Image.getmodebase(image.mode) == "L" and image.mode != "P" else 3
    peak = int(_values(content).max()) if _has_16_bits(image) else -1
    image.draft(None, (1, 1))  # A JPEG decodes faster at its smallest scale.
    _eight_bits(image, content, 16).load()
    if _orientation(image) in (5, 6, 7, 8):
        width, height = height, width
    return (height, width, channels), peak


def whole(content: bytes, channels: int, bit_depth: int = 16) -> np.ndarray:
    """The image at its own size. `bit_depth` is the number of bits that a 16-bit file uses."""
    return np.atleast_3d(np.asarray(_shown(_open(content), content, channels, bit_depth)))


def cropped(
    content: bytes, shape: Shape, draws: np.ndarray | None, bit_depth: int = 16, framing: Framing = DEFAULT_FRAMING
) -> np.ndarray:
    """The centre crop, or the random box that `draws` determine, resized to `shape`."""
    image, size = _open(content), (shape[1], shape[0])
    resampling = Image.Resampling[framing.interpolation.upper()]
    if draws is None and framing.resize:
        return _resized_then_cropped(_shown(image, content, shape[2], bit_depth), size, framing.resize, resampling)
    is_upright_jpeg = image.format in ("JPEG", "MPO") and _orientation(image) == 1
    if is_upright_jpeg:
        box = _draft(image, _box(image.size, size, draws), max(size))
    shown = _shown(image, content, shape[2], bit_depth)
    if not is_upright_jpeg:
        box = _box(shown.size, size, draws)
    return np.atleast_3d(np.asarray(shown.resize(size, resampling, box)))


def resized(pixels: np.ndarray, side: int) -> np.ndarray:
    """The central square of an `[H, W, C]` array at `side` pixels, channel by channel so that none counts as alpha."""
    box = _box((pixels.shape[1], pixels.shape[0]), (side, side), None)
    planes = (Image.fromarray(plane) for plane in pixels.transpose(2, 0, 1))
    return np.stack([np.asarray(plane.resize((side, side), Image.Resampling.BILINEAR, box)) for plane in planes], -1)


def _resized_then_cropped(
    image: Image.Image, size: tuple[int, int], resize: tuple[int, ...], resampling: Image.Resampling
) -> np.ndarray:
    """Pixel for pixel as torchvision's Resize and CenterCrop, since published figures rest on those."""
    width, height = resize[::-1] if len(resize) == 2 else (resize[0] * side // min(image.size) for side in image.size)
    if width * height > MAX_FILE_PIXELS:
        raise ValueError(f"resized, it would have {width:,} x {height:,} pixels")
    left, top = round((width - size[0]) / 2), round((height - size[1]) / 2)
    cut = image.resize((width, height), resampling).crop((left, top, left + size[0], top + size[1]))
    return np.atleast_3d(np.asarray(cut))


def _open(content: bytes) -> ImageFile.ImageFile:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    if image.width * image.height > MAX_FILE_PIXELS:
        raise ValueError(f"{image.width:,} x {image.height:,} pixels is over the limit of {MAX_FILE_PIXELS:,}")
    return image


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation, or 1 (upright) if it cannot be read."""
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Malformed EXIF raises many kinds of error, and does not affect the pixels.
        return 1
    return orientation if orientation in _TURNS else 1


def _box(size: tuple[int, int], target: tuple[int, int], draws: np.ndarray | None) -> Box:
    """The random box of `draws`, or else the largest central box with the target's aspect ratio."""
    width, height = size
    if draws is not None:
        top, left, box_height, box_width = map(int, random_box(draws, height, width))
    else:
        scale = min(width / target[0], height / target[1])
        box_width, box_height = (max(1, round(side * scale)) for side in target)
        left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def _draft(image: Image.Image, box: Box, side: int) -> Box:
    """Makes a large JPEG decode at a smaller scale, with at least twice the pixels needed. Returns the scaled box."""
    left, top, right, bottom = box
    shrink, width = int(min(right - left, bottom - top) / (2 * side)), image.width
    if shrink >= 2 and (drafted := image.draft(None, (width // shrink, image.height // shrink))):
        scale = drafted[1][2] / width
        return left * scale, top * scale, right * scale, bottom * scale
    return box


def _shown(file: ImageFile.ImageFile, content: bytes, channels: int, bit_depth: int) -> Image.Image:
    image = _eight_bits(file, content, bit_depth)
    image.load()
    # Pillow's `exif_transpose` also rewrites the EXIF data, which fails if any other tag is malformed.
    if (orientation := _orientation(file)) != 1:
        image = image.transpose(_TURNS[orientation])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _eight_bits(image: ImageFile.ImageFile, content: bytes, bit_depth: int) -> Image.Image:
    if bit_depth < 16 and _has_16_bits(_open(content)):
        scaled = Image.fromarray(np.rint(_values(content) * (255 / (2**bit_depth - 1))).astype(np.uint8))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        return scaled
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # Pillow's own conversion clips at 255, which turns such an image white.
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit values have no fixed scale")
    return image


def _has_16_bits(image: ImageFile.ImageFile) -> bool:
    """Whether a file that is not yet decoded has 16-bit channels. A PGM with a lower maximum states its own scale."""
    if image.format == "PPM":
        return image.tile[0].args == "I;16B"
    if image.format in ("PNG", "TIFF"):
        return image.mode.startswith("I;16") or (image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args))
    return False


def _values(content: bytes) -> np.ndarray:
    """The values of a 16-bit file as `[H, W]` or `[H, W, 3]`."""
    image = _open(content)
    if image.mode.startswith("I"):
        return np.asarray(image)
    # Of colour values, Pillow keeps only the high byte. Decoding again in the other byte order gives the low byte.
    high = np.asarray(_open(content))[..., :3].astype(np.uint16) << 8
    if image.tile[0].args == "LA;16B":  # For grey with alpha, Pillow has only one byte order.
        return high
    image.tile = [tile._replace(args=_swapped(tile.args)) for tile in image.tile]
    return high | np.asarray(image)[..., :3]


def _swapped(arguments: tuple | str | None) -> tuple:
    """A decoder's arguments, which start with a raw mode such as "RGB;16B", for the other byte order."""
    mode, *others = arguments if isinstance(arguments, tuple) else (arguments,)
    return mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]], *others
