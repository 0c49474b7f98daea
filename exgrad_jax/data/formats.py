"""What a path holds, judged by its content, so that an error can name the format."""

import re
import tarfile
import zipfile
import zlib
from pathlib import Path

NPZ = "an .npz file"
TAR = "a tar archive"
SOURCES = (
    "--data reads a folder of images as CLASS/FILE or as train/CLASS/FILE and test/CLASS/FILE, an .npz file with "
    "x_train, y_train, x_test and y_test, a CIFAR archive, or tfds:NAME."
)

# Patterns for the first bytes of a file.
_SIGNATURES = {
    rb"\Z": "an empty file",
    rb"\x93NUMPY": "a single NumPy array (.npy)",
    rb"MATLAB": "a MATLAB file (.mat)",
    rb"\x89HDF": "an HDF5 file (.h5)",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"\x80\x02\x8a\x0al\xfc": "a PyTorch file (.pt)",
    rb"\x80[\x02-\x05]|\([dl]p0\n": "a Python pickle",
    rb".{8}\{\"": "a safetensors file",
    rb"\0\0\x08[\x01\x03]": "an IDX file (MNIST's format)",
    rb".{128}DICM": "a DICOM file",
    rb"\x89PNG|\xff\xd8\xff|GIF8|BM.{4}\0{4}|II\*\0|MM\0\*|RIFF.{4}WEBP|.{4}ftypavif|P[1-6]\s": "a single image",
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": "a compressed file",
    rb"(\xff\xfe|[^\x00-\x08]*\Z)": "a text file, such as a CSV table",
}


def local_path(flag: str, given: str | Path) -> Path:
    """The path that the user gave for `flag`, which must not be a URL."""
    if Path(given).exists():
        return Path(given)
    if re.match(r"[a-zA-Z][\w+.-]+:/", str(given)):  # One slash, because `Path` drops the second.
        raise ValueError(f"{flag}={given} is a URL, but only local paths are read. Download or mount the data first.")
    return Path(given).expanduser()


def describe(path: Path) -> str:
    """The file's format, as a phrase that follows "is"."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _describe_zip(path)
    try:
        if any(start) and tarfile.is_tarfile(path):
            return TAR
    except (EOFError, zlib.error):  # The tar reader reports this damage.
        return TAR
    matches = (kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL))
    return next(matches, f"a {path.suffix or 'binary'} file of unknown format")


def _describe_zip(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        return NPZ  # The .npz reader reports this damage.
    if any(name.endswith("/data.pkl") for name in names):
        return "a PyTorch file (.pt)"
    return NPZ if any(name.endswith(".npy") and "/" not in name for name in names) else "a ZIP archive"
