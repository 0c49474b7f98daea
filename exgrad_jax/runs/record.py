"""config.json: what a run records about itself, and whether two records are of the same experiment."""

import dataclasses
import hashlib
import importlib.metadata
import json
import os
import re
from pathlib import Path
from typing import Any

from exgrad_jax import __version__
from exgrad_jax.imports import is_built_in
from exgrad_jax.method import methods
from exgrad_jax.runs import defaults
from exgrad_jax.runs.config import HOOKS, INCIDENTAL, OF_IMAGES, Config, flag
from exgrad_jax.runs.fingerprint import Fingerprint

FORMAT_VERSION = 3
FROM_PYTHON = "python:"  # begins the name of what was passed to `train` as an object
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# The only settings that say anything about a model that was trained elsewhere.
_OF_OUTSIDE = {"data", "model", "name", "norm", "epsilon", "eval_attack_steps", *OF_IMAGES}


@dataclasses.dataclass(frozen=True)
class DataRecord:
    name: str
    image_shape: tuple[int, ...]
    images: dict[str, int]  # in "train", "val" and "test"
    fingerprint: dict[str, str]  # a hash of each of those parts, and of "extra"
    split_rule: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    rules: int  # the version of the rules that numbered the classes, split the images and hashed them
    test_list: str | None = None  # the file that named the test images of an outside model
    content: str | None = None  # and a hash of those that ignores the model's crop and its order of classes

    @property
    def moments(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """What a built-in model normalises each channel with."""
        return self.mean, self.deviation


@dataclasses.dataclass(frozen=True)
class RunRecord:
    config: Config  # with its defaults filled in
    classes: tuple[str, ...]
    dataset: DataRecord
    images_per_step: int
    method_name: str
    coefficients: tuple[float | None, ...]
    versions: dict[str, str]
    device: str
    # Of each hook that is not built in, and of the "initial weights" of the user's own model.
    fingerprints: dict[str, Fingerprint] = dataclasses.field(default_factory=dict)
    model_shapes: str | None = None  # a hash, for the user's own model
    untrained: bool = False  # whether a model that was passed as an object had freshly initialised weights
    init_weights: str | None = None  # a hash of the weights of --init, or of an outside model
    outside: bool = False  # whether the model was trained elsewhere, and only evaluated here

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunRecord":
        stored = _migrated(stored) if stored["format_version"] < 3 else stored
        fields = {field.name: stored.get(field.name) for field in dataclasses.fields(cls)}
        fields["outside"] = stored.get("outside", False)
        fields["config"] = Config.from_settings(stored)
        fields["dataset"] = DataRecord(**_with_tuples(stored["dataset"]))
        fields["fingerprints"] = {name: Fingerprint(**parts) for name, parts in stored["fingerprints"].items()}
        return cls(**_with_tuples(fields))

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in dataclasses.asdict(self).items() if name != "config"}
        return {"format_version": FORMAT_VERSION, **self._settings, **fields}

    @property
    def _settings(self) -> dict[str, Any]:
        settings = self.config.settings()
        return settings | dict.fromkeys(settings.keys() - _OF_OUTSIDE if self.outside else ())

    def with_config(self, **changes: Any) -> "RunRecord":
        return dataclasses.replace(self, config=self.config.updated(**changes))

    @property
    def model(self) -> str:
        return str(self.config.model)

    @property
    def steps_per_epoch(self) -> int:
        return self.dataset.images["train"] // self.images_per_step

    @property
    def identity(self) -> dict[str, Any]:
        """All that can change a run's results and can be compared exactly: the fingerprints cannot."""
        settings = {name: value for name, value in self._settings.items() if name not in INCIDENTAL}
        if not self.config.test_curves:
            settings["test_size"] = None  # then it only says how much of the test set the last evaluation takes
        hashes: dict[str, Any] = {f"{part} images": value for part, value in self.dataset.fingerprint.items()}
        hashes |= {"model shapes": self.model_shapes, "init weights": self.init_weights}
        if self.outside:
            return settings | hashes
        of_method = {"method name": self.method_name, "coefficients": self.coefficients}
        return settings | hashes | ({} if is_built_in(self.config.method) else of_method)

    def differences(self, given: "RunRecord") -> list[str]:
        """How `given` ("here") differs from this stored run ("there")."""
        there, here = self.identity, given.identity
        names = [name for name in here | there if there.get(name) != here.get(name)]
        found = [
            f"{flag(name) if hasattr(Config, name) else name} is {there.get(name)} there and {here.get(name)} here"
            for name in names
            if not name.endswith(" images") and not self._is_renamed(name, given)
        ]
        if parts := [name.removesuffix(" images") for name in names if name.endswith(" images")]:
            source = "extra_data" if parts == ["extra"] else "data"
            paths = (getattr(record.config, source) for record in (self, given))
            found.append("the {} images differ ({} there, {} here)".format(", ".join(parts), *paths))
        for name, fingerprint in self.fingerprints.items():
            if not fingerprint.matches(given.fingerprints.get(name, fingerprint)):
                found.append(f"the {name} computes something else" if name in HOOKS else f"the {name} differ")
        return found

    def _is_renamed(self, hook: str, given: "RunRecord") -> bool:
        """The user's code is known by its fingerprint, so it may move or be passed another way."""
        if hook in self.fingerprints:
            return hook in given.fingerprints
        return hook == "model" and self.model.startswith(FROM_PYTHON) and given.model.startswith(FROM_PYTHON)

    @property
    def folder_name(self) -> str:
        """The same on every machine. It ends in a hash of the settings and the data."""
        config = self.config
        radius = [f"r{config.radius:g}"] if config.radius else []
        code = short_hash({name: value for name, value in self.identity.items() if value is not None})
        training = [] if self.outside else [config.method, *radius, f"seed{config.seed}"]
        words = [self.dataset.name, self.model, *training, code]
        return re.sub(r"[^\w.-]+", "-", "-".join(words))


def installed_versions() -> dict[str, str]:
    return {"exgrad_jax": __version__} | {name: importlib.metadata.version(name) for name in _PACKAGES}


def absolute(path: str | os.PathLike[str]) -> str:
    """So that later commands find it from anywhere."""
    if path in ("digits", "cifar10", "cifar100") or not Path(path).expanduser().exists():
        return os.fspath(path)
    return str(Path(path).expanduser().absolute())


def short_hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A record of format 1 or 2. Those had only built-in methods, SGD and PGD, and no fingerprints."""
    if stored["method"] not in methods.NAMES:
        raise ValueError(f"{stored['method']!r} is not a method of format {stored['format_version']}")
    method = methods.load(stored["method"])
    settings = Config.from_settings(stored).resolved(method).settings()
    new = {"method_name": method.name, "coefficients": defaults.coefficients(settings, method), "fingerprints": {}}
    return stored | settings | new | {"dataset": stored["dataset"] | {"rules": 1}, "untrained": False}
