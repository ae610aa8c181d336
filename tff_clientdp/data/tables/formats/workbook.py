"""Reads an xlsx workbook's one sheet. Each cell keeps its own type, whatever the others hold."""

import contextlib
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime
from typing import IO, Any

import numpy as np

from tff_clientdp.data.tables.cells import as_text, fold
from tff_clientdp.data.tables.formats.packing import seekable
from tff_clientdp.data.tables.formats.request import ROWS_ABOVE_HEADER, Request, check_size
from tff_clientdp.data.tables.table import Table, listing
from tff_clientdp.errors import InputError

_FIRST_ROUNDED_NUMBER = 1e15
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_DAMAGE = (zipfile.BadZipFile, LookupError, OverflowError, SyntaxError, TypeError, ValueError)

_Rows = list[tuple[int, list[object]]]


def read_workbook(file: IO[bytes], name: str, request: Request) -> Table:
    try:
        rows = _rows_of_only_sheet(seekable(file), name)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{name} can't be read as a workbook: {error}. Save it again as xlsx, with no password."
        ) from None
    start = max(
        range(min(len(rows), ROWS_ABOVE_HEADER + 1)), key=lambda i: _rank(rows[i][1], request)
    )
    (above, header), body = rows[start], rows[start + 1 :]
    numbers = np.array([number for number, _ in body], np.int64)
    index = np.arange(above + 1, rows[-1][0] + 1) if request.keep_empty_rows else numbers
    width = max(len(row) for _, row in rows[start:])
    check_size(name, len(index), width)
    cells = np.full((len(index), width), "", object)
    for position, (_, row) in zip(index.searchsorted(numbers), body, strict=True):
        cells[position, : len(row)] = row
    names = [*map(fold, header), *[""] * (width - len(header))]
    if request.client in names:
        ids = cells[:, names.index(request.client)]
        ids[:] = list(map(_marked_if_rounded, ids))
    return Table.of(name, names, list(cells.T), index)


def _rows_of_only_sheet(file: IO[bytes], name: str) -> _Rows:
    import openpyxl  # Slow to import, and only this format needs it.

    with zipfile.ZipFile(file) as archive:
        check_size(name, unpacked=sum(member.file_size for member in archive.infolist()))
    # openpyxl warns of styles and extensions that it drops, none of which hold cells.
    with warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with contextlib.closing(book):
            sheets = [sheet for sheet in book.worksheets if next(_rows(sheet, name), None)]
            if not sheets:
                raise InputError(f"{name} is empty. A table needs a header and rows.")
            if len(sheets) > 1:
                raise InputError(
                    f"{name} has several sheets with cells: {listing(s.title for s in sheets)}. "
                    "Save the table's sheet in a file of its own."
                )
            return list(_rows(sheets[0], name))


def _rows(sheet: Any, name: str) -> Iterator[tuple[int, list[object]]]:
    """Yields the rows that aren't empty, with their numbers, and without trailing blanks."""
    sheet.reset_dimensions()  # Some programs state too small a size, which would cut rows off.
    count = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        row = list(itertools.dropwhile(lambda cell: cell == "", map(_cell, reversed(values))))
        count += bool(row)
        check_size(name, number)
        if row:
            check_size(name, count, len(row))
            yield number, row[::-1]


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    # The format spells a control character in a text as _x000D_, and openpyxl leaves it so.
    return "" if value is None else as_text(_ESCAPED.sub(lambda m: chr(int(m[1], 16)), str(value)))


def _rank(row: list[object], request: Request) -> tuple[int, int]:
    """Ranks a row as the header. Of those that name all columns, the first wins."""
    names = [name for name in map(fold, row) if name]
    found = len(request.columns.intersection(names))
    return found, 0 if found == len(request.columns) else len(names)


def _marked_if_rounded(cell: object) -> object:
    """A spreadsheet keeps 15 digits. Spelt as it shows them, longer ids are refused as rounded."""
    is_long = isinstance(cell, float) and abs(cell) >= _FIRST_ROUNDED_NUMBER
    return f"{cell:.5E}" if is_long else cell
