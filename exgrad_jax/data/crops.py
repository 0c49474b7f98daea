"""Which part of an image the network sees. The settings read this module, so it does not load JAX."""

import math
from typing import Any, NamedTuple

AUGMENTATIONS = ("resized-crop", "crop", "flip", "idbh")  # in the order in which they apply
_TRIES = 10
DRAWS = 2 * _TRIES + 2


class Framing(NamedTuple):
    """How an image file is scaled before its centre is cut out."""

    # The shorter side, or the height and the width. By default the crop is as large as the image allows.
    resize: tuple[int, ...] = ()
    interpolation: str = "bilinear"

    @classmethod
    def of(cls, resize: Any, interpolation: str | None) -> "Framing":
        sides = (resize,) if isinstance(resize, int) else tuple(resize or ())
        return cls(sides, interpolation or "bilinear")


DEFAULT_FRAMING = Framing()


def random_box(
    draws: Any, height: int, width: int, areas: tuple[float, float] = (0.08, 1), widest: float = 4 / 3
) -> tuple[Any, Any, Any, Any]:
    """Top, left, height and width in whole pixels, from `DRAWS` uniform numbers in [0, 1).

    The defaults give torchvision's RandomResizedCrop, in NumPy for files on the host and in JAX on the device.
    The box is the first of ten that fits, with a share of the image within `areas` and a log-uniform aspect up to
    `widest` either way. If none fits, it is the largest central box with such an aspect.
    """
    xp = draws.__array_namespace__()
    area = height * width * (areas[0] + (areas[1] - areas[0]) * draws[:_TRIES])
    aspect = xp.exp(math.log(widest) * (2 * draws[_TRIES:-2] - 1))
    heights, widths = xp.rint(xp.sqrt(area / aspect)), xp.rint(xp.sqrt(area * aspect))
    fits = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)
    first, found = fits.argmax(), fits.any()
    h = xp.where(found, heights[first], min(height, round(width * widest)))
    w = xp.where(found, widths[first], min(width, round(height * widest)))
    top = xp.where(found, xp.floor(draws[-2] * (height - h + 1)), (height - h) // 2)
    left = xp.where(found, xp.floor(draws[-1] * (width - w + 1)), (width - w) // 2)
    return top, left, h, w
