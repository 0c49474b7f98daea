"""Images with more than 8 bits a channel. Scanners and cameras often store 10, 12 or 14 bits in 16-bit files."""

import numpy as np

_USUAL_BITS = (8, 10, 12, 14, 16)


def advice(peak: float) -> str:
    """The advice to state the smallest usual bit depth that holds `peak`."""
    bits = next((bits for bits in _USUAL_BITS if peak < 2**bits), 16)
    return f"If these are {bits}-bit images, give --bit-depth={bits}."


def check_fits(what: str, peak: float, bit_depth: int) -> None:
    if peak >= 2**bit_depth:
        raise ValueError(
            f"{what} has values up to {peak:g}, but --bit-depth={bit_depth} allows at most {2**bit_depth - 1}. "
            + advice(peak)
        )


def check_files(name: str, peaks: np.ndarray, bit_depth: int | None) -> list[str]:
    """Refuses 16-bit files that would be read as nearly black, given each one's largest value. Returns warnings."""
    if not len(peaks):
        return []
    peak = int(peaks.max())
    if bit_depth is not None:
        check_fits(name, peak, bit_depth)
    elif peak < 2**14:
        raise ValueError(
            f"{name}: the 16-bit images only have values from 0 to {peak}, out of 65535, so they would be nearly "
            f"black. {advice(peak)} If they are meant to be this dark, give --bit-depth=16."
        )
    elif (dark := int((peaks < 2**12).sum())) > len(peaks) / 4:
        return [
            f"{name}: {dark:,} of the {len(peaks):,} 16-bit images stay below 4096 and will be nearly black, while "
            f"others reach {peak}. Save them all at one bit depth, or give --bit-depth=16 if this is meant."
        ]
    return []
