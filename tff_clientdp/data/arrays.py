"""Checks examples that come as arrays, and learns what their shapes leave open.

Several inputs, or several labels, are one structured array, which can be indexed by row.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.statistics import ClientIndex, bins_of, poll
from tff_clientdp.privacy.sums import FORMS, Allocation, Noised
from tff_clientdp.tables.cells import is_missing
from tff_clientdp.tables.table import Table


def packed(parts: Mapping[Any, np.ndarray], subject: str) -> np.ndarray:
    """Parts that are numbered from 0 come back from `unpacked` as a tuple."""
    if len(lengths := {len(part) for part in parts.values()}) != 1:
        raise InputError(f"{subject} must have one number of rows, not {sorted(lengths)}.")
    kinds = [(str(name), part.dtype, part.shape[1:]) for name, part in parts.items()]
    whole = np.empty(lengths.pop(), kinds)
    for name, part in parts.items():
        whole[str(name)] = part
    return whole


def unpacked(examples: Any) -> Any:
    """Returns a dict or a tuple of arrays, or the one array as it is."""
    names = examples.dtype.names  # AutoGraph can meet this function, and fails on ":=".
    if not names:
        return examples
    parts = {name: np.ascontiguousarray(examples[name]) for name in names}
    return tuple(parts.values()) if names == tuple(map(str, range(len(names)))) else parts


def parts_of(examples: Any) -> dict[str, Any]:
    """Returns the arrays by name. The only one is called ""."""
    return {name: examples[name] for name in examples.dtype.names or ()} or {"": examples}


def shape_of(examples: Any) -> Any:
    """Returns an example's shape, or a dict or a tuple of them."""
    if not examples.dtype.names:
        return examples.shape[1:]
    shapes = unpacked(examples[:0])
    if isinstance(shapes, tuple):
        return tuple(part.shape[1:] for part in shapes)
    return {name: part.shape[1:] for name, part in shapes.items()}


def given_parts(values: Any) -> Mapping[Any, Any] | None:
    """Returns the parts of a mapping, or of a tuple of arrays, and None for anything else."""
    if hasattr(values, "_asdict"):
        return values._asdict()
    if isinstance(values, tuple) and values and all(hasattr(part, "shape") for part in values):
        return dict(enumerate(values))
    return values if isinstance(values, Mapping) else None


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

    Text becomes UTF-8 bytes, for a model that looks it up itself. Numbers are float32, but for
    integers that are too large for it. With `keeps_integers`, any whose
    type could be so large stay int64, so that no value decides the type.
    """
    if (parts := given_parts(features)) is not None:
        checked = {k: as_features(v, f"{name}, {k!r}", keeps_integers) for k, v in parts.items()}
        return packed(_flat(checked, name), f"The inputs of {name}")
    values = _as_array(features, f"The features of {name}")
    is_text = values.dtype.kind in "USO" and all(
        isinstance(cell, str | bytes) for cell in np.asarray(features, object).flat
    )
    if values.dtype.kind not in "biuf" and not is_text:
        raise InputError(
            f"The features of {name} must be all numbers or all text, not {values.dtype}. Give "
            "several inputs as a dict. from_table encodes mixed columns, dates and missing values."
        )
    if values.ndim == 0 or values.size == 0:
        raise InputError(f"The features of {name} hold no examples.")
    values = values[:, np.newaxis] if values.ndim == 1 else values
    if is_text:
        return _as_bytes(values.astype(object))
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


_as_bytes = np.frompyfunc(
    lambda text: bytes(text) if isinstance(text, bytes) else text.encode(errors="replace"), 1, 1
)


def as_weights(weights: Any, rows: int, name: str) -> np.ndarray | None:
    """Returns one float32 weight for each example, or for each of its tokens."""
    if weights is None:
        return None
    values = _as_array(weights, f"The weights of {name}")
    if values.dtype.kind not in "biuf" or values.shape[:1] != (rows,):
        raise InputError(
            f"sample_weight must be one array of numbers, with a row for each of the {rows:,} "
            f"examples of {name}."
        )
    if not (fits := (values >= 0) & (values < 1e38)).all():
        row = np.argwhere(~fits)[0, 0]
        raise InputError(f"In {name}, the weight of row {row} is negative or isn't finite.")
    return (values[..., 0] if values.shape[1:][-1:] == (1,) else values).astype(np.float32)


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


# The widths that a model's output may get: any small one, and then the powers of two.
_WIDTHS = np.array([*range(1, 65), *2 ** np.arange(7, 32)])
_CLEAR = 3


def learn_forms(
    integers: dict[str, np.ndarray],
    targets: dict[str, np.ndarray],
    index: ClientIndex,
    allocation: Allocation,
    padding: int | None,
) -> dict[str, Any]:
    """Takes the inputs that are int64 and the labels that aren't one value an example, by name.

    Returns:
        As JSON values, the names of the `large` inputs, and for each of the `targets` the
        `kinds` that its labels are, their `width`, and whether it `pads_with_zero`.
    """
    codes = {f"large {name}": _are_large(part) for name, part in integers.items()}
    for name, labels in targets.items():
        codes |= {
            f"{question} {name}": each for question, each in _answers(labels, padding).items()
        }
    if not codes:
        return {"large": [], "targets": {}}
    votes = {name: index.shares(each, len(_WIDTHS)).sign() for name, each in codes.items()}
    for name in targets:
        largest = np.zeros(len(index), int)
        np.maximum.at(largest, index.owners, codes[f"width {name}"])
        votes[f"width {name}"] = index.shares(largest[index.owners], len(_WIDTHS))
    found = poll(allocation.sums, FORMS.name, allocation.cost(FORMS, len(votes)), votes)
    return {
        "large": [name for name in integers if _is_seen(found[f"large {name}"], 1)],
        "targets": {name: _form(found, name, labels) for name, labels in targets.items()},
    }


def _are_large(part: np.ndarray) -> np.ndarray:
    rows = part.reshape(len(part), -1)
    return ((rows > MAX_EXACT_INTEGER) | (rows < -MAX_EXACT_INTEGER)).any(axis=1).astype(int)


def _answers(labels: np.ndarray, padding: int | None) -> dict[str, np.ndarray]:
    """Returns each example's answers. 1 is yes, 0 is no, and -1 abstains."""
    rows = labels.reshape(len(labels), -1)
    totals = labels.sum(axis=-1) if labels.ndim > 1 else np.zeros(len(labels))
    is_padding = labels == (None if padding in (0, 1) else padding)
    is_skipped = is_padding.all(axis=-1) if labels.ndim > 1 else False
    adds_up = ((np.abs(totals - 1) < 1e-4) | is_skipped).reshape(len(labels), -1)
    real = np.where(is_padding, 0, labels).reshape(rows.shape)
    zeros = rows == 0
    # 1 is a run of zeros at the end alone, 2 is one at the start alone, and 0 any other zeros.
    is_run = np.diff(zeros, axis=1).sum(axis=1) == 1
    ends = np.select([~zeros.any(axis=1), is_run & zeros[:, -1], is_run], [-1, 1, 2], 0)
    return {
        "flags": np.isin(real, (0, 1)).all(axis=1).astype(int),
        "shares": (adds_up.all(axis=1) & (real >= 0).all(axis=1)).astype(int),
        "whole": (rows % 1 == 0).all(axis=1).astype(int),
        "zeros": np.where((rows < 0).any(axis=1), 0, ends),
        "width": bins_of(rows.max(axis=1).astype(float), np.append(0, _WIDTHS)),
    }


def _is_seen(found: Noised, answer: int) -> bool:
    return bool(found.values[answer] > _CLEAR * found.deviation)


def _is_agreed(found: Noised) -> bool:
    return not _is_seen(found, 0) and bool(found.values[1] > found.values[0])


def _form(found: dict[str, Noised], name: str, labels: np.ndarray) -> dict[str, Any]:
    agreed = [each for each in ("shares", "flags", "whole") if _is_agreed(found[f"{each} {name}"])]
    widths, deviation = found[f"width {name}"]
    # So many bins are looked at that a stray one would often pass a lower bar.
    seen = np.flatnonzero(widths > min(4 * deviation, 0.99 * widths.max()))
    width = int(_WIDTHS[seen[-1]]) if len(seen) else 2
    ends = [_is_seen(found[f"zeros {name}"], answer) for answer in range(3)]
    are_tokens = labels.ndim == 2 and labels.dtype.kind == "i" and width > 2
    pads = are_tokens and ends in ([False, True, False], [False, False, True])
    # Public labels show their width themselves, with no need to round it up.
    return {"kinds": agreed, "width": width if deviation else 0, "pads_with_zero": pads}


def holds_text(table: Table, column: str) -> bool:
    """Whether labels that are held in memory are text, so that predictions should be too."""
    if table.frame[column].dtype.kind in "biuf":
        return False
    given = set(table.frame[column].dropna().to_numpy(object))
    kinds = {isinstance(cell, str | bytes) for cell in given if not is_missing(cell)}
    if len(kinds) > 1:
        # Or one client could change the type of the predictions.
        raise InputError("Some of the labels are text, and others numbers. Give them in one type.")
    return True in kinds


def arrays_in(table: Table, columns: Iterable[str]) -> np.ndarray:
    """Returns the arrays in one column's cells, or those of several as a dict's would be."""
    parts = {name: table.arrays(name) for name in columns}
    return packed(parts, table.name) if len(parts) > 1 else parts.popitem()[1]
