"""Bounds on what is loaded, checked from headers before the data is read."""

import math

MAX_SIDE = 2048
MAX_CLASSES = 100_000
MAX_BYTES = 32 * 2**30
MAX_FILE_PIXELS = 2**27
MAX_FILE_BYTES = 2**30


def check_side(what: object, side: int) -> None:
    if not 1 <= side <= MAX_SIDE:
        raise ValueError(f"{what}: an image side of {side:,} is outside 1 to {MAX_SIDE:,} pixels. Resize the images.")


def check_classes(what: object, count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise ValueError(f"{what}: found {count:,} classes, but 2 to {MAX_CLASSES:,} are needed. Check the labels.")


def check_bytes(what: object, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{what} needs {math.ceil(size / 2**30):,} GiB of memory, over the limit of {MAX_BYTES // 2**30} GiB. "
            "Store the images as files in class folders, which are streamed."
        )
