"""Reads a Parquet file. Numbers stay numbers, and all else becomes the text that a CSV has."""

from dataclasses import replace
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet, types

from tff_clientdp.data.tables.cells import as_text, fold
from tff_clientdp.data.tables.formats.packing import seekable
from tff_clientdp.data.tables.formats.request import Request, check_size
from tff_clientdp.data.tables.table import TEXT, Table
from tff_clientdp.errors import InputError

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
