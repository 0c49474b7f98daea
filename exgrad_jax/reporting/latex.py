"""Tables and figures as LaTeX that fits a column of 5.5 inches, and needs only booktabs and graphicx.

Nothing is scaled. A table is set in 8 pt, and its names wrap in the room that the numbers leave. Where it makes the
table shorter, each ± goes under its number.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

from exgrad_jax.reporting.latex_text import comment, escape, width
from exgrad_jax.reporting.layout import Cell, Layout

# Lengths are in points.
_COLUMN = 5.5 * 72.27
_PAGE = 520  # a little under the text height of LaTeX's article class
_LINE, _RULES, _GAP = 9.5, 11, 5
_LEAST_FOR_NAMES, _MOST_FOR_DETAILS = 60, 95
_BOLD, _SMALL = 1.16, 0.94  # the width of bold and of 7 pt text, as a share of the usual
# The sizes are fixed, so that the widths hold in a document of any font size.
_BEGIN = (
    rf"\begingroup\fontsize{{8}}{{{_LINE}}}\selectfont\def\scriptsize{{\fontsize{{7}}{{{_LINE}}}\selectfont}}"
    rf"\setlength{{\tabcolsep}}{{{_GAP / 2}pt}}%"
)

_Sections = list[tuple[str, list[list[Cell]]]]


@dataclasses.dataclass(frozen=True)
class _Style:
    """One way to share out the column's width."""

    stacked: bool  # whether each ± is under its number
    headings: list[list[str]]  # the lines of each heading over numbers
    rooms: list[int]  # the width of each column of text
    fits: bool

    def height(self, cells: list[Cell]) -> float:
        lines = [_line_count(cell.text, room) for cell, room in zip(cells, self.rooms, strict=False)]
        return _LINE * max(*lines, 1 + (self.stacked and any(cell.plus_minus for cell in cells)))


def as_latex(layout: Layout) -> str:
    """A tabular with its headings and notes inside, so that it cannot be pasted without them; one for each page."""
    lines = [line.cells for _, own in layout.sections for line in own]
    styles = [_style(layout, lines, stacked, narrow) for stacked in (False, True) for narrow in (False, True)]
    # The shortest table wins, and a tie goes to the plainer style. Each broken heading counts as a line.
    costs = [sum(map(style.height, lines)) + _LINE * sum(map(len, style.headings)) for style in styles]
    fitting = [(cost, place) for place, cost in enumerate(costs) if styles[place].fits]
    style = styles[min(fitting)[1] if fitting else -1]
    tabulars = ["\n".join(_tabular(layout, style, sections)) for sections in _pages(layout, style)]
    parts = [r"% Needs \usepackage{booktabs}, and a column of 5.5 inches or more.", _BEGIN]
    parts += ["\n\\par\\bigskip\n".join(tabulars) + r"\par\endgroup", *map(comment, layout.sources())]
    return "\n".join(parts) + "\n"


def figures_as_latex(captions: Iterable[tuple[str, str]]) -> str:
    """A figure for each file and its caption."""
    parts = [r"% Needs \usepackage{graphicx}. Each plot is 5.5 inches wide."]
    for file, caption in captions:
        picture = rf"\includegraphics[width=\linewidth]{{{file}}}"
        # The short caption keeps the long one out of the .aux file, where its commands would break.
        parts += [r"\begin{figure}[htbp]", picture, rf"\caption[]{{{escape(caption, _COLUMN / 8)}}}", r"\end{figure}"]
    return "\n".join(parts) + "\n"


def _style(layout: Layout, lines: list[list[Cell]], stacked: bool, narrow: bool) -> _Style:
    texts = layout.text_columns
    columns = list(zip(map(Cell, layout.header), *lines, strict=True))
    # A narrow heading also breaks within a name: APGD-/CE and Auto/Attack.
    breaks = r" |(?<=-)|(?<=[a-z])(?=[A-Z])" if narrow else " "
    headings = [re.split(breaks, title, maxsplit=1) for title in layout.header[texts:]]
    numbers = [
        max(*map(width, heading), *(_figure_width(cell, stacked) for cell in column[1:]))
        for heading, column in zip(headings, columns[texts:], strict=True)
    ]
    names, *details = (math.ceil(max(width(cell.text) for cell in column)) for column in columns[:texts])
    details = [min(own, _MOST_FOR_DETAILS) for own in details]
    left = math.floor(_COLUMN - sum(numbers) - sum(details) - _GAP * (len(columns) - 1))
    return _Style(stacked, headings, [min(names, left), *details], left >= min(names, _LEAST_FOR_NAMES))


def _pages(layout: Layout, style: _Style) -> list[_Sections]:
    """LaTeX cannot break a tabular, and would print the end of a long one below the page."""
    footer = _LINE * sum(_line_count(text, _COLUMN) for text in (layout.caption, *layout.notes))
    room = max(_PAGE - footer - 2 * _LINE - _RULES, _PAGE / 3)
    pages: list[_Sections] = []
    used = math.inf
    for heading, lines in layout.sections:
        opening, heights = _LINE * _line_count(heading, _COLUMN) + _RULES, [style.height(own.cells) for own in lines]
        # A block starts a new page if that keeps it whole.
        if used + opening + sum(heights) > room >= opening + sum(heights):
            used = math.inf
        for place, (line, height) in enumerate(zip(lines, heights, strict=True)):
            # The paper's figures stay under the row that they belong to.
            if line.runs and used + height + opening * (place == 0) > room:
                pages.append([])
                used = 0
            if place == 0 or not pages[-1]:
                pages[-1].append((heading, []))
                used += opening
            pages[-1][-1][1].append(line.cells)
            used += height
    return pages


def _tabular(layout: Layout, style: _Style, sections: _Sections) -> Iterator[str]:
    def across(text: str) -> str:
        # It takes no width of its own, which would all go to the last column.
        paragraph = rf"\parbox[t]{{\linewidth}}{{\raggedright {escape(text, _COLUMN / 2)}\strut}}"
        return rf"\multicolumn{{{len(layout.header)}}}{{@{{}}l@{{}}}}{{\rlap{{{paragraph}}}}} \\"

    texts = layout.text_columns
    kinds = "".join(f"p{{{room}pt}}" for room in style.rooms) + "r" * len(style.headings)
    header = [*map(escape, layout.header[:texts]), *(_stack([*map(escape, own)], "b") for own in style.headings)]
    yield rf"\noindent\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{kinds}@{{}}}}"
    yield from (r"\toprule", " & ".join(header) + r" \\")
    for heading, lines in sections:
        yield from (r"\midrule", across(heading), r"\midrule")
        for cells in lines:
            names = [rf"\raggedright {escape(cell.text, room)}" for cell, room in zip(cells, style.rooms, strict=False)]
            yield " & ".join([*names, *(_figure(cell, style.stacked) for cell in cells[texts:])]) + r" \\"
    yield from (r"\bottomrule\addlinespace[2pt]", *map(across, (layout.caption, *layout.notes)), r"\end{tabular*}")


def _line_count(text: str, room: float) -> int:
    """About how many lines the text wraps to. A ragged line is seldom full."""
    return 1 if width(text) <= room else math.ceil(width(text) / max(0.85 * room, 1))


def _figure_width(cell: Cell, stacked: bool) -> float:
    number = width(cell.text.replace("-", "+")) * (_BOLD if cell.bold else 1)
    spread = _SMALL * width(f"±{cell.plus_minus}") if cell.plus_minus else 0
    return max(number, spread) if stacked else number + spread


def _figure(cell: Cell, stacked: bool) -> str:
    number = "--" if cell.text == "–" else cell.text.replace("-", "$-$")
    number = rf"\textbf{{{number}}}" if cell.bold else number
    if not cell.plus_minus:
        return number
    spread = rf"{{\scriptsize$\pm${cell.plus_minus}}}"
    return _stack([number, spread], "t") if stacked else number + spread


def _stack(lines: list[str], anchor: str) -> str:
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}r@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"
