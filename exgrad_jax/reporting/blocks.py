"""Arranging the settings in blocks that can be compared, and naming each by how it differs from the others."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from exgrad_jax.reporting.runs import Finished
from exgrad_jax.training.config import Config, flag
from exgrad_jax.training.console import threat_text
from exgrad_jax.training.history import SELECTION

METHODS = {
    "pgd-at": "PGD-AT",
    "trades": "TRADES",
    "awp": "AWP",
    "trades-awp": "TRADES-AWP",
    "exgrad": "ExGrad",
    "trades-exgrad": "TRADES-ExGrad",
}
_DEFAULTS = {flag(name): value for name, value in (Config().settings() | {"trades_lambda": 6.0}).items()}
_OF_BLOCK = ("test images", "--model", "--norm", "--epsilon", "--select")
_IN_NAME = {
    "--radius": "R",
    "--trades-lambda": "lambda",
    "--beta-clean": "beta_clean",
    "--beta-adv": "beta_adv",
    "--beta-awp": "beta_awp",
}
_HASHES = ("train images", "val images", "test images", "extra images", "model shapes")
# Test curves change no weight, so they are named only where nothing else tells two rows apart.
_SAID_ELSEWHERE = {*_OF_BLOCK, *_IN_NAME, "--method", "--match-norm", "--test-curves", "--test-size"}


@dataclasses.dataclass(frozen=True)
class Group:
    """The seeds of one setting."""

    label: str
    runs: list[Finished]

    @property
    def record(self) -> dict[str, Any]:
        return self.runs[0].record


@dataclasses.dataclass(frozen=True)
class Block:
    """Settings with the same test images, model, threat and rule for choosing the checkpoint."""

    title: str
    recipe: str  # what its groups share, beyond the defaults
    chosen_by: str
    groups: list[Group]

    @property
    def heading(self) -> str:
        return f"{self.title}. {self.recipe}.\nCheckpoint chosen by {self.chosen_by}."


def arrange(settings: list[list[Finished]]) -> list[Block]:
    members = collections.defaultdict(list)
    for runs in sorted(settings, key=lambda runs: _order(runs[0])):
        members[tuple(map(runs[0].setting.get, _OF_BLOCK))].append(runs)
    return [_block(own, [runs[0] for runs in settings]) for own in members.values()]


def _block(settings: list[list[Finished]], everything: list[Finished]) -> Block:
    firsts = [runs[0] for runs in settings]
    record, differing = firsts[0].record, _differing(firsts)
    labels = [_label(run, differing) for run in firsts]
    groups = [
        Group(label + (", with test curves" if labels.count(label) > 1 and runs[0].record["test_curves"] else ""), runs)
        for label, runs in zip(labels, settings, strict=True)
    ]
    shared = {name: value for run in firsts for name, value in _used(run).items() if name not in differing}
    namesakes = _differing([run for run in everything if run.record["dataset"]["name"] == record["dataset"]["name"]])
    recipe = [
        _text(name, value)
        for name, value in shared.items()
        if (name in namesakes if name in _HASHES else name not in _SAID_ELSEWHERE and value != _DEFAULTS[name])
        or name == "--epochs"
    ]
    title = f"{record['dataset']['name']}, {record['model']}, {threat_text(record['norm'], record['epsilon'])}"
    return Block(title, ", ".join(recipe), SELECTION[record["select"]], groups)


def _label(run: Finished, differing: set[str]) -> str:
    used = _used(run)
    words = [
        f"{short}={used[name]}".removesuffix(".0") for name, short in _IN_NAME.items() if used.get(name) is not None
    ]
    words += ["norm-matched"] if used["--match-norm"] else []
    words += [_text(name, value) for name, value in used.items() if name in differing - _SAID_ELSEWHERE]
    return ", ".join([METHODS[used["--method"]], *words])


def _used(run: Finished) -> dict[str, Any]:
    """Without the settings that the method ignores."""
    return {name: value for name, value in run.setting.items() if value is not None or _DEFAULTS[name] is None}


def _differing(runs: Sequence[Finished]) -> set[str]:
    values = collections.defaultdict(set)
    for run in runs:
        for name, value in _used(run).items():
            values[name].add(repr(value))
    return {name for name, seen in values.items() if len(seen) > 1}


def _text(name: str, value: Any) -> str:
    if name in _HASHES:
        return f"{name} {value[:8]}"
    shown = " ".join(map(str, value)) or "none" if isinstance(value, list) else "default" if value is None else value
    return f"{name.removeprefix('--')}={shown}"


def _order(run: Finished) -> tuple[Any, ...]:
    """As in the paper, whatever the order in which the folders were given."""
    record = run.record
    betas = [record[name] for name in ("beta_clean", "beta_adv", "beta_awp")]
    return (
        (record["dataset"]["name"], record["model"], record["norm"], record["epsilon"], record["select"]),
        (list(METHODS).index(record["method"]), record["match_norm"], [beta is not None for beta in betas]),
        ([-(beta or 0) for beta in betas], record["radius"] or 0, record["trades_lambda"] or 0),
        [(0, value) if isinstance(value, int | float) else (1, str(value)) for value in run.setting.values()],
    )
