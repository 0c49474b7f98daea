"""results.json: a run's evaluations, and the headline figures that follow from them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from exgrad_jax.attacks import catalog
from exgrad_jax.runs import files
from exgrad_jax.runs.checkpoints import epoch_name
from exgrad_jax.runs.folder import Run

Evaluation = dict[str, Any]

PAPER_COLUMNS = ("clean", "pgd", "apgd_ce", "apgd_t", "autoattack")
HEADLINE = ("clean", "pgd", "apgd_ce", "apgd_t", "quick", "autoattack", "rand")
_SETTING = ("weights", "data", "norm", "epsilon", "seed", "budget")


def column(attack: str) -> str:
    """The key under which files hold an attack's results."""
    return attack.replace("-", "_")


def attack_name(key: str) -> str:
    """The reverse of `column`."""
    return key.replace("_", "-")


TITLES = {"clean": "clean", "pgd": "PGD"} | {column(name): entry.title for name, entry in catalog.ATTACKS.items()}
TITLES |= {"quick": "quick", "autoattack": "AutoAttack", "rand": "rand"}


def read_attacks(words: str | Iterable[str]) -> list[str]:
    """The attacks that --attacks names, with spaces or commas between them."""
    text = ",".join([words] if isinstance(words, str) else words)
    attacks, known = attack_name(text.lower()).split(","), [attack_name(key) for key in TITLES]
    if not set(attacks) <= set(known):
        raise ValueError(f"--attacks={text} must name some of {','.join(known)}.")
    return attacks


def attack_versions() -> dict[str, int]:
    """By column. Whatever was stored without a version has version 1."""
    others = {"pgd": catalog.PGD_VERSION, "screen": catalog.SCREEN.version, "rand": catalog.RAND_VERSION}
    return others | {column(name): entry.version for name, entry in catalog.ATTACKS.items()}


def has_old_attack(evaluation: Evaluation) -> bool:
    """Whether an attack behind its figures has been changed since."""
    used = {name for name in TITLES if evaluation.get(name) is not None} | set(evaluation.get("cumulative", ()))
    used |= set(map(column, catalog.AUTOATTACK)) if used & {"quick", "autoattack"} else set()
    used |= {"screen"} if "quick" in used else set()
    stored = evaluation.get("attack_versions", {})
    return any(stored.get(name, 1) != version for name, version in attack_versions().items() if name in used)


def add_evaluations(run: Run, new: list[Evaluation], about: dict[str, Any], curve: Sequence[Evaluation] = ()) -> None:
    """Puts evaluations in results.json, each in place of any of the same setting and size.

    `about` updates the file's other keys. Each headline figure comes from the largest evaluation that has it, of the
    checkpoint and threat that those keys name. `curve` holds points of accuracy against epsilon.
    """
    results: dict[str, Any] = dict.fromkeys(("checkpoint", "chosen_by", *_SETTING[:-1])) | {"finished": False}
    results |= run.results() | about
    evaluations = {_place(entry): entry for entry in results.pop("evaluations", []) + new}
    results["evaluations"] = [entry for entry in evaluations.values() if entry["clean"] is not None]
    if curve:
        points = {_place(point): point for point in results.get("curve", [])}
        for point in curve:
            points[_place(point)] = _joined(points.get(_place(point)), point)
        results["curve"] = list(points.values())
    largest: dict[str, Any] = {}
    for entry in reversed(evaluations_of(results, results)):
        largest |= {name: entry for name in HEADLINE if entry.get(name) is not None}
    headline = {name: largest[name][name] if name in largest else None for name in HEADLINE}
    headline["images"] = {name: largest[name]["images"] if name in largest else None for name in HEADLINE}
    rest = {key: value for key, value in results.items() if key not in headline}
    files.write_json(run.path / "results.json", headline | rest)


def _place(entry: Evaluation) -> str:
    return json.dumps([*map(entry.get, _SETTING), entry["images"]])


def _joined(old: Evaluation | None, new: Evaluation) -> Evaluation:
    """A point of the curve keeps the figures of attacks that were asked for earlier."""
    if old is None or has_old_attack(old):
        return new
    warnings = list(dict.fromkeys(old["warnings"] + new["warnings"]))
    return old | new | {"error": old["error"] | new["error"], "warnings": warnings}


def own_curve(run: Run) -> list[Evaluation]:
    """The points of accuracy against epsilon for the chosen checkpoint, in the run's own norm and test set."""
    results = run.results()
    points = (point for point in results.get("curve", []) if _matches(point, results | {"epsilon": point["epsilon"]}))
    return sorted(points, key=lambda point: (-point["images"], point["epsilon"]))


def own_evaluations(run: Run) -> list[Evaluation]:
    """Those of the chosen checkpoint under the run's own threat and test set, largest first."""
    results = run.results()
    return evaluations_of(results, results)


def last_evaluations(run: Run) -> list[Evaluation]:
    """As `own_evaluations`, of the weights at the end of training."""
    # The name tells the end of training from a checkpoint that was the last one when it was evaluated.
    results, name = run.results(), epoch_name(run.config().epochs)
    weights = (entry["weights"] for entry in reversed(results.get("evaluations", [])) if entry["checkpoint"] == name)
    return evaluations_of(results, results | {"weights": next(weights, "")})


def evaluations_of(results: dict[str, Any], setting: dict[str, Any]) -> list[Evaluation]:
    """Those with the weights, data, threat, seed and budget of `setting`, largest first."""
    found = (entry for entry in results.get("evaluations", []) if _matches(entry, setting))
    return sorted(found, key=lambda entry: -entry["images"])


def _matches(entry: Evaluation, setting: dict[str, Any]) -> bool:
    return all(entry.get(key) == setting.get(key) for key in _SETTING)
