"""Turns a table's rows into features, by an encoding that is kept as plain JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tff_clientdp.data.tables.columns import Categories, Column, Quantity
from tff_clientdp.data.tables.files import TableSource, read_table
from tff_clientdp.data.tables.table import Table
from tff_clientdp.errors import InputError

MAX_FEATURE_VALUES = 2_000_000_000
_VERSIONS = (1, 2)


def encode_rows(encoding: dict[str, Any], table: TableSource) -> np.ndarray:
    """Returns the float32 features of new rows, which need no client id and no label.

    Args:
        encoding: The `encoding` of the data that the model was trained on.
        table: A CSV or TSV file, or a DataFrame. Columns that the encoding lacks are ignored.
    """
    columns = from_json(encoding)
    return encode(columns, read_table(table, [column.name for column in columns]))


def encode(columns: Sequence[Column], table: Table) -> np.ndarray:
    edges = np.cumsum([0, *(column.width for column in columns)]).tolist()
    if len(table) * edges[-1] > MAX_FEATURE_VALUES:
        widest = max(columns, key=lambda column: column.width)
        raise InputError(
            f"The {len(table):,} rows of {table.name} with {edges[-1]:,} features each pass the "
            f"limit of {MAX_FEATURE_VALUES:,} values. Use fewer rows, or ignore columns such as "
            f"{widest.name!r}, which makes {widest.width:,} features."
        )
    features = np.zeros((len(table), edges[-1]), np.float32)
    for column, start in zip(columns, edges, strict=False):
        column.write(table, features[:, start : start + column.width])
    return features


def to_json(columns: Sequence[Column]) -> dict[str, Any]:
    """Version 2 adds buckets. Without any it stays 1, whose spelling is in stored fingerprints."""
    entries = [{k: v for k, v in asdict(c).items() if (k, v) != ("buckets", 0)} for c in columns]
    return {"version": 2 if any("buckets" in e for e in entries) else 1, "columns": entries}


def from_json(encoding: dict[str, Any]) -> list[Column]:
    try:
        if encoding["version"] in _VERSIONS and encoding["columns"]:
            return [
                Categories(**column) if column["kind"] == "category" else Quantity(**column)
                for column in encoding["columns"]
            ]
    except (KeyError, TypeError):
        pass
    raise InputError(
        "This is not a table's encoding of version 1 or 2. Only data made by from_table has "
        "one; a model of images or arrays takes its features as they are."
    )
