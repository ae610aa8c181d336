"""Checks examples that come as arrays."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tff_clientdp.data.tables.table import Table
from tff_clientdp.errors import InputError

LABEL = "label"
_MAX_EXACT_INTEGER = 2**24


def as_labelled(features: ArrayLike, labels: ArrayLike, name: str) -> tuple[Table, np.ndarray]:
    """Returns the labels as they were given, in the column LABEL, and the checked features."""
    checked = as_features(features, name)
    return as_column(labels, LABEL, len(checked), name), checked


def as_features(features: ArrayLike, name: str) -> np.ndarray:
    """Returns finite float32 features with at least two axes, or names the row that isn't."""
    values = _as_array(features, f"The features of {name}")
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"The features of {name} must be numbers, not {values.dtype}. "
            "from_table encodes text, dates and missing values."
        )
    if values.ndim == 0 or values.size == 0:
        raise InputError(f"The features of {name} hold no examples.")
    values = values[:, np.newaxis] if values.ndim == 1 else values
    limit = float(np.finfo(np.float32).max) if values.dtype.kind == "f" else _MAX_EXACT_INTEGER
    if not -limit <= float(values.min()) <= float(values.max()) <= limit:
        row, *place = np.argwhere(~(np.abs(values.astype(np.float64)) <= limit))[0].tolist()
        raise InputError(
            f"In {name}, row {row}, feature {place}: {values[row][tuple(place)]} doesn't fit "
            f"float32. Features must be finite, and integers at most {_MAX_EXACT_INTEGER:,} in "
            "size. Fill in missing values, and rescale or renumber large ones."
        )
    return values.astype(np.float32, copy=False)


def as_column(values: ArrayLike, column: str, rows: int, name: str) -> Table:
    # As objects, or NumPy would turn a NaN among texts into the text "nan".
    dtype = object if isinstance(values, list | tuple) else None
    array = np.asarray(values, dtype)
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"There must be one {column} for each of the {rows:,} rows of {name}, not an array "
            f"of shape {array.shape}."
        )
    return Table(name, pd.DataFrame({column: array.reshape(rows)}))


def _as_array(values: ArrayLike, subject: str) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{subject} differ in shape from row to row. Pad them to one.") from None
