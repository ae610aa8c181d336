"""Reads CSV and its kin. The cells are kept as Arrow strings, at a third of Python's size.

A quoted text of several lines, and rows that two stray quotes have swallowed, are both valid CSV.
So the test between them is whether the lines would pass for rows of the table.
"""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa

from tff_clientdp.errors import InputError
from tff_clientdp.tables.cells import MISSING_NUMBERS, fold
from tff_clientdp.tables.reading.source import (
    MAX_LINE_LENGTH,
    ROWS_ABOVE_HEADER,
    Request,
    check_size,
)
from tff_clientdp.tables.table import TEXT, Table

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


_SEPARATORS = ",\t;|"
_CELLS_PER_BLOCK = 200_000

_Rows = Iterator[tuple[int, list[str]]]


def read_delimited(file: IO[bytes], name: str, request: Request) -> Table:
    usual_limit = csv.field_size_limit(MAX_LINE_LENGTH)
    try:
        with request.as_text(file) as text:
            return _read_lines(_lines(text, name), name, request)
    finally:
        csv.field_size_limit(usual_limit)


def _read_lines(lines: Iterator[str], name: str, request: Request) -> Table:
    head = list(itertools.islice(lines, ROWS_ABOVE_HEADER + 1))
    if head and 3 * head[0].count("\0") > len(head[0]):
        raise UnicodeError  # Every other byte of UTF-16 is one.
    skipped, separator = _find_header(head, request.columns)
    long_rows: list[int] = []
    rest = itertools.chain(head[skipped:], lines)
    rows = _numbered_rows(rest, skipped, separator, name, long_rows)
    header = next((row for _, row in rows if any(map(str.strip, row))), None)
    if header is None:
        raise InputError(f"{name} is empty. A table needs a header and rows.")
    check_size(name, columns=len(header))
    table = _collect(_whole_rows(rows, len(header), name, request.keep_empty_rows), header, name)
    if long_rows:
        long = table.frame.index.intersection(long_rows)
        refuse_swallowed_rows(table, long, separator, request)
    return table


def _lines(text: IO[str], name: str) -> Iterator[str]:
    while line := text.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH:
            raise InputError(f"{name} is no table: a line has {len(line):,} characters or more.")
        yield line


def _find_header(lines: list[str], columns: frozenset[str]) -> tuple[int, str]:
    """Returns how many lines precede the one that names most of `columns`, and its separator."""
    best, found = (0, 0), (0, _SEPARATORS[0])
    for start, separator in itertools.product(range(len(lines)), _SEPARATORS):
        try:
            row = next(csv.reader(lines[start:], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            continue
        names = [fold(cell) for cell in row if cell.strip()]
        score = len(columns.intersection(names)), len(names)
        # The first line that names them all wins, so no row of data has a say.
        if best[0] == len(columns) and start > found[0]:
            break
        if score > best:
            best, found = score, (start, separator)
    return found


def _numbered_rows(
    lines: Iterator[str], skipped: int, separator: str, name: str, long_rows: list[int]
) -> _Rows:
    """Yields each row with the line it starts on, and notes those of several in `long_rows`."""
    # pandas would pad a short row without a word. It and Arrow lose count of lines.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            yield line, row
            if skipped + reader.line_num > line:
                long_rows.append(line)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"In {name}, row {line} can't be read: {error}. Look for a stray or unclosed quote."
        ) from None


def _whole_rows(rows: _Rows, width: int, name: str, keep_empty: bool) -> _Rows:
    """Refuses ragged rows. A blank line can be a row only of one column, and not at the end."""
    empty_rows = blank_lines = 0
    for line, row in rows:
        if not any(map(str.strip, row)):
            empty_rows += 1
            check_size(name, empty_rows)
            blank_lines += keep_empty and width == 1 and not row
            if not keep_empty or len(row) < min(width, 2):
                continue
            row = [""] * width
        elif len(row) != width:
            raise InputError(
                f"In {name}, row {line} (starting {row[0][:40]!r}) has a cell count of "
                f"{len(row):,}, not the header's {width:,}. Complete or delete the row, and "
                "put quotes round any cell that holds the separator."
            )
        if blank_lines:
            yield from ((blank, [""]) for blank in range(line - blank_lines, line))
            blank_lines = 0
        yield line, row


def _collect(rows: _Rows, header: list[str], name: str) -> Table:
    chunks: list[list[pa.Array]] = [[] for _ in header]
    lines, count = [np.empty(0, np.int64)], 0
    while block := list(itertools.islice(rows, _CELLS_PER_BLOCK // len(header))):
        count += len(block)
        check_size(name, count, len(header))
        numbers, cells = zip(*block, strict=True)
        lines.append(np.array(numbers))
        for chunk, column in zip(chunks, zip(*cells, strict=True), strict=True):
            chunk.append(pa.array(column, TEXT))
    columns = [pd.arrays.ArrowExtensionArray(pa.chunked_array(chunk, TEXT)) for chunk in chunks]
    return Table.of(name, header, columns, np.concatenate(lines))
