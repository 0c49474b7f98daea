"""What a report's tables show for some run folders."""

from exgrad_jax.reporting.blocks import arrange
from exgrad_jax.reporting.layout import lay_out
from exgrad_jax.reporting.page import make_tables
from exgrad_jax.reporting.runs import read_runs


def layout(*paths, table="accuracy", baseline=None):
    settings, left_out = read_runs(paths)
    (found,) = (own for own in make_tables(arrange(settings), baseline) if own.name == table)
    return lay_out(found, left_out)


def lines(*paths, **which):
    return [list(map(str, cells)) for _, section in layout(*paths, **which).sections for cells, _ in section]


def bold(*paths, **which):
    """Each bold figure, with the name of its row."""
    rows = [cells for _, section in layout(*paths, **which).sections for cells, _ in section]
    return {(cells[0].text, cell.text) for cells in rows for cell in cells if cell.bold}
