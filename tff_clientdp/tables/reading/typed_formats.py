"""Reads Parquet, workbooks and JSON. Each gives the cells that the same table has as a CSV file."""

import contextlib
import itertools
import json
import math
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet, types

from tff_clientdp.errors import InputError
from tff_clientdp.tables.cells import as_text, fold
from tff_clientdp.tables.reading.source import ROWS_ABOVE_HEADER, Request, check_size, seekable
from tff_clientdp.tables.table import TEXT, Table, listing

_PANDAS_INDEX = "__index_level_"


def read_parquet(file: IO[bytes], name: str, request: Request) -> Table:
    try:
        schema, stored = _read_within_limits(seekable(file), name)
        named = [
            (column, _as_cells(values, fold(column) == request.client))
            for column, values in zip(stored.column_names, stored.columns, strict=True)
            if not column.startswith(_PANDAS_INDEX)
        ]
    except pa.ArrowException as error:
        raise InputError(f"{name} can't be read as Parquet: {error}") from None
    names, columns = [column for column, _ in named], [cells for _, cells in named]
    table = Table.of(name, names, columns, np.arange(1, len(stored) + 1))
    if not request.keep_empty_rows:
        table = table.without_empty_rows()
    return replace(table, typed=True, categorical=_categorical(schema))


def _read_within_limits(file: IO[bytes], name: str) -> tuple[pa.Schema, pa.Table]:
    plain = parquet.ParquetFile(file)
    about, schema = plain.metadata, plain.schema_arrow
    size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    check_size(name, about.num_rows, about.num_columns, size)
    # A repeated text is stored once, so count its copies before making them.
    stored = parquet.ParquetFile(file, read_dictionary=schema.names).read(use_threads=False)
    for chunk in (chunk for column in stored.columns for chunk in column.chunks):
        if types.is_dictionary(chunk.type):
            size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
    check_size(name, unpacked=size)
    return schema, stored


def _as_cells(values: pa.ChunkedArray, are_ids: bool) -> object:
    if types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if types.is_integer(kind):
        return pd.arrays.ArrowExtensionArray(values)
    if types.is_float64(kind) or (types.is_floating(kind) and are_ids):
        return values.to_numpy()
    if types.is_floating(kind) or (types.is_decimal(kind) and not are_ids):
        # By way of text, a float32's 0.1 is a CSV's 0.1, and not 0.10000000149.
        return values.cast(TEXT).cast(pa.float64()).to_numpy()
    return pd.arrays.ArrowExtensionArray(_as_texts(values))


def _as_texts(values: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = values.type
    if types.is_boolean(kind):
        return pc.utf8_capitalize(values.cast(TEXT))
    if types.is_timestamp(kind):
        in_utc = values.cast(pa.timestamp(kind.unit)).cast(TEXT)
        return pc.replace_substring_regex(in_utc, r"( 00:00:00)?(\.0+)?$", "")
    if types.is_string(kind) or types.is_large_string(kind) or types.is_date(kind):
        return values.cast(TEXT)
    texts = [None if cell is None else as_text(cell) for cell in values.to_pylist()]
    return pa.chunked_array([texts], TEXT)


def _categorical(schema: pa.Schema) -> frozenset[str]:
    # Parquet forgets a dictionary of numbers, but pandas leaves a note of it.
    noted = (schema.pandas_metadata or {}).get("columns", [])
    names = [column["name"] for column in noted if column["pandas_type"] == "categorical"]
    names += [field.name for field in schema if types.is_dictionary(field.type)]
    return frozenset(map(fold, names))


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


LABEL = "y"
# Next characters, which a table would take for missing labels.
_SPELT_OUT = {" ": "space", "?": "question mark"}
_NUMBERS = {int, float, type(None)}


def read_leaf(file: IO[bytes], name: str, request: Request) -> Table:
    users = _users(file, name, request)
    places = [f"{i} of user {user}" for user, own in users.items() for i in range(len(own["x"]))]
    inputs = [x for own in users.values() for x in own["x"]]
    labels = [y for own in users.values() for y in own["y"]]
    names = _names(inputs[0]) if inputs else []
    check_size(name, len(inputs), len(names) + 1)
    rows = [x if isinstance(x, list) else [x] for x in inputs]
    if request.lenient:
        labels = [None if isinstance(label, list | dict) else label for label in labels]
    for place, x, label in zip(places, inputs, labels, strict=True):
        is_alike = (
            len(x) == len(names) and names != ["x"] if isinstance(x, list) else names == ["x"]
        )
        if not is_alike or isinstance(label, list | dict):
            raise InputError(
                f"In {name}, example {place} doesn't fit a table: every x must be as long as the "
                f"first, which has {len(names):,} values, and every y must be one value."
            )
    columns = [
        _lenient_column(cells) if request.lenient else _column(cells, column, name)
        for column, cells in zip(names, zip(*rows, strict=True), strict=True)
    ]
    columns.append(np.array([_SPELT_OUT.get(label, label) for label in labels], object))
    table = Table.of(name, [*names, LABEL], columns, pd.Index(places, object))
    sizes = [len(own["x"]) for own in users.values()]
    return replace(table, clients=list(zip(users, sizes, strict=True)))


def _users(file: IO[bytes], name: str, request: Request) -> dict[str, Any]:
    try:
        with request.as_text(file) as text:
            content = json.load(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{name} can't be read as LEAF's JSON: {error}.") from None
    try:
        listed, held = [str(user) for user in content["users"]], content["user_data"]
        if odd := set(listed).symmetric_difference(held.keys()):
            raise InputError(f"In {name}, {min(odd)!r} is in only one of users and user_data.")
        for user, own in held.items():
            x, y = own["x"], own["y"]
            if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
                raise InputError(f"In {name}, x and y of {user!r} must be lists of one length.")
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{name} is not in LEAF's form, with users, and user_data that gives each an x and a "
            "y. Save any other table as CSV or Parquet."
        ) from None
    return {user: held[user] for user in listed}


def _names(x: object) -> list[str]:
    return [f"x{position}" for position in range(len(x))] if isinstance(x, list) else ["x"]


def _lenient_column(cells: tuple[object, ...]) -> np.ndarray:
    """Each value is read on its own, and one that is no number or text is missing."""

    def read(cell: object) -> object:
        if isinstance(cell, str | bool):
            return cell
        if isinstance(cell, int | float) and abs(cell) <= sys.float_info.max:
            return float(cell)
        return math.nan

    values = list(map(read, cells))
    return np.array(values, np.float64 if set(map(type, values)) <= {float} else object)


def _column(cells: tuple[object, ...], column: str, name: str) -> np.ndarray:
    """A mixture is refused, so that no user's value can change the type of the others'."""
    kinds = set(map(type, cells))
    if kinds <= _NUMBERS:
        return np.array(cells, np.float64)
    if kinds <= {str, bool, type(None)}:
        return np.array(cells, object)
    raise InputError(
        f"In {name}, {column} must hold only numbers or only texts, with null for a gap. "
        "Flatten any list within an x."
    )
