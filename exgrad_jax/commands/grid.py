"""Flags with several values, and the distinct runs that their combinations make."""

import dataclasses
import itertools
import json
from collections.abc import Iterable
from typing import Any

from exgrad_jax.commands import shell
from exgrad_jax.training.config import INCIDENTAL, PATHS, Config, flag, recipe_settings

Axes = dict[str, tuple[Any, ...]]

_TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config) if field.name != "out"}
_TYPES["recipe"] = str
_COMMA_IN_VALUE = (*PATHS, "augment", "drops", "distributed")


def read_axes(arguments: list[str], prog: str | None = None) -> tuple[Axes, list[str]]:
    """The values given for each field of `Config` but `out`, and the arguments that are left."""
    given: dict[str, list[str]] = {}
    rest: list[str] = []
    words = rest  # where the next value goes
    for word in arguments:
        if not word.startswith("--") and word != "-h":
            words.append(word)
            continue
        name, values = read_flag(word)
        if name in given:
            raise ValueError(f"{flag(name)} is given twice. Put all its values after one flag.")
        if name in _TYPES:
            words = given[name] = values
        else:
            words = rest
            rest.append(word)
    # In the order of the fields, so that the order of the flags does not change which run an index names.
    return {name: _values(name, given[name], prog) for name in _TYPES if name in given}, rest


def read_flag(word: str) -> tuple[str, list[str]]:
    """The field that a flag names, and its value if the same word gives one."""
    option, equals, value = word.partition("=")
    name = option[2:].replace("-", "_")
    if _TYPES.get(name.removeprefix("no_")) is bool and name not in _TYPES and not equals:
        return name.removeprefix("no_"), ["False"]
    return name, [value] if equals else []


def combinations(preset: Config, axes: Axes, row: dict[str, Any] | None = None) -> list[Config]:
    """The seeds of a setting come one after another. A recipe overrides the preset, `row` that, and `axes` all."""
    names, configs = sorted(axes, key=lambda name: name == "seed"), []
    for values in itertools.product(*(axes[name] for name in names)):
        given = (row or {}) | dict(zip(names, values, strict=True))
        configs.append(dataclasses.replace(preset, **recipe_settings(given.pop("recipe", "paper"), given) | given))
    return configs


def distinct(configs: Iterable[Config]) -> list[Config]:
    """The first config of each run, such as one of AWP for all the radii."""
    first: dict[str, Config] = {}
    for config in configs:
        first.setdefault(run_key(config), config)
    return list(first.values())


def run_key(config: Config) -> str:
    """Equal for configs of one run. The data's paths stand in for its fingerprint, so that nothing is read."""
    ignored = set(INCIDENTAL) - set(PATHS)
    return json.dumps(config.settings() | dict.fromkeys(ignored))


def _values(name: str, words: list[str], prog: str | None) -> tuple[Any, ...]:
    kind = _TYPES[name]
    if name == "drops":  # a list by itself: 0.5 0.75 is one schedule, as in `exgrad train`, and 0.5,0.75 0.9 are two
        lists = [word.split(",") for word in words] if any("," in word for word in words) else [words]
        return tuple(tuple(shell.number(share) for share in shares if share) for shares in lists)
    if name not in _COMMA_IN_VALUE:
        words = [part for word in words for part in word.split(",")]
    if kind is bool:
        words = [word.capitalize() for word in words] or ["True"]
    if not words:
        raise ValueError(f"{flag(name)} needs one value or more.")
    several = dataclasses.make_dataclass("Values", [(name, tuple[kind, ...], ())])  # type: ignore[valid-type]
    return getattr(shell.parse(several, [flag(name), *words], prog), name)
