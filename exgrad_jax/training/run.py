"""A run folder, which describes itself. Reading one needs no JAX."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from exgrad_jax.training.config import Config
from exgrad_jax.training.history import Line

FORMAT_VERSION = 2


class Run:
    """The folder at `path`: config.json, metrics.jsonl, results.json, checkpoints/ and evaluations/."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def exists(self) -> bool:
        return (self.path / "config.json").exists()

    def record(self) -> dict[str, Any]:
        """config.json: every setting, `classes`, `dataset`, `versions` and `device`."""
        if not self.exists():
            cause = "it has no config.json" if self.path.exists() else "it does not exist"
            raise FileNotFoundError(f"{self.path} is not a run folder: {cause}.")
        record = self._read("config.json")
        version = record.get("format_version")
        if not isinstance(version, int) or "dataset" not in record:
            raise ValueError(f"{self.path} is not a run folder: its config.json belongs to something else.")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version}, and this exgrad_jax reads up to {FORMAT_VERSION}. "
                "Upgrade exgrad_jax."
            )
        return record

    def config(self) -> Config:
        return Config.from_settings(self.record())

    def results(self) -> dict[str, Any]:
        """results.json, or nothing before the first evaluation."""
        return self._read("results.json") if (self.path / "results.json").exists() else {}

    def is_finished(self) -> bool:
        return bool(self.results().get("finished"))

    def metrics(self) -> list[Line]:
        path = self.path / "metrics.jsonl"
        lines = path.read_text("utf-8-sig").split("\n")[:-1] if path.exists() else []  # a kill may cut the last short
        return [json.loads(line) for line in lines if line.strip()]

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        write_whole(self.path / name, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())

    def own_folder(self, name: str) -> Path:
        """A sub-folder to write in. In a run from someone else, a link could lead anywhere."""
        if (self.path / name).is_symlink():
            raise ValueError(f"{self.path / name} is a link, and nothing is written through one. Make it a folder.")
        return self.path / name

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out; the system frees a dead one's lock. A folder that stays empty is removed."""
        for name in ("checkpoints", "evaluations", "tensorboard"):
            self.own_folder(name)
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise OSError(f"Another process is using {self.path}. Wait for it, or choose another --out.") from None
        try:
            yield
        finally:
            unused = not self.exists()
            if unused:
                (self.path / ".lock").unlink(missing_ok=True)
            lock.release()
            for folder in made if unused else []:
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.path / name} is damaged: {error}.") from error


def check_folder(out: Path) -> None:
    if out.is_file():
        raise ValueError(f"--out={out} is a file. Name a folder.")


def write_whole(path: Path, content: bytes) -> None:
    """After a kill or a full disk, the file is either as it was or as it should be."""
    partial = path.with_name(f".{path.name}.partial")
    with _naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # in a folder from someone else, it could be a link that leads out
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def append(path: Path, content: bytes) -> None:
    with _naming(path), path.open("ab") as file:
        file.write(content)


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    write_whole(path, buffer.getvalue())


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror}.") from error
