"""Evaluations as tables in the terminal."""

from collections.abc import Iterable, Sequence

from exgrad_jax.console import Console, threat_text
from exgrad_jax.runs.results import TITLES, Evaluation, column

_MOST_CLASSES_SHOWN = 20


def show_evaluations(console: Console, entries: list[Evaluation], by_class: bool = False) -> None:
    """A row for each set of images, so that no row mixes two."""
    last = entries[-1]
    console.say(f"Test accuracy in %, with its standard error, under {threat_text(last['norm'], last['epsilon'])}:")
    names = _show_table(console, "images", [f"{entry['images']:,}" for entry in entries], entries)
    if last["cumulative"] and last["autoattack"] is not None:
        stages = ", ".join(f"{TITLES[name]} {value:.2f}" for name, value in last["cumulative"].items())
        console.say(f"Each attack above is measured alone. Cumulative, after each stage: {stages}")
    if audited := next((entry for entry in entries if "quick_audit" in entry and entry["autoattack"] is None), None):
        console.say(_audit_text(audited))
    for transfer in last.get("transfers", ()):
        console.say(f"On images made against {transfer['from']}: {transfer['accuracy']:.2f}±{transfer['error']:.2f}")
    if by_class:
        worst = sorted(last["by_class"], key=lambda row: row[names[-1]])[:_MOST_CLASSES_SHOWN]
        rows = ([row["class"], str(row["images"]), *(f"{row[name]:.1f}" for name in names)] for row in worst)
        console.table(["class, worst first", "images", *(TITLES[name] for name in names)], rows)
    _warn(console, [last, entries[0]])


def show_curve(console: Console, points: list[Evaluation]) -> None:
    console.say(f"Test accuracy in %, with its standard error, on {points[0]['images']:,} images:")
    _show_table(console, "threat", [threat_text(point["norm"], point["epsilon"]) for point in points], points)
    _warn(console, points)


def _show_table(console: Console, heading: str, labels: Sequence[str], entries: list[Evaluation]) -> list[str]:
    """Returns the columns that it showed."""
    names = [name for name in TITLES if any(entry.get(name) is not None for entry in entries)]

    def cell(entry: Evaluation, name: str) -> str:
        return "" if entry.get(name) is None else f"{entry[name]:.2f}±{entry['error'][name]:.2f}"

    rows = ([label, *(cell(entry, name) for name in names)] for label, entry in zip(labels, entries, strict=True))
    console.table([heading, *(TITLES[name] for name in names)], rows)
    return names


def _audit_text(entry: Evaluation) -> str:
    audit = entry["quick_audit"]
    if not audit["images"]:
        return "No image withstood quick, so AutoAttack had none to check."
    stronger = " and ".join(TITLES[column(name)] for name in audit["escalated"])
    found = f"{stronger} broke some, and then ran on all the others too" if stronger else "It broke none"
    return (
        f"quick estimates AutoAttack. As a check, the whole of AutoAttack ran on {audit['images']:,} images that quick "
        f"had left unbroken. {found}. From that alone, with 95% confidence, AutoAttack's figure is at most "
        f"{audit['bound']:.2f} points lower. The bound narrows with more test images."
    )


def _warn(console: Console, entries: Iterable[Evaluation]) -> None:
    for warning in dict.fromkeys(warning for entry in entries for warning in entry["warnings"]):
        console.warn(warning)
