"""A run folder, which describes itself."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from exgrad_jax.runs import files
from exgrad_jax.runs.checkpoints import Checkpoint, Checkpoints
from exgrad_jax.runs.config import Config
from exgrad_jax.runs.metrics import EpochMetrics
from exgrad_jax.runs.record import FORMAT_VERSION, RunRecord

_LEASE_SECONDS = 60
_RESTORE = "Delete it and run the training command again, which writes it anew without repeating any training."


class Run:
    """The folder at `path`: config.json, metrics.jsonl, results.json, checkpoints/ and evaluations/."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.local_folder(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def exists(self) -> bool:
        return (self.path / "config.json").exists()

    def check_unused(self) -> None:
        """For a folder without config.json, in which a run is about to begin."""
        for name in ("checkpoints", "metrics.jsonl", "results.json", "curves.png"):
            if (self.path / name).exists():
                raise ValueError(
                    f"{self.path} holds {name} but no config.json, so it is not resumed. Choose another --out."
                )

    def record(self) -> RunRecord:
        if not self.exists():
            cause = "it has no config.json" if self.path.exists() else "it does not exist"
            raise FileNotFoundError(f"{self.path} is not a run folder: {cause}.")
        return read_record(self.path / "config.json")

    def write_record(self, record: RunRecord) -> None:
        files.write_json(self.path / "config.json", record.to_json())

    def config(self) -> Config:
        return self.record().config

    def results(self) -> dict[str, Any]:
        """results.json, or nothing before the first evaluation."""
        if not (path := self.path / "results.json").exists():
            return {}
        with files.reading(path, _RESTORE):
            results = dict(json.loads(path.read_bytes()))
            return results | {"evaluations": list(results["evaluations"])}

    def is_finished(self) -> bool:
        return bool(self.results().get("finished"))

    def metrics(self) -> list[EpochMetrics]:
        """The lines of metrics.jsonl, one for each finished epoch."""
        if not (path := self.path / "metrics.jsonl").exists():
            return self.checkpoint("last").history if self.checkpoints().names() else []
        with files.reading(path, "Delete it: the last checkpoint has a copy, which is then used."):
            history = [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
            epochs = self.config().epochs if self.is_finished() else len(history)
            if [line["epoch"] for line in history] != list(range(1, epochs + 1)):
                raise ValueError(f"it must have each of {epochs} epochs once")
        return history

    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    def checkpoint_name(self, which: str) -> str | None:
        """That of the "best" or the "last" checkpoint, if there is one yet."""
        if which not in ("best", "last"):
            raise ValueError(f"checkpoint={which!r} must be 'best' or 'last'.")
        if which == "best" and self.is_finished():
            return str(self.results()["checkpoint"])
        checkpoints = self.checkpoints()
        if not (names := checkpoints.names()):
            return None
        if which == "last" or self.record().outside:
            return names[-1]
        return checkpoints.best(checkpoints.load(names[-1]).history, self.config().select)

    def checkpoint(self, which: str) -> Checkpoint:
        if (name := self.checkpoint_name(which)) not in self.checkpoints().names():
            cause = f": {name} is missing" if name else " yet"
            raise FileNotFoundError(f"{self.path} has no {which} checkpoint{cause}.")
        return self.checkpoints().load(name)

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
        try:
            lock = _acquired(self.path)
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


def _acquired(folder: Path) -> filelock.BaseFileLock:
    lock: filelock.BaseFileLock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # This file system has no locks. A marker that its holder keeps renewing expires if that job is killed.
        lock = filelock.SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=1.5 * _LEASE_SECONDS)
    return lock


def read_record(path: Path) -> RunRecord:
    advice = "Restore it from a copy."
    with files.reading(path, advice):
        stored = dict(json.loads(path.read_bytes()))
    version = stored.get("format_version")
    if not isinstance(version, int) or "dataset" not in stored:
        raise ValueError(f"{path.parent} is not a run folder: its {path.name} belongs to something else.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path.parent} has format version {version}, and this exgrad_jax reads up to {FORMAT_VERSION}. "
            "Upgrade exgrad_jax."
        )
    with files.reading(path, advice):
        return RunRecord.from_json(stored)
