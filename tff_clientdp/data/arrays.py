"""Checks examples that come as arrays."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tff_clientdp.data.fields import given_parts, packed
from tff_clientdp.data.tables.table import Table
from tff_clientdp.errors import InputError

LABEL = "label"
MAX_EXACT_INTEGER = 2**24


def as_labelled(
    features: Any, labels: Any, name: str
) -> tuple[Table, np.ndarray, np.ndarray | None]:
    """Returns the column LABEL, the checked features, and the labels if they aren't one a row."""
    checked = as_features(features, name, keeps_integers=True)
    labels = list(labels) if isinstance(labels, tuple) and not np.ndim(labels[0]) else labels
    if given_parts(labels) is None and math.prod(_as_array(labels, "The labels").shape[1:]) == 1:
        return as_column(labels, LABEL, len(checked), name), checked, None
    if len(targets := as_targets(labels, name)) != len(checked):
        raise InputError(
            f"{name} have {len(checked):,} rows of features and {len(targets):,} of labels."
        )
    return Table(name, pd.DataFrame(index=range(len(checked)))), checked, targets


def as_features(features: Any, name: str, keeps_integers: bool = False) -> np.ndarray:
    """Returns finite features with at least two axes, or names the row that isn't.

    They are float32, but for integers that are too large for it. With `keeps_integers`, any whose
    type could be so large stay int64, so that no value decides the type.
    """
    if (parts := given_parts(features)) is not None:
        checked = {k: as_features(v, f"{name}, {k!r}", keeps_integers) for k, v in parts.items()}
        return packed(_flat(checked, name), f"The inputs of {name}")
    values = _as_array(features, f"The features of {name}")
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"The features of {name} must be numbers, not {values.dtype}. "
            "from_table encodes text, dates and missing values."
        )
    if values.ndim == 0 or values.size == 0:
        raise InputError(f"The features of {name} hold no examples.")
    values = values[:, np.newaxis] if values.ndim == 1 else values
    limit = float(np.finfo(np.float32).max) if values.dtype.kind == "f" else MAX_EXACT_INTEGER
    fits = -limit <= float(values.min()) <= float(values.max()) <= limit
    # A list has no type of its own to keep.
    is_kept = keeps_integers and not isinstance(features, list | tuple)
    if np.can_cast(values.dtype, np.int64) and (values.dtype.itemsize > 2 if is_kept else not fits):
        return values.astype(np.int64, copy=False)
    if not fits:
        row, *place = np.argwhere(~(np.abs(values.astype(np.float64)) <= limit))[0].tolist()
        raise InputError(
            f"In {name}, row {row}, feature {place}: {values[row][tuple(place)]} doesn't fit "
            "float32. Features must be finite, so fill in missing values. Give integers beyond "
            f"{MAX_EXACT_INTEGER:,} as int64."
        )
    return values.astype(np.float32, copy=False)


def as_targets(labels: Any, name: str) -> np.ndarray:
    """Returns labels of any shape as int32 or float32. They are neither renumbered nor scaled."""
    if (parts := given_parts(labels)) is not None:
        checked = {key: as_targets(part, f"{name}, {key!r}") for key, part in parts.items()}
        return packed(_flat(checked, name), f"The labels of {name}")
    values = _as_array(labels, f"The labels of {name}")
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise InputError(
            f"Several labels an example must be numbers, but those of {name} are {values.dtype}. "
            "Number the classes from 0."
        )
    kind = np.float32 if values.dtype.kind == "f" else np.int32
    if not (
        fits := np.abs(values.astype(np.float64)) < (1e38 if kind is np.float32 else 2**31)
    ).all():
        raise InputError(
            f"In {name}, the labels of row {np.argwhere(~fits)[0, 0]} don't fit {kind.__name__}. "
            "They must be finite."
        )
    return values.astype(kind, copy=False)


def _flat(parts: dict[Any, np.ndarray], name: str) -> dict[Any, np.ndarray]:
    if any(part.dtype.names for part in parts.values()):
        raise InputError(f"In {name}, a dict or tuple holds another. Flatten them into one.")
    return parts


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
