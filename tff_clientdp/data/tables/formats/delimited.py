"""Reads CSV and its kin. The cells are kept as Arrow strings, at a third of Python's size."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa

from tff_clientdp.data.tables.cells import fold
from tff_clientdp.data.tables.formats import limits
from tff_clientdp.data.tables.formats.quotes import refuse_swallowed_rows
from tff_clientdp.data.tables.formats.request import ROWS_ABOVE_HEADER, Request
from tff_clientdp.data.tables.table import TEXT, Table
from tff_clientdp.errors import InputError

_SEPARATORS = ",\t;|"
_CELLS_PER_BLOCK = 200_000

_Rows = Iterator[tuple[int, list[str]]]


def read_delimited(file: IO[bytes], name: str, request: Request) -> Table:
    with request.as_text(file) as text:
        return _read_lines(_lines(text, name), name, request)


def _read_lines(lines: Iterator[str], name: str, request: Request) -> Table:
    head = list(itertools.islice(lines, ROWS_ABOVE_HEADER + 1))
    skipped, separator = _find_header(head, request.columns)
    long_rows: list[int] = []
    rest = itertools.chain(head[skipped:], lines)
    rows = _numbered_rows(rest, skipped, separator, name, long_rows)
    header = next((row for _, row in rows if any(map(str.strip, row))), None)
    if header is None:
        raise InputError(f"{name} is empty. A table needs a header and rows.")
    limits.check_size(name, columns=len(header))
    table = _collect(_whole_rows(rows, len(header), name, request.keep_empty_rows), header, name)
    if long_rows:
        long = table.frame.index.intersection(long_rows)
        refuse_swallowed_rows(table, long, separator, request)
    return table


def _lines(text: IO[str], name: str) -> Iterator[str]:
    while line := text.readline(limits.MAX_LINE_LENGTH):
        if len(line) == limits.MAX_LINE_LENGTH:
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
            limits.check_size(name, empty_rows)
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
        limits.check_size(name, count, len(header))
        numbers, cells = zip(*block, strict=True)
        lines.append(np.array(numbers))
        for chunk, column in zip(chunks, zip(*cells, strict=True), strict=True):
            chunk.append(pa.array(column, TEXT))
    columns = [pd.arrays.ArrowExtensionArray(pa.chunked_array(chunk, TEXT)) for chunk in chunks]
    return Table.of(name, header, columns, np.concatenate(lines))
