"""Reads a delimited text file or a DataFrame into a Table."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from tff_clientdp.data.tables.cells import fold
from tff_clientdp.data.tables.quotes import refuse_swallowed_rows
from tff_clientdp.data.tables.table import Table, fold_names, warn
from tff_clientdp.errors import InputError

MAX_ROWS = 20_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 50
_CELLS_PER_BLOCK = 10_000
_TOTAL = re.compile(r"(grand )?(totals?|sum):?")
_PANDAS_NAMELESS = re.compile(r"unnamed: \d+")

TableSource: TypeAlias = str | Path | pd.DataFrame
_Rows = Iterator[tuple[int, list[str]]]


def read_table(
    source: TableSource, columns: Collection[str], role: str = "the table", client: str = ""
) -> Table:
    """Reads a table that must have `columns`, which also tell a file's header from its title."""
    if isinstance(source, pd.DataFrame):
        table = _from_frame(source, columns, role)
    elif isinstance(source, str | Path):
        table = _from_file(Path(source).expanduser(), columns, client)
    else:
        raise InputError(f"Give {role} as a path or a DataFrame, not {type(source).__name__}.")
    table = _without_nameless_columns(table)
    table.require(columns)
    if not len(table):
        raise InputError(f"There are no rows in {table.name}, only a header.")
    return table


def _from_frame(frame: pd.DataFrame, columns: Collection[str], name: str) -> Table:
    _check_size(name, *frame.shape)
    absent = set(columns) - set(map(fold, frame.columns))
    if levels := [level for level in frame.index.names if level and fold(level) in absent]:
        frame = frame.reset_index(levels)
    frame = frame.copy(deep=False)
    frame.columns = fold_names(frame.columns, name)
    return Table(name, frame)


def _from_file(path: Path, columns: Collection[str], client: str) -> Table:
    long_rows: list[int] = []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            head = list(itertools.islice(file, _LINES_ABOVE_HEADER + 1))
            skipped, separator = _find_header(head, set(columns))
            lines = itertools.chain(head[skipped:], file)
            rows = _numbered_rows(lines, skipped, separator, str(path), long_rows)
            table = _collect(rows, str(path))
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as a UTF-8 CSV file.") from None
    refuse_swallowed_rows(table, table.frame.index.intersection(long_rows), separator, client)
    _refuse_total_row(table)
    return table


def _numbered_rows(
    lines: Iterator[str], skipped: int, separator: str, name: str, long_rows: list[int]
) -> _Rows:
    """Yields the header and the rows that aren't empty, each with the line it starts on.

    Those that go on over further lines are noted in `long_rows`.
    """
    # pandas would pad a short row without a word, and loses count of lines.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            if skipped + reader.line_num > line:
                long_rows.append(line)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"In {name}, row {line} can't be read: {error}. Look for a stray or unclosed quote."
        ) from None


def _find_header(lines: list[str], columns: set[str]) -> tuple[int, str]:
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


def _collect(rows: _Rows, name: str) -> Table:
    _, header = next(rows, (0, []))
    if not header:
        raise InputError(f"{name} is empty. A table needs a header and rows.")
    _check_size(name, 0, len(header))
    names, count = fold_names(header, name), 0
    blocks, lines = [np.empty((0, len(header)), object)], [np.empty(0, np.int64)]
    while block := list(itertools.islice(rows, _CELLS_PER_BLOCK // len(header))):
        count += len(block)
        _check_size(name, count, len(header))
        blocks.append(_as_array(block, len(header), name))
        lines.append(np.array([line for line, _ in block]))
    frame = pd.DataFrame(np.concatenate(blocks), np.concatenate(lines), names, dtype=object)
    return Table(name, frame)


def _as_array(block: list[tuple[int, list[str]]], width: int, name: str) -> np.ndarray:
    cells: list[str] = []
    for line, row in block:
        if len(row) != width:
            raise InputError(
                f"In {name}, row {line} (starting {row[0][:40]!r}) has a cell count of "
                f"{len(row):,}, not the header's {width:,}. Complete or delete the row, and "
                "put quotes round any cell that holds the separator."
            )
        cells += row
    shared: dict[str, str] = {}  # Equal cells share one string, which saves most of the memory.
    return np.fromiter(map(shared.setdefault, cells, cells), object, len(cells)).reshape(-1, width)


def _check_size(name: str, rows: int, columns: int) -> None:
    for count, limit, unit in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(f"There are more than {limit:,} {unit} in {name}. Use a part of it.")


def _refuse_total_row(table: Table) -> None:
    cells = [fold(cell) for cell in table.frame.iloc[-1]] if len(table) else []
    if "" in cells and _TOTAL.fullmatch(next(filter(None, cells), "")):
        raise InputError(
            f"In {table.name}, row {table.frame.index[-1]} looks like a row of totals. Delete it."
        )


def _without_nameless_columns(table: Table) -> Table:
    named = np.array([bool(c and not _PANDAS_NAMELESS.fullmatch(c)) for c in table.columns], bool)
    if named.all():
        return table
    if any(map(fold, table.frame.loc[:, ~named].to_numpy(object, na_value="").flat)):
        warn(f"A column of {table.name} has no name, and is left out.")
    return Table(table.name, table.frame.loc[:, named])
