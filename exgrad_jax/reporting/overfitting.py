"""The table of the best checkpoint against the last one, which shows robust overfitting."""

from collections.abc import Iterator

from exgrad_jax.reporting.accuracy import attack_caveats, warnings_of
from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.runs import FinishedRun
from exgrad_jax.reporting.tables import Row, Table, sections
from exgrad_jax.runs.checkpoints import epoch_name
from exgrad_jax.runs.results import HEADLINE, TITLES

_FLATTERED = "These images chose the best checkpoint, so they overstate the gap."
_PARTLY = "Not every seed has the same test evaluation of both checkpoints: see exgrad evaluate --checkpoint=last."


def overfitting_table(blocks: list[Block]) -> Table:
    caption = (
        "Accuracy in % of the best and the last checkpoint, and the gap from best to last: mean ± sample deviation "
        "over the seeds. A curve is what training measured after each epoch."
    )
    found = sections(blocks, _rows)
    if any(row.detail.startswith(TITLES["quick"]) for _, rows in found for row in rows):
        caption += attack_caveats(["quick"])
    columns = {name: name for name in ("best", "last", "gap")}
    return Table("best-last", "Best against last checkpoint", caption, columns, found, "images", "measure")


def _rows(group: Group) -> list[Row]:
    if group.record.outside:
        return []
    tested = dict(_from_evaluations(group))
    return [*tested.values(), *(() if tested.keys() - {"clean"} else _from_curves(group))]


def _from_evaluations(group: Group) -> Iterator[tuple[str, Row]]:
    """Every seed must have the figure: one whose best checkpoint is its last has it for free, with a gap of zero."""
    runs = group.runs
    for name in HEADLINE:
        if not (shared := set.intersection(*(_sizes(run, name) for run in runs))):
            continue
        images = max(shared)
        best, last = [run.evaluations[images] for run in runs], [run.last_evaluations[images] for run in runs]
        cells = _cells([entry[name] for entry in best], [entry[name] for entry in last])
        warnings = [warnings_of(a, run) + warnings_of(b, run) for run, a, b in zip(runs, best, last, strict=True)]
        remarks = [_FLATTERED] if group.record.config.select == "test-pgd" and name != "clean" else []
        yield name, Row(group.label, runs, images, cells, warnings, remarks, _tested(name))


def _tested(name: str) -> str:
    return f"{TITLES[name]}, test"


def _sizes(run: FinishedRun, name: str) -> set[int]:
    """The samples on which both checkpoints have met this attack."""
    both = (run.evaluations, run.last_evaluations)
    return set.intersection(*({size for size, entry in own.items() if entry.get(name) is not None} for own in both))


def _from_curves(group: Group) -> Iterator[Row]:
    runs, config = group.runs, group.record.config
    part, title = ("test", "test") if config.test_curves else ("val", "validation")
    best = [line for run in runs for line in run.history if epoch_name(line["epoch"]) == run.checkpoint]
    if len(best) < len(runs):
        return
    is_partly_tested = any(run.last_evaluations and run.checkpoint != epoch_name(config.epochs) for run in runs)
    for name in ("clean", "pgd", *(["quick"] if config.select == f"{part}-quick" else [])):
        cells = _cells([line[f"{part}_{name}"] for line in best], [run.history[-1][f"{part}_{name}"] for run in runs])
        remarks = [_FLATTERED] if config.select.startswith(part) and name != "clean" else []
        remarks += [_PARTLY] if is_partly_tested else []
        detail = f"{TITLES[name]}, {title} curve"
        yield Row(group.label, runs, group.curve_images(part), cells, [[] for _ in runs], remarks, detail)


def _cells(best: list[float], last: list[float]) -> dict[str, list[float]]:
    return {"best": best, "last": last, "gap": [a - b for a, b in zip(best, last, strict=True)]}
