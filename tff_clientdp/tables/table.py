"""A table's cells by column, and messages that point at one of them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tff_clientdp.errors import InputError
from tff_clientdp.tables.cells import as_text, fold, read_measure, read_number

TEXT = pa.large_string()
PHOTO_COLUMN, CLASS_COLUMN = "photo", "label"
NOT_PRIVATE = "Not private: "
_PLAIN_KINDS = "biufM"  # Booleans, numbers and times, which pandas groups without Python objects.
_CACHED_CELLS = 8192
_NO_HEADER = " If those are values, the file lacks a header: add a first line that names them."
_NESTED = (np.ndarray, list, tuple, dict)
# By decimal mark, the numbers that Arrow reads just as `read_number` does.
_PLAIN_NUMBERS = {None: r"^-?\d{1,40}$"} | {
    mark: rf"^-?\d{{1,40}}([{mark}]\d{{1,40}})?([eE][-+]?\d\d?)?$" for mark in ".,"
}


class DataWarning(UserWarning):
    """Some input followed a fallback rule. It may quote protected rows, so don't publish it."""


class CellWarning(DataWarning):
    """Some cells of a column followed one. It names the first of their rows."""

    def __init__(self, message: str, column: str = "", rows: int = 0, problem: str = "") -> None:
        super().__init__(message)
        self.column, self.rows, self.problem = column, rows, problem


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


@contextlib.contextmanager
def not_private() -> Iterator[None]:
    """Marks the warnings that quote protected rows. No filter can turn one into an error."""
    caught: list[warnings.WarningMessage] = []
    try:
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        for text, each in {str(each.message): each.message for each in caught}.items():
            assert isinstance(each, Warning)
            each.args = (NOT_PRIVATE + text.removeprefix(NOT_PRIVATE),)
            try:
                warnings.warn(each, stacklevel=3)
            except Warning as warning:
                print(f"warning: {warning}", file=sys.stderr)


def listing(names: Iterable[object], at_most: int = 30) -> str:
    quoted = [repr(as_text(name)[:80]) for name in names]
    rest = f" and {len(quoted) - at_most:,} more" if len(quoted) > at_most else ""
    return ", ".join(quoted[:at_most]) + rest


@dataclass(frozen=True, eq=False)
class Table:
    """`frame` has folded column names, and its index holds what messages call each row.

    The rest is what the source said of itself, and a part of the table doesn't keep it.

    Attributes:
        typed: Whether another program chose the columns' types, perhaps from all their rows.
        categorical: The columns that are stored as categories.
        clients: Where the source lists clients, the id and the length of each stretch of rows.
        has_windows: Whether its arrays are the characters' codes of windows of text.
        root: The folder that paths in its cells start from. A part of the table keeps it.
        has_photos: Whether it lists a folder of photos, in the column `PHOTO_COLUMN`.
    """

    name: str
    frame: pd.DataFrame
    typed: bool = False
    categorical: frozenset[str] = frozenset()
    clients: list[tuple[str, int]] | None = None
    has_windows: bool = False
    root: str = ""
    has_photos: bool = False

    @classmethod
    def of(cls, name: str, header: Sequence[object], columns: Sequence[Any], rows: Any) -> Table:
        series = {i: pd.Series(c, dtype=c.dtype, copy=False) for i, c in enumerate(columns)}
        frame = pd.DataFrame(series, pd.RangeIndex(len(rows)), copy=False)
        frame.columns, frame.index = fold_names(header, name), rows
        return cls(name, frame)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def columns(self) -> list[str]:
        return list(self.frame.columns)

    def take(self, wanted: np.ndarray) -> Table:
        return self if wanted.all() else Table(self.name, self.frame[wanted], root=self.root)

    def only(self, column: str, wanted: np.ndarray) -> Table:
        return Table(self.name, self.frame[[column]]).take(wanted)

    def path_of(self, cell: str) -> str:
        """A table that was made on Windows parts its paths by backslashes."""
        path = os.path.join(self.root, cell)
        return path if os.path.lexists(path) else os.path.join(self.root, cell.replace("\\", "/"))

    def without_empty_rows(self) -> Table:
        """Leaves out the rows in which every cell is null, unless all are."""
        empty = np.ones(len(self), bool)
        for _, cells in self.frame.items():
            empty[empty] = cells[empty].isna().to_numpy()
        return self if empty.all() else self.take(~empty)

    def require(self, columns: Iterable[str]) -> None:
        has_numbers = any(math.isfinite(read_number(name, None)) for name in self.columns)
        if absent := [column for column in columns if column not in self.frame.columns]:
            raise InputError(
                f"There is no column {listing(absent)} in {self.name}. "
                f"Its columns are {listing(self.columns)}.{_NO_HEADER * has_numbers}"
            )

    def holds_numbers(self, column: str) -> bool:
        return self.frame[column].dtype.kind in "iuf"

    def holds_arrays(self, column: str) -> bool:
        """Whether any cell has values inside it."""
        cells = self.frame[column]
        if isinstance(cells.dtype, pd.ArrowDtype):
            kind = cells.dtype.pyarrow_dtype
            return pa.types.is_nested(getattr(kind, "storage_type", kind))
        return cells.dtype == object and any(issubclass(k, _NESTED) for k in set(map(type, cells)))

    def arrays(self, column: str) -> np.ndarray:
        """Returns the cells as one float32 array. All have one shape, so no client decides it."""
        cells = self.frame[column].array
        try:
            if isinstance(cells, pd.arrays.ArrowExtensionArray):
                values = _from_lists(cells.__arrow_array__().combine_chunks())
            else:
                values = np.array(list(cells), np.float64)
        except (TypeError, ValueError, OverflowError, pa.ArrowException):
            values = np.zeros(0)
        if values.ndim < 2 or not values.size:
            raise InputError(
                f"In {self.name}, the column {column!r} must hold an array of numbers in every "
                "row, all of one shape. Pad them to one shape, or leave the column out with "
                "--ignore-columns (ignore_columns=)."
            )
        fits = np.abs(values) < np.finfo(np.float32).max
        self.warn(column, ~fits.reshape(len(self), -1).all(axis=1), "has gaps, which count as 0.")
        return np.where(fits, values, 0).astype(np.float32)

    def distinct(self, column: str) -> tuple[np.ndarray, list[object]]:
        """Returns each row's position among the column's distinct cells, and those cells."""
        series = self.frame[column]
        if series.dtype.kind in _PLAIN_KINDS:
            codes, values = pd.factorize(series)
            blank = [""] if (codes < 0).any() else []
            return np.where(codes < 0, len(values), codes), values.tolist() + blank
        if (texts := self._arrow_texts(column)) is not None:
            coded = texts.combine_chunks().dictionary_encode()
            return coded.indices.to_numpy().astype(np.intp), coded.dictionary.to_pylist()
        # pandas' hashing ends a text at a NUL, so one client's cell could stand in for another's.
        cells = self._objects(column)
        positions: dict[object, int] = defaultdict(itertools.count().__next__)
        return np.fromiter(map(positions.__getitem__, cells), np.intp, len(cells)), list(positions)

    def map(self, column: str, read: Callable[[object], object], dtype: Any) -> np.ndarray:
        """Applies `read` to every cell of a column, and spares most repeated calls."""
        if self.frame[column].dtype.kind not in _PLAIN_KINDS and self._arrow_texts(column) is None:
            cached = functools.lru_cache(_CACHED_CELLS)(read)
            return np.fromiter(map(cached, self._objects(column)), dtype, len(self))
        codes, cells = self.distinct(column)
        return np.fromiter(map(read, cells), dtype, len(cells))[codes]

    def numbers(
        self, column: str, reader: Callable[[object, str | None], float], notation: str | None
    ) -> np.ndarray:
        """Applies one of the readers in `cells` to a column, and to plain numbers all at once."""
        values, plain = np.empty(len(self)), np.zeros(len(self), bool)
        if reader in (read_number, read_measure):
            if self.holds_numbers(column):
                return self.frame[column].to_numpy(np.float64, na_value=math.nan)
            if (texts := self._arrow_texts(column)) is not None:
                matches = pc.match_substring_regex(texts, _PLAIN_NUMBERS[notation])
                plain, texts = matches.to_numpy(), texts.filter(matches)
                texts = pc.replace_substring(texts, ",", ".") if notation == "," else texts
                values[plain] = texts.cast(pa.float64()).to_numpy()
        rest = self.only(column, ~plain)
        values[~plain] = rest.map(column, lambda cell: reader(cell, notation), np.float64)
        return values

    def matches(self, column: str, pattern: str) -> np.ndarray:
        """Flags the texts and timestamps in which a regular expression is found."""
        if (texts := self._arrow_texts(column)) is not None:
            return pc.match_substring_regex(texts, pattern).to_numpy()
        search = re.compile(pattern, re.ASCII).search
        return self.map(column, lambda c: isinstance(c, str | date) and bool(search(str(c))), bool)

    def counts(self, column: str) -> Counter[str]:
        codes, cells = self.distinct(column)
        counts: Counter[str] = Counter()
        for cell, count in zip(cells, np.bincount(codes).tolist(), strict=True):
            counts[as_text(cell)] += count
        return counts

    def refuse(self, column: str, wrong: np.ndarray, problem: str) -> None:
        """Raises if any row is `wrong`, naming the first of them."""
        if wrong.any():
            raise InputError(self._describe(column, wrong, problem))

    def warn(self, column: str, odd: np.ndarray, problem: str) -> None:
        if odd.any():
            message = self._describe(column, odd, problem)
            warnings.warn(CellWarning(message, column, int(odd.sum()), problem), stacklevel=2)

    def _arrow_texts(self, column: str) -> pa.ChunkedArray | None:
        cells = self.frame[column].array
        if not isinstance(cells, pd.arrays.ArrowExtensionArray):
            return None
        texts = cells.__arrow_array__()
        return texts.cast(TEXT).fill_null("") if texts.type in (pa.string(), TEXT) else None

    def _objects(self, column: str) -> list[object]:
        """Returns texts and floats only: as keys, True and 1 would be one cell."""
        cells = self.frame[column].to_numpy(object)
        if pd.api.types.infer_dtype(cells, skipna=False) == "string":
            return cells.tolist()
        return list(map(_text_or_float, np.where(pd.isna(cells), "", cells)))

    def _describe(self, column: str, rows: np.ndarray, problem: str) -> str:
        first, others = int(rows.argmax()), int(rows.sum()) - 1
        cell = self.frame[column].iloc[first]
        text = "" if pd.isna(cell) is True else as_text(cell)
        return (
            f"In {self.name}, column {column!r}, row {self.frame.index[first]}"
            f"{f' (and {others:,} more)' if others else ''}: "
            f"{repr(text[:80]) if text else 'a blank'} {problem}"
        )


def fold_names(names: Iterable[object], table_name: str) -> list[str]:
    folded = [fold(name) for name in names]
    if twice := [name for name, count in Counter(folded).items() if name and count > 1]:
        raise InputError(
            f"There is more than one column {listing(twice)} in {table_name}, letter case and "
            "spacing aside. Rename one."
        )
    return folded


def _text_or_float(cell: object) -> object:
    return float(cell) if isinstance(cell, float | np.floating) else as_text(cell)


def _from_lists(cells: pa.Array) -> np.ndarray:
    shape = getattr(cells.type, "shape", None)
    cells, lengths = getattr(cells, "storage", cells), [len(cells)]
    while hasattr(cells, "flatten") and not pa.types.is_struct(cells.type):
        (length,) = pc.list_value_length(cells).unique().to_pylist()
        cells, lengths = cells.flatten(), [*lengths, length]
    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        raise TypeError
    values = cells.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    return values.reshape([lengths[0], *shape] if shape else lengths)
