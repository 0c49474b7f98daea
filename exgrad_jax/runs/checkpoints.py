"""Orbax checkpoints. Each is complete in itself: arrays under their names, and the metrics up to that moment."""

import concurrent.futures
import contextlib
import hashlib
import itertools
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exgrad_jax.runs.metrics import EpochMetrics, best_epoch

_NAME = re.compile(r"epoch-(\d+)(?:-step-(\d+))?")
_PLAIN_PATH = re.compile(r"[\w/:+ .-]+")

Tree = Any


class DamagedCheckpoint(OSError):
    pass


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]  # "params.*", "statistics.*", "optimizer.*", and with an average "raw.*"
    history: list[EpochMetrics]  # a line for each finished epoch
    steps: list[list[float]]  # the metrics of each step of the unfinished epoch,
    seconds: float  # and the time that they took
    fingerprints: dict[str, Any] | None = None  # of the user's own model with these weights

    @property
    def name(self) -> str:
        return epoch_name(len(self.history)) + (f"-step-{len(self.steps):06}" if self.steps else "")

    def restore(self, group: str, like: Tree) -> Tree:
        """The arrays of one group, in the structure of `like`."""
        import jax

        wanted = {name: (leaf.shape, leaf.dtype) for name, leaf in named(group, like).items()}
        stored = {name: (a.shape, a.dtype) for name, a in self.arrays.items() if name.startswith(group + ".")}
        for name in sorted(wanted.keys() | stored.keys()):
            if wanted.get(name, [None])[0] != stored.get(name, [None])[0]:
                raise ValueError(
                    f"This is not the model that the run trained: {name} is {wanted.get(name, 'missing')} here and "
                    f"{stored.get(name, 'missing')} in the checkpoint."
                )
        leaves = [self.arrays[name].astype(dtype, copy=False) for name, (_, dtype) in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)


def epoch_name(epoch: int) -> str:
    return f"epoch-{epoch:04}"


def named(group: str, tree: Tree) -> dict[str, Any]:
    import jax

    leaves = jax.tree.leaves_with_path(tree)
    return {f"{group}.{jax.tree_util.keystr(path, simple=True, separator='.')}": leaf for path, leaf in leaves}


def digest(arrays: dict[str, np.ndarray], notes: str = "") -> str:
    hashed = hashlib.sha256(notes.encode())
    for name in sorted(arrays):
        hashed.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return hashed.hexdigest()[:16]


class Checkpoints:
    """The checkpoints of one run. Only one host touches them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: concurrent.futures.Future[None] | None = None

    def names(self) -> list[str]:
        """Oldest first. Orbax gives a checkpoint its name only once it is whole."""
        matches = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.glob("epoch-*")))
        return [match[0] for match in sorted(matches, key=lambda match: (int(match[1]), int(match[2] or 0)))]

    def best(self, history: list[EpochMetrics], select: str) -> str | None:
        """The best of the epochs whose checkpoints are still there."""
        names = set(self.names())
        epoch = best_epoch(history, select, {line["epoch"] for line in history if epoch_name(line["epoch"]) in names})
        return None if epoch is None else epoch_name(epoch)

    def load(self, name: str) -> Checkpoint:
        try:
            with self._orbax() as (orbax, folder):
                stored = orbax.restore(folder / name)
            arrays = {key: np.asarray(array) for key, array in stored["arrays"].items()}
            notes, checksum = (stored[key].tobytes().decode() for key in ("notes", "digest"))
            if digest(arrays, notes) != checksum:
                raise ValueError("its content has changed")
        except MemoryError:
            raise
        except Exception as error:  # Orbax has no one error for a file that is cut short or missing
            raise DamagedCheckpoint(f"The checkpoint {self.folder / name} is damaged ({_cause(error)}).") from error
        return Checkpoint(arrays, *json.loads(notes))

    def recover(self) -> tuple[Checkpoint | None, list[str]]:
        """The newest intact checkpoint, and a message for each damaged one, which is renamed out of the way."""
        for unfinished in self.folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished)
        newest, messages = None, []
        for name in reversed(self.names()):
            try:
                loaded = self.load(name)
                newest = newest or loaded
            except DamagedCheckpoint as error:
                places = (self.folder / f"damaged-{number}-{name}" for number in itertools.count(1))
                aside = (self.folder / name).rename(next(place for place in places if not place.exists()))
                messages.append(f"{error} It is set aside as {aside.name}.")
        return newest, messages

    def save(self, checkpoint: Checkpoint, select: str) -> None:
        """Starts writing in the background, once the write before has ended."""
        self.wait()
        if checkpoint.name not in self.names():
            self._pending = self._writer.submit(self._write, checkpoint, select)

    @property
    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Waits for the write in progress, and raises if it failed."""
        pending, self._pending = self._pending, None
        if pending and (error := pending.exception()):
            advice = "make room" if "No space" in _cause(error) else "mend that or move the run folder"
            raise OSError(
                f"A checkpoint could not be written and read back in {self.folder} ({_cause(error)}). The earlier ones "
                f"are intact: {advice}, and run the same command to go on."
            ) from error

    def prune(self, history: list[EpochMetrics], select: str, spare: bool) -> None:
        """Keeps the newest and the best; with `spare`, also the one before the newest and the best as of then."""
        names = self.names()
        keep = {names[-1], self.best(history, select)}
        if spare and len(names) > 1:
            keep |= {names[-2], self.best(history[: int(names[-2].split("-")[1])], select)}
        for name in set(names) - keep:
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            shutil.rmtree((self.folder / name).rename(self.folder / f"{name}.orbax-checkpoint-tmp"))

    def _write(self, checkpoint: Checkpoint, select: str) -> None:
        self.folder.mkdir(exist_ok=True)
        # When Orbax finds that out by itself, it prints a traceback for every array.
        if shutil.disk_usage(self.folder).free < sum(a.nbytes for a in checkpoint.arrays.values()) + 2**20:
            raise OSError("No space left on device")
        notes = json.dumps(checkpoint[1:])
        texts = {"notes": notes, "digest": digest(checkpoint.arrays, notes)}
        encoded = {key: np.frombuffer(text.encode(), np.uint8) for key, text in texts.items()}
        with self._orbax() as (orbax, folder):
            orbax.save(folder / checkpoint.name, {"arrays": checkpoint.arrays, **encoded})
        self.load(checkpoint.name)  # no earlier one is deleted until this one has been read back
        self.prune(checkpoint.history, select, spare=True)

    @contextlib.contextmanager
    def _orbax(self) -> Iterator[tuple[Any, Path]]:
        """A checkpointer for this host alone, and a path by which it can reach the folder."""
        import jax

        with contextlib.ExitStack() as stack:
            # Finding no handler, Orbax would set up the process's logging, and print tracebacks that it also raises.
            logging.root.addHandler(handler := logging.NullHandler())
            stack.callback(logging.root.removeHandler, handler)
            import orbax.checkpoint as ocp

            folder = self.folder
            # Orbax takes brackets in a path for a pattern, and fails on other characters too.
            if not _PLAIN_PATH.fullmatch(folder.as_posix()):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoints")
                folder.symlink_to(self.folder)
            # Orbax's v1 interface always calls on the other hosts, so this is v0.
            alone = ocp.options.MultiprocessingOptions(jax.process_index(), active_processes={jax.process_index()})
            handling = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
            yield ocp.Checkpointer(handling, multiprocessing_options=alone), folder


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    text = "No space left on device" if "No space left" in str(error) else str(error)
    return text.partition("\n")[0][:120] or type(error).__name__
