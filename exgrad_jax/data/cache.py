"""The user's cache folder, and arrays that are kept there because they are slow to compute."""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("EXGRAD_CACHE") or platformdirs.user_cache_dir("exgrad"))


def load(name: str) -> np.ndarray | None:
    """The array saved under `name`, or None if it is missing or fails the checksum of its `.npz` file."""
    try:
        with np.load(cache_folder() / f"{name}.npz") as archive:
            return archive["array"]
    except Exception:  # Whatever is wrong with the file, the array can be computed again.
        return None


def save(name: str, array: np.ndarray) -> None:
    """Saves the array if the cache is writable. Other processes never see a partly written file."""
    path = cache_folder() / f"{name}.npz"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            np.savez(written := Path(folder, path.name), array=array)
            written.replace(path)
