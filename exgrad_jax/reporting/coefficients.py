"""The table of ExGrad's coefficients."""

import statistics

from exgrad_jax.reporting import published
from exgrad_jax.reporting.blocks import Block, Group
from exgrad_jax.reporting.tables import Row, Table, sections

_COLUMNS = {
    "beta_clean": "beta_clean",
    "p_clean": "p_clean",
    "p_clean_below_zero": "p_clean below 0, %",
    "norm_ratio": "norm ratio",
}


def coefficient_table(blocks: list[Block]) -> Table:
    return Table(
        "coefficients",
        "Coefficients",
        "Means over the training steps: of the last quarter of the epochs for beta_clean, p_clean and the share of "
        "batches where it is negative; of the whole run for the ratio of the update's norm to AWP's.",
        _COLUMNS,
        sections(blocks, lambda group: [_row(group)] if group.is_exgrad else []),
        images="training images",
        decimals=dict.fromkeys(_COLUMNS, 3) | {"p_clean_below_zero": 2},
    )


def _row(group: Group) -> Row:
    cells = {}
    for name in _COLUMNS:
        first = 0 if name == "norm_ratio" else 3 * group.record.config.epochs // 4
        values = [[line[name] for line in run.history[first:]] for run in group.runs]
        if not any(None in own for own in values):
            cells[name] = [statistics.fmean(own) * (100 if name.endswith("below_zero") else 1) for own in values]
    images, paper = group.record.dataset.images["train"], published.coefficients(group.runs[0])
    return Row(group.label, group.runs, images, cells, [[] for _ in group.runs], paper=paper)
