"""From flags and a --config file to configs: one for `exgrad train`, and every combination for a sweep."""

import dataclasses
import itertools
import json
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from exgrad_jax.commands import shell
from exgrad_jax.imports import is_built_in
from exgrad_jax.method import methods
from exgrad_jax.runs import defaults
from exgrad_jax.runs.config import HOOKS, INCIDENTAL, PATHS, SETTINGS, Config, check_used, flag
from exgrad_jax.runs.defaults import Settings
from exgrad_jax.runs.folder import read_record

Axes = dict[str, tuple[Any, ...]]

_TYPES: dict[str, Any] = SETTINGS | {"recipe": str}
_LISTS = ("drops", "epsilon_warmup")
_COMMA_IN_VALUE = (*PATHS, "out", "name", "freeze", "augment", "distributed")


def read_axes(arguments: list[str], prog: str | None = None) -> tuple[Axes, list[str]]:
    """The values given for each field of `Config`, and the arguments that are left."""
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


def read_file(name: str | None, flags: Iterable[str]) -> dict[str, Any]:
    """The settings in a TOML file or a run's config.json. `flags` are those that the user gave beside it."""
    if name is None:
        return {}
    path = Path(name).expanduser()
    if path.is_dir() or path.suffix.lower() == ".json":
        return _settings_of_run(path / "config.json" if path.is_dir() else path, set(flags))
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"--config={name} is not a TOML file in UTF-8: {error}.") from error
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError(f"--config={name} gives a setting twice, once with - and once with _.")
    for key, value in settings.items():
        if key not in _TYPES:
            raise ValueError(f"--config={name} has the unknown key {key!r}. `exgrad train --help` lists the settings.")
        if isinstance(value, str) and _TYPES[key] in (float, float | None):
            settings[key] = shell.number(value)  # TOML has no fractions, so "8/255" is text
    return {"recipe": "paper"} | settings


def combinations(
    preset: Config, axes: Axes, file: Settings | None = None, rows: Sequence[Settings] = ({},)
) -> list[Config]:
    """For each of `rows`, every combination of the flags' values. The seeds of a setting come one after another.

    The file overrides the preset, a row overrides that, and the flags override all. A run drops the settings that it
    would ignore.
    """
    names, configs, file = sorted(axes, key=lambda name: name == "seed"), [], file or {}
    for row, values in itertools.product(rows, itertools.product(*(axes[name] for name in names))):
        configs.append(_config(preset, file, {**row, **dict(zip(names, values, strict=True))}))
    # The flags may choose another method than the file's, which need not use all its settings. Code that a flag has
    # replaced is never imported.
    if file and (is_built_in(str(file.get("method"))) or "method" not in axes):
        check_used(file, [*configs, _config(preset, file, {})])
    return configs


def check_all_used(axes: Axes, configs: list[Config]) -> None:
    """Refuses a flag that every run would ignore."""
    for name, values in axes.items():
        for value in values:
            check_used({name: value}, configs)


def distinct(configs: Iterable[Config]) -> list[Config]:
    """The first config of each run, such as one of AWP for all the radii."""
    first: dict[str, Config] = {}
    for config in configs:
        first.setdefault(run_key(config), config)
    return list(first.values())


def run_key(config: Config) -> str:
    """Equal for configs of one run. The data's paths stand in for its fingerprint, so that nothing is read."""
    settings = config.resolved(methods.load(config.method)).settings()
    return json.dumps(settings | dict.fromkeys(set(INCIDENTAL) - set(PATHS)))


def _config(preset: Config, file: Settings, given: Settings) -> Config:
    """The first pass makes the run's choices, such as its norm. The second leaves out values meant for others."""
    chosen = vars(preset) | _layered(preset, file, given)
    stale = _stale({"schedule": preset.schedule} | defaults.with_recipe(file), chosen)
    file = {name: value for name, value in file.items() if name not in stale}
    preset = preset.updated(**dict.fromkeys(_stale(vars(preset), chosen)))
    config = preset.updated(**_layered(preset, file, given))
    return config.without_ignored(methods.load(config.method))


def _layered(preset: Config, file: Settings, given: Settings) -> dict[str, Any]:
    if given.get("recipe") in (None, file.get("recipe")):
        return defaults.with_recipe({**file, **given}, vars(preset))
    # The paper's recipe lists no settings, but must replace the same ones in the file as the others do.
    replaced = "recipe", *defaults.RECIPES["fast"], *defaults.LEFT_OPEN
    kept = {name: value for name, value in file.items() if name not in replaced}
    return kept | defaults.with_recipe(given, vars(preset) | defaults.with_recipe(file, vars(preset)))


def _stale(layer: Settings, chosen: Settings) -> set[str]:
    """The settings that `layer` meant for a norm, an attack, an optimizer or a schedule other than the chosen one."""
    changed = (choice for choice in defaults.DEPENDENT if choice in layer and layer[choice] != chosen[choice])
    return {name for choice in changed for name in defaults.DEPENDENT[choice]}


def _settings_of_run(path: Path, flags: set[str]) -> dict[str, Any]:
    from exgrad_jax.attacks.threat import default_epsilon

    config = read_record(path).config
    for hook in HOOKS:
        if not is_built_in(own := getattr(config, hook)) and hook not in flags:
            raise ValueError(f"{path} names {own}, and a run folder never imports code by itself. Give --{hook} too.")
    # Defaults stay unset, so that they follow a flag such as --optimizer or --norm.
    usual = defaults.usual(vars(config)) | {"epsilon": default_epsilon(config.norm)}
    unset = {name: None for name, value in usual.items() if getattr(config, name) == value and name != "model"}
    return vars(config) | unset | dict.fromkeys(("out", "name", "distributed"))


def _values(name: str, words: list[str], prog: str | None) -> tuple[Any, ...]:
    kind = _TYPES[name]
    if name in _LISTS:  # 0.5 0.75 is one value, as in `exgrad train`, and 0.5,0.75 0.9 are two
        several = any("," in word or word == "None" for word in words)
        lists = [word.split(",") for word in words] if several else [words]
        return tuple(None if own == ["None"] else tuple(map(shell.number, filter(None, own))) for own in lists)
    if name not in _COMMA_IN_VALUE:
        words = [part for word in words for part in word.split(",")]
    if kind is bool:
        words = [word.capitalize() for word in words] or ["True"]
    if not words:
        raise ValueError(f"{flag(name)} needs one value or more.")
    if name == "out":
        return tuple(words)
    values = dataclasses.make_dataclass("Values", [(name, tuple[kind, ...], ())])  # type: ignore[valid-type]
    return getattr(shell.parse(values, [flag(name), *words], prog), name)
