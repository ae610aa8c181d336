"""Tells a quoted text of several lines from rows that two stray quotes have swallowed.

Both are valid CSV, so the test is whether the lines would pass for rows of the table.
"""

import functools
import re
from collections.abc import Callable

import pandas as pd

from tff_clientdp.data.tables.cells import MISSING_NUMBERS, fold
from tff_clientdp.data.tables.formats.request import Request
from tff_clientdp.data.tables.table import Table
from tff_clientdp.errors import InputError

_LINE_BREAK = re.compile(r"\r\n?|\n")
_DIGIT, _LETTER = re.compile(r"\d"), re.compile(r"[^\W\d]")
_CELLS_PER_MISFIT = 3
_MANY_LINES = 5


def refuse_swallowed_rows(table: Table, rows: pd.Index, separator: str, request: Request) -> None:
    """Looks at `rows`, those that take up more than one line of the file."""
    width = len(table.columns)
    column = functools.cache(functools.partial(_fits_column, table, request.client))

    ids = table.columns.index(request.client) if request.client in table.columns else None

    def has_id(cells: list[str]) -> bool:
        """Whoever opened the quote chose the cells around it, but not the other clients' ids."""
        if ids is None or len(cells) != width:
            return False
        return column(ids)(fold(cells[ids])) and bool(_DIGIT.search(cells[ids]))

    def is_row(cells: list[str], plain: list[int]) -> bool:
        misfits = sum(not column(i)(fold(cells[i])) for i in plain)
        return misfits <= len(plain) // _CELLS_PER_MISFIT

    for row, cells in zip(rows, table.frame.loc[rows].to_numpy(object, copy=True), strict=True):
        plain = [i for i, cell in enumerate(cells) if not _LINE_BREAK.search(cell)]
        for i in plain:
            cells[i] = cells[i].replace(separator, "")
        lines = [line.split(separator) for line in _LINE_BREAK.split(separator.join(cells))]
        found = [len(line) == width and is_row(line, plain) for line in lines]
        are_many = sum(len(line) == width for line in lines) >= max(_MANY_LINES, len(lines) / 2)
        # The first or the last line holds the row's own cells, so it alone proves nothing.
        are_between = any(found[1:-1]) or any(map(has_id, lines[1:-1]))
        if are_many or are_between or (found[0] and found[-1]):
            raise InputError(
                f"In {table.name}, a quote in row {row} runs on to row {row + len(found) - 1}, "
                "over lines that look like rows. Delete the stray quotes in those two rows. If "
                "it really is one text, take its line breaks out, or give the table as a DataFrame."
            )


def _fits_column(table: Table, client: str | None, position: int) -> Callable[[str], bool]:
    """Returns a test of whether a folded text could be a cell of the column."""
    name = table.columns[position]
    known = set(map(fold, table.frame.iloc[:, position].unique().tolist()))
    shapes = set(map(_shape, known))
    takes_new_words = name == client or 2 * len(known) > len(table)
    if name != client:
        known |= MISSING_NUMBERS

    def fits(text: str) -> bool:
        may_be_new = takes_new_words or bool(_DIGIT.search(text))
        return text in known or (may_be_new and _shape(text) in shapes)

    return fits


def _shape(text: str) -> tuple[bool, bool, bool]:
    return bool(_DIGIT.search(text)), bool(_LETTER.search(text)), " " in text
