"""Reads Parquet, workbooks and HDF5. Each gives the cells that the same table has as a CSV file."""

import contextlib
import itertools
import re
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
from tff_clientdp.tables.reading.source import (
    ROWS_ABOVE_HEADER,
    Request,
    as_cells,
    check_size,
    of_clients,
    seekable,
)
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
    texts = [each.name for each in schema if each.type in (pa.string(), TEXT, pa.binary())]
    # Spark's timestamps would overflow as nanoseconds.
    reader = parquet.ParquetFile(file, read_dictionary=texts, coerce_int96_timestamp_unit="ms")
    stored = reader.read(use_threads=False)
    for chunk in (chunk for column in stored.columns for chunk in column.chunks):
        if types.is_dictionary(chunk.type) and chunk.type.value_type in (
            pa.string(),
            TEXT,
            pa.binary(),
        ):
            size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
    check_size(name, unpacked=size)
    return schema, stored


def _as_cells(values: pa.ChunkedArray, are_ids: bool) -> object:
    if types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if types.is_integer(kind) or types.is_nested(getattr(kind, "storage_type", kind)):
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
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_DAMAGE = (zipfile.BadZipFile, LookupError, OverflowError, SyntaxError, TypeError, ValueError)

_Rows = list[tuple[int, list[object]]]


def read_workbook(file: IO[bytes], name: str, request: Request) -> Table:
    try:
        rows, merged = _only_sheet(seekable(file), name)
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
    _fill_merged(cells, index, merged, names, name, request)
    if request.client in names:
        ids = cells[:, names.index(request.client)]
        ids[:] = list(map(_marked_if_rounded, ids))
    return Table.of(name, names, list(cells.T), index)


def _fill_merged(
    cells: np.ndarray,
    index: np.ndarray,
    merged: list[tuple[int, int, int, int]],
    names: list[str],
    name: str,
    request: Request,
) -> None:
    """A merged cell's value is stored only at its top left, and must stay with its own client."""
    ids = names.index(request.client) if request.client in names else None
    # The ids come first, since they say whose the other cells are.
    for left, top, right, bottom in sorted(merged, key=lambda each: each[0] - 1 != ids):
        first, end = index.searchsorted([top, bottom + 1])
        if not (first < end and index[first] == top and left <= len(names)):
            continue
        covered = cells[first:end, left - 1 : right]
        owners = range(first, end) if ids is None else set(cells[first:end, ids])
        is_shared = request.keeps_clients_apart and left - 1 != ids and len(owners) > 1
        if is_shared or set(covered.flat) - {"", covered[0, 0]}:
            raise InputError(
                f"In {name}, the merged cell of rows {top} to {bottom} covers other clients' rows, "
                "or hides other values. Unmerge it, and give each row its own value."
            )
        covered[:] = covered[0, 0]


def _only_sheet(file: IO[bytes], name: str) -> tuple[_Rows, list[tuple[int, int, int, int]]]:
    """Returns its rows, and the first and last column and row of each merged range."""
    import openpyxl  # Slow to import, and only this format needs it.

    with zipfile.ZipFile(file) as archive:
        check_size(name, unpacked=sum(member.file_size for member in archive.infolist()))
    # openpyxl warns of styles and extensions that it drops, none of which hold cells.
    with warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with contextlib.closing(book):
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = [sheet for sheet in shown if next(_rows(sheet, name), None)]
            if not sheets:
                raise InputError(f"{name} is empty. A table needs a header and rows.")
            if len(sheets) > 1:
                raise InputError(
                    f"{name} has several sheets with cells: {listing(s.title for s in sheets)}. "
                    "Save the table's sheet in a file of its own."
                )
            # Only a workbook that is loaded whole, at fifty times its size, lists its merged cells.
            with sheets[0]._get_source() as source:
                ranges = [each.decode() for each in _MERGED.findall(source.read())]
            return list(_rows(sheets[0], name)), list(map(openpyxl.utils.range_boundaries, ranges))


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


def read_hdf5(file: IO[bytes], name: str, request: Request) -> Table:
    """Reads TFF's layout, in which examples/CLIENT/FIELD has a row for each example."""
    import h5py

    def members(group: Any, kind: type) -> dict[str, Any]:
        # A link could lead to any other file.
        own = [key for key in group if isinstance(group.get(key, getlink=True), h5py.HardLink)]
        if len(own) < len(group) or not all(isinstance(group[key], kind) for key in own):
            raise KeyError
        return {key: group[key] for key in own}

    with h5py.File(seekable(file)) as stored:
        try:
            groups = members(members(stored, h5py.HLObject)["examples"], h5py.Group)
            clients = {client: members(group, h5py.Dataset) for client, group in groups.items()}
            (form,) = {tuple((k, v.shape[1:]) for k, v in own.items()) for own in clients.values()}
            sizes = [n for own in clients.values() for (n,) in [{len(v) for v in own.values()}]]
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"{name} is not in TFF's form. Each examples/CLIENT must hold the same fields, "
                "each with a row of one shape for each of that client's examples."
            ) from None
        fields = [field for own in clients.values() for field in own.values()]
        if any(field.external or field.is_virtual for field in fields):
            raise InputError(f"{name} keeps its values in other files. Copy them into it.")
        check_size(name, sum(sizes), len(form), sum(field.nbytes for field in fields))
        columns = [
            as_cells([row for own in clients.values() for row in own[key][()]]) for key, _ in form
        ]
    return of_clients(
        name, [key for key, _ in form], columns, dict(zip(clients, sizes, strict=True))
    )
