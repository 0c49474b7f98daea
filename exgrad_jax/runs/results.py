"""results.json: a run's evaluations, and the headline figures that follow from them."""

from collections.abc import Iterable
from typing import Any

from exgrad_jax.attacks import catalog
from exgrad_jax.runs import files
from exgrad_jax.runs.folder import Run

Evaluation = dict[str, Any]

HEADLINE = ("clean", "pgd", "apgd_ce", "apgd_t", "autoattack")
_SETTING = ("weights", "data", "norm", "epsilon", "seed")


def column(attack: str) -> str:
    """The key under which files hold an attack's results."""
    return attack.replace("-", "_")


TITLES = {"clean": "clean", "pgd": "PGD"} | {column(name): entry.title for name, entry in catalog.ATTACKS.items()}
TITLES["autoattack"] = "AutoAttack"


def read_attacks(words: str | Iterable[str]) -> list[str]:
    """The attacks that --attacks names, with spaces or commas between them."""
    text = ",".join([words] if isinstance(words, str) else words)
    attacks, known = text.lower().replace("_", "-").split(","), ["clean", "pgd", *catalog.ATTACKS, "autoattack"]
    if not set(attacks) <= set(known):
        raise ValueError(f"--attacks={text} must name some of {','.join(known)}.")
    return attacks


def attack_versions() -> dict[str, int]:
    """By column. Whatever was stored without a version has version 1."""
    return {"pgd": catalog.PGD_VERSION} | {column(name): entry.version for name, entry in catalog.ATTACKS.items()}


def has_old_attack(evaluation: Evaluation) -> bool:
    """Whether an attack behind its figures has been changed since."""
    used = (name for name in attack_versions() if evaluation.get(name) is not None or name in evaluation["cumulative"])
    return any(evaluation.get("attack_versions", {}).get(name, 1) != attack_versions()[name] for name in used)


def add_evaluations(run: Run, new: list[Evaluation], about: dict[str, Any]) -> None:
    """Puts evaluations in results.json, each in place of any of the same setting and size.

    `about` updates the file's other keys. Each headline figure comes from the largest evaluation that has it, of the
    checkpoint and threat that those keys name.
    """
    results: dict[str, Any] = dict.fromkeys(("checkpoint", "chosen_by", *_SETTING)) | {"finished": False}
    results |= run.results() | about
    entries = results.pop("evaluations", []) + new
    evaluations = {(*map(entry.get, _SETTING), entry["images"]): entry for entry in entries}
    results["evaluations"] = [entry for entry in evaluations.values() if entry["clean"] is not None]
    largest: dict[str, Any] = {}
    for entry in reversed(evaluations_of(results, results)):
        largest |= {name: entry for name in HEADLINE if entry[name] is not None}
    headline = {name: largest[name][name] if name in largest else None for name in HEADLINE}
    headline["images"] = {name: largest[name]["images"] if name in largest else None for name in HEADLINE}
    rest = {key: value for key, value in results.items() if key not in headline}
    files.write_json(run.path / "results.json", headline | rest)


def own_evaluations(run: Run) -> list[Evaluation]:
    """Those of the chosen checkpoint under the run's own threat and test set, largest first."""
    results = run.results()
    return evaluations_of(results, results)


def evaluations_of(results: dict[str, Any], setting: dict[str, Any]) -> list[Evaluation]:
    """Those with the weights, data, threat and seed of `setting`, largest first."""
    entries = results.get("evaluations", [])
    found = (entry for entry in entries if all(entry.get(key) == setting.get(key) for key in _SETTING))
    return sorted(found, key=lambda entry: -entry["images"])
