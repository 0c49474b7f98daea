"""Orbax checkpoints. Each is whole in itself: arrays under their names, and the metrics up to that moment."""

import concurrent.futures
import hashlib
import itertools
import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from exgrad_jax.method.trees import Tree
from exgrad_jax.training.history import Line, best_epoch

_NAME = re.compile(r"epoch-(\d+)(?:-step-(\d+))?")


class DamagedCheckpoint(OSError):
    pass


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]  # "params.*", "statistics.*", "momentum.*", and behind an average "raw.*"
    history: list[Line]  # a line for each finished epoch
    figures: list[list[float]]  # a row for each step of the unfinished epoch,
    seconds: float  # and the time that they took

    @property
    def name(self) -> str:
        return epoch_name(len(self.history)) + (f"-step-{len(self.figures):06}" if self.figures else "")

    @property
    def notes(self) -> str:
        return json.dumps([self.history, self.figures, self.seconds])

    def steps_taken(self, steps_per_epoch: int) -> int:
        return len(self.history) * steps_per_epoch + len(self.figures)

    def restore(self, group: str, like: Tree) -> Tree:
        """The arrays of one group, in the structure of `like`."""
        wanted = {name: (leaf.shape, leaf.dtype) for name, leaf in named(group, like).items()}
        stored = {name: (a.shape, a.dtype) for name, a in self.arrays.items() if name.startswith(group + ".")}
        for name in sorted(wanted.keys() | stored.keys()):
            if wanted.get(name) != stored.get(name):
                raise ValueError(
                    f"This is not the model that the run trained: {name} is {wanted.get(name, 'missing')} here and "
                    f"{stored.get(name, 'missing')} in the checkpoint."
                )
        return jax.tree.unflatten(jax.tree.structure(like), [self.arrays[name] for name in wanted])


def epoch_name(epoch: int) -> str:
    return f"epoch-{epoch:04}"


def named(group: str, tree: Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {f"{group}.{jax.tree_util.keystr(path, simple=True, separator='.')}": leaf for path, leaf in leaves}


def digest(arrays: dict[str, np.ndarray], notes: str = "") -> str:
    hashed = hashlib.sha256(notes.encode())
    for name in sorted(arrays):
        hashed.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return hashed.hexdigest()[:16]


class Checkpoints:
    """The checkpoints of one run. Only one host touches them."""

    def __init__(self, folder: Path, select: str) -> None:
        self.folder, self._select = folder.absolute(), select
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: concurrent.futures.Future[None] | None = None

    def names(self) -> list[str]:
        """Oldest first. Orbax gives a checkpoint its name only once it is whole."""
        matches = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.glob("epoch-*")))
        return [match[0] for match in sorted(matches, key=lambda match: (int(match[1]), int(match[2] or 0)))]

    def best(self, history: list[Line]) -> str | None:
        """The best of the epochs whose checkpoints are still there."""
        names = set(self.names())
        epoch = best_epoch(history, self._select, {n["epoch"] for n in history if epoch_name(n["epoch"]) in names})
        return None if epoch is None else epoch_name(epoch)

    def load(self, name: str) -> Checkpoint:
        try:
            stored = _orbax().restore(self.folder / name)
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
        """The newest sound checkpoint, and a message for each damaged one, which is renamed out of the way."""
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

    def save(self, checkpoint: Checkpoint) -> None:
        """Starts writing in the background, once the write before has ended."""
        self.wait()
        if checkpoint.name not in self.names():
            self._pending = self._writer.submit(self._write, checkpoint)

    def wait(self) -> None:
        """Waits for the write in progress, and raises if it failed."""
        pending, self._pending = self._pending, None
        if pending and (error := pending.exception()):
            raise OSError(
                f"A checkpoint could not be written in {self.folder} ({_cause(error)}). The earlier ones are intact: "
                "make room, and run the same command to go on."
            ) from error

    def prune(self, history: list[Line], spare: bool) -> None:
        """Keeps the newest and the best; with `spare`, also the one before the newest and the best as of then."""
        names = self.names()
        keep = {names[-1], self.best(history)}
        if spare and len(names) > 1:
            keep |= {names[-2], self.best(history[: int(names[-2].split("-")[1])])}
        for name in set(names) - keep:
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            shutil.rmtree((self.folder / name).rename(self.folder / f"{name}.orbax-checkpoint-tmp"))

    def _write(self, checkpoint: Checkpoint) -> None:
        # When Orbax finds that out by itself, it prints a traceback for every array.
        if shutil.disk_usage(self.folder.parent).free < sum(a.nbytes for a in checkpoint.arrays.values()) + 2**20:
            raise OSError("No space left on device")
        texts = {"notes": checkpoint.notes, "digest": digest(checkpoint.arrays, checkpoint.notes)}
        encoded = {key: np.frombuffer(text.encode(), np.uint8) for key, text in texts.items()}
        _orbax().save(self.folder / checkpoint.name, {"arrays": checkpoint.arrays, **encoded})
        self.prune(checkpoint.history, spare=True)


def _orbax() -> Any:
    """A checkpointer for this host alone. Orbax's v1 interface has none: it always calls on the other hosts."""
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # it logs tracebacks for errors that it also raises
    alone = ocp.options.MultiprocessingOptions(jax.process_index(), active_processes={jax.process_index()})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    text = "No space left on device" if "No space left" in str(error) else str(error)
    return text.partition("\n")[0][:120] or type(error).__name__
