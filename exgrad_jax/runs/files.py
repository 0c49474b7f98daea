"""Writing and reading a run's files so that neither a kill nor a full disk leaves half of one."""

import contextlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np


def local_folder(path: str | os.PathLike[str]) -> Path:
    if re.match(r"[a-z][a-z\d+]+:/", os.fspath(path)):
        raise ValueError(f"{path} is a URL, but only local folders work. Mount the bucket, or copy the folder later.")
    if (path := Path(path).expanduser()).is_file():
        raise ValueError(f"{path} is a file. Name a folder.")
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # in a folder from someone else, it could be a link that leads out
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror}.") from error


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)


@contextlib.contextmanager
def reading(path: Path, advice: str) -> Iterator[None]:
    """Turns whatever a damaged JSON or NumPy file raises into an error that names it, and says how to mend it."""
    try:
        yield
    except PermissionError:
        raise
    except (ValueError, TypeError, LookupError, EOFError, OSError, RuntimeError, zipfile.error, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}). {advice}") from error


def read_arrays(path: Path, advice: str) -> dict[str, np.ndarray]:
    with reading(path, advice), np.load(path) as stored:
        if stored.zip.testzip():
            raise ValueError("its content has changed")
        return dict(stored)
