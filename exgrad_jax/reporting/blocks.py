"""Arranging the settings in blocks that can be compared, and naming each by how it differs from the others."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from exgrad_jax.console import threat_text
from exgrad_jax.imports import is_built_in
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.runs.config import OF_IMAGES, Config
from exgrad_jax.runs.defaults import BETAS
from exgrad_jax.runs.metrics import SELECTION
from exgrad_jax.runs.record import FROM_PYTHON, RunRecord

_OF_BLOCK = ("test images", "model", "norm", "epsilon", "select")
_IN_NAME = {"radius": "R", "trades_lambda": "lambda"} | {name: name for name in BETAS}
_SAID_ELSEWHERE = {*_OF_BLOCK, *_IN_NAME, "name", "method", "method name", "coefficients", "match_norm"}
# These change no weight, so they are named only where nothing else tells two rows apart. So are fingerprints.
_MINOR = {"test_curves", "test_size"}


@dataclasses.dataclass(frozen=True)
class Group:
    """The seeds of one setting."""

    label: str
    runs: list[FinishedRun]

    @property
    def record(self) -> RunRecord:
        return self.runs[0].record

    @property
    def is_exgrad(self) -> bool:
        """Whether the method mixes its gradients, or would if --beta-* had not fixed them."""
        return None in self.record.coefficients or sum(map(bool, self.record.coefficients)) > 1

    def curve_images(self, part: str) -> int:
        """How many "val" or "test" images training measured after each epoch."""
        images = self.record.dataset.images[part]
        return min(self.record.config.test_size or images, images) if part == "test" else images


@dataclasses.dataclass(frozen=True)
class Block:
    """Settings with the same test images, model, threat and rule for choosing the checkpoint."""

    title: str
    recipe: str  # what its groups share, beyond the defaults
    chosen_by: str
    groups: list[Group]
    baseline: str = ""  # in a table of differences, the row that they are from

    @property
    def heading(self) -> str:
        baseline = f" Baseline: {self.baseline}." if self.baseline else ""
        return f"{self.title}. {self.recipe}. Checkpoint chosen by {self.chosen_by}.{baseline}"


def arrange(settings: list[list[FinishedRun]]) -> list[Block]:
    members = collections.defaultdict(list)
    for runs in sorted(settings, key=lambda runs: _order(runs[0])):
        record, setting = runs[0].record, runs[0].setting
        setting |= {"model": None, "test images": _content(record)} if record.outside else {}
        members[tuple(map(setting.get, _OF_BLOCK))].append(runs)
    trained = [runs[0] for runs in settings if not runs[0].record.outside]
    return [_outside_block(own) if own[0][0].record.outside else _block(own, trained) for own in members.values()]


def _outside_block(settings: list[list[FinishedRun]]) -> Block:
    """Models that were trained elsewhere share a block, whatever their architectures and their crops."""
    first, groups = settings[0][0], []
    differing = _differing([runs[0] for runs in settings]) & set(OF_IMAGES)
    names = [runs[0].record.config.name or runs[0].record.method_name for runs in settings]
    for name, runs in zip(names, settings, strict=True):
        weights = [f"weights {str(runs[0].record.init_weights)[:8]}"] * (names.count(name) > 1)
        groups.append(Group(", ".join([name, *_texts(runs[0], differing), *weights]), runs))
    framing = [*_texts(first, set(OF_IMAGES) - differing), f"test images {_content(first.record)}"]
    threat = threat_text(first.record.config.norm, first.record.config.epsilon)
    title = f"{first.record.dataset.name}, models trained elsewhere, {threat}"
    return Block(title, ", ".join(framing), "whoever trained the model", groups)


def _content(record: RunRecord) -> str:
    return record.dataset.content or record.dataset.fingerprint["test"][:8]


def _block(settings: list[list[FinishedRun]], everything: list[FinishedRun]) -> Block:
    firsts = [runs[0] for runs in settings]
    record, differing = firsts[0].record, _differing(firsts)
    major = {name for name in differing - _MINOR if not name.endswith("fingerprint")}
    labels = [run.record.config.name or ", ".join([_name(run.record), *_texts(run, major)]) for run in firsts]
    groups = []
    for label, runs in zip(labels, settings, strict=True):
        namesakes = [run for run, other in zip(firsts, labels, strict=True) if other == label]
        more = _texts(runs[0], _differing(namesakes))
        if len({_name(run.record) for run in namesakes}) > 1:
            more.insert(0, _name(runs[0].record))
        groups.append(Group(", ".join([label, *more]), runs))

    # The hash of a part of the data is shown if another block has other images under the same name.
    hashes = _differing([run for run in everything if run.record.dataset.name == record.dataset.name])
    shared = {"epochs", "init weights", *(name for name in hashes if name.endswith(" images"))}
    shared = shared.union(*(run.record.config.changes() for run in firsts)) - differing - _MINOR
    recipe = dict.fromkeys(text for run in firsts for text in _texts(run, shared, also={"test images"}))
    model, threat = record.model.removeprefix(FROM_PYTHON), threat_text(record.config.norm, record.config.epsilon)
    return Block(
        f"{record.dataset.name}, {model}, {threat}", ", ".join(recipe), SELECTION[record.config.select], groups
    )


def _name(record: RunRecord) -> str:
    """A row's name if the user gave none: the method's, with the settings that the paper names its rows by."""
    config = record.config
    model = f" ({record.model.removeprefix(FROM_PYTHON)})" if record.model.startswith(FROM_PYTHON) else ""
    values = {short: getattr(config, name) for name, short in _IN_NAME.items()}
    words = [f"{short}={value}".removesuffix(".0") for short, value in values.items() if value is not None]
    if not is_built_in(config.method) and None not in record.coefficients and record.coefficients != (0, 1, 0):
        words.append(f"beta={record.coefficients}")
    return ", ".join([record.method_name + model, *words, *(["norm-matched"] if config.match_norm else [])])


def _differing(runs: Sequence[FinishedRun]) -> set[str]:
    """A setting that one run ignores and another leaves at its default is no difference."""
    settings, changed = [run.setting for run in runs], set().union(*(run.record.config.changes() for run in runs))
    found = set()
    for name in set().union(*settings):
        values = {repr(setting.get(name)) for setting in settings}
        if len(values - {"None"} if hasattr(Config, name) and name not in changed else values) > 1:
            found.add(name)
    return found


def _texts(run: FinishedRun, names: set[str], also: Iterable[str] = ()) -> list[str]:
    """The run's values of these settings, less those that its name or its block's title says."""
    shown = names - (_SAID_ELSEWHERE - set(also))
    return [text for name, value in run.setting.items() if name in shown and (text := setting_text(name, value))]


def setting_text(name: str, value: Any) -> str | None:
    if value is None or name == "test_curves":
        return "with test curves" if value else None
    if not hasattr(Config, name):  # a hash
        return f"{name} {value[:8]}"
    shown = " ".join(map(str, value)) or "none" if isinstance(value, tuple) else str(value).removeprefix(FROM_PYTHON)
    return f"{name.replace('_', '-')}={shown}"


def _order(run: FinishedRun) -> tuple[Any, ...]:
    """As in the paper, whatever the order of the folders: plain methods, then AWP, ExGrad and its controls."""
    record, config = run.record, run.record.config
    betas = [getattr(config, name) for name in BETAS]
    family = 2 if Group("", [run]).is_exgrad else bool(record.coefficients[2])
    return (
        (record.dataset.name, record.model, config.norm, config.epsilon, config.select),
        (family, record.method_name, config.match_norm, [beta is not None for beta in betas]),
        ([-(beta or 0) for beta in betas], config.radius or 0, config.trades_lambda or 0),
        [(0, value) if isinstance(value, int | float) else (1, str(value)) for value in run.setting.values()],
    )
