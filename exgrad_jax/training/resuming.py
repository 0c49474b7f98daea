"""Finds the folder that holds a run, and makes sure that it is the same run."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from exgrad_jax.backend.devices import Devices
from exgrad_jax.runs.folder import Run
from exgrad_jax.runs.record import RunRecord


def stored_record(run: Run) -> RunRecord | None:
    if run.exists():
        return run.record()
    run.check_unused()
    return None


def check_same_run(run: Run, stored: RunRecord, record: RunRecord) -> None:
    if stored.outside:
        raise ValueError(
            f"{run.path} holds the evaluation of a model that was trained elsewhere. Choose another --out."
        )
    if differing := stored.differences(record):
        raise ValueError(f"{run.path} holds another run: {'; '.join(differing)}. Choose another --out.")


def shared_record(run: Run, devices: Devices) -> RunRecord | None:
    """The stored record, which the first host reads for all."""
    stored: Any = devices.on_primary(lambda: (record := stored_record(run)) and record.to_json())
    return stored and RunRecord.from_json(stored)


def settled(record: RunRecord, stored: RunRecord | None, devices: Devices) -> RunRecord:
    """The record with what the hardware decides, or what it decided when the stored run began."""
    if record.config.precision == "auto":
        automatic = "mixed" if devices.has_bfloat16 else "float32"
        record = record.with_config(precision=stored.config.precision if stored else automatic)
    if stored:
        record = dataclasses.replace(record, images_per_step=stored.images_per_step)
        record = record.with_config(name=record.config.name or stored.config.name)
    return record


def find_folder(parent: Path, record: RunRecord, under_rules: Callable[[int], RunRecord], devices: Devices) -> Run:
    """The folder in `parent` that holds this run, or else a new one.

    The name alone cannot decide: earlier formats named their folders otherwise, and a fingerprint has no hash.
    `under_rules` gives the record as it is when the data is split by that version of the rules.
    """
    name = record.folder_name
    taken = devices.on_primary(lambda: sorted(path.name for path in parent.glob(f"{name.rpartition('-')[0]}-*")))
    for folder in sorted(taken, key=lambda folder: not folder.startswith(name)):
        run, is_named_so = Run(parent / folder), folder.startswith(name)
        with contextlib.suppress(*[] if is_named_so else [ValueError]):  # another run's trouble is not this one's
            stored = shared_record(run, devices)
            # An automatic precision is hashed as "auto", so another kind of machine finds the same folder.
            given = stored and settled(under_rules(stored.dataset.rules), stored if is_named_so else None, devices)
            if not stored.differences(given) if stored and given else is_named_so:
                return run
    names = (name if number == 1 else f"{name}-{number}" for number in range(1, len(taken) + 2))
    return Run(parent / next(name for name in names if name not in taken))
