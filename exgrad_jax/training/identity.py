"""What a run records about itself, and whether two records are the same experiment."""

import dataclasses
import hashlib
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

from exgrad_jax import __version__
from exgrad_jax.data.dataset import Dataset
from exgrad_jax.data.extra import Extra
from exgrad_jax.training.config import INCIDENTAL, PATHS, Config, flag

Record = dict[str, Any]

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# Any new setting joins these, so that the folders of the runs that do without it keep their names.
_NAMED_IF_SET = ("schedule", "warmup", "ema", "label_smoothing", "activation", "cutmix", "extra_ratio")


def describe(config: Config, dataset: Dataset, extra: Extra | None = None) -> Record:
    """The part of config.json that comes from the settings and the data."""
    settings = config.settings()
    for name in PATHS:
        # Absolute, so that later commands find it from anywhere.
        if settings[name] and settings[name] not in ("digits", "cifar10", "cifar100"):
            path = Path(settings[name]).expanduser()
            settings[name] = str(path.absolute()) if path.exists() else settings[name]
    mean, deviation = dataset.channel_moments()
    return settings | {
        "classes": list(dataset.classes),
        "dataset": {
            "name": dataset.name,
            "image_shape": list(dataset.image_shape),
            "images": {"train": len(dataset.train), "val": len(dataset.val), "test": len(dataset.test)},
            "split_rule": dataset.split_rule,
            "mean": list(mean),
            "deviation": list(deviation),
            "fingerprint": dataset.fingerprint() | ({"extra": extra.fingerprint} if extra else {}),
        },
        "versions": {"exgrad_jax": __version__} | {name: importlib.metadata.version(name) for name in _PACKAGES},
    }


def science(record: Record) -> dict[str, Any]:
    """All that can change a run's results, keyed by flag or by the part of the data."""
    settings = Config.from_settings(record).settings()
    names = (field.name for field in dataclasses.fields(Config) if field.name not in INCIDENTAL)
    if not settings["test_curves"]:
        settings["test_size"] = None  # then it only says how much of the test set the last evaluation takes
    hashes = record["dataset"]["fingerprint"]
    parts = {f"{part} images": hashes[part] for part in hashes}
    if "model_shapes" in record:
        parts["model shapes"] = record["model_shapes"]
    return {flag(name): settings[name] for name in names} | parts


def differences(stored: Record, given: Record) -> list[str]:
    there, here = science(stored), science(given)
    names = [name for name in here if name in there and there[name] != here[name]]
    found = [f"{name} is {there[name]} there and {here[name]} here" for name in names if name.startswith("--")]
    if parts := [name.removesuffix(" images") for name in names if name.endswith(" images")]:
        source = "extra_data" if parts == ["extra"] else "data"
        found.append(f"the {', '.join(parts)} images differ ({stored[source]} there, {given[source]} here)")
    return found + (["the model's weights have other shapes"] if "model shapes" in names else [])


def short_hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]


def default_folder(record: Record, *more: Any) -> Path:
    """The same on every machine, so that running a command again finds its run."""
    unset = {flag(name): getattr(Config, name) for name in _NAMED_IF_SET}
    code = short_hash([{k: v for k, v in science(record).items() if k not in unset or v != unset[k]}, *more])
    radius = [f"r{record['radius']:g}"] if record["radius"] else []
    words = [record["dataset"]["name"], record["model"], record["method"], *radius, f"seed{record['seed']}", code]
    return Path("runs", re.sub(r"[^\w.-]+", "-", "-".join(words)))
