"""A table's cells by column, and messages that point at one of them."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data.tables.cells import as_text, fold
from tff_clientdp.errors import InputError

_PLAIN_KINDS = "biufM"  # Booleans, numbers and times, which pandas groups without Python objects.
_CACHED_CELLS = 8192


class DataWarning(UserWarning):
    """Some input followed a fallback rule. It may quote protected rows, so don't publish it."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def listing(names: Iterable[object], at_most: int = 30) -> str:
    quoted = [repr(as_text(name)[:80]) for name in names]
    rest = f" and {len(quoted) - at_most:,} more" if len(quoted) > at_most else ""
    return ", ".join(quoted[:at_most]) + rest


@dataclass(frozen=True, eq=False)
class Table:
    """`frame` has folded column names, and its index holds what messages call each row."""

    name: str
    frame: pd.DataFrame

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def columns(self) -> list[str]:
        return list(self.frame.columns)

    def take(self, wanted: np.ndarray) -> Table:
        return self if wanted.all() else Table(self.name, self.frame[wanted])

    def require(self, columns: Iterable[str]) -> None:
        if absent := [column for column in columns if column not in self.frame.columns]:
            raise InputError(
                f"There is no column {listing(absent)} in {self.name}. "
                f"Its columns are {listing(self.columns)}."
            )

    def holds_numbers(self, column: str) -> bool:
        return self.frame[column].dtype.kind in "iuf"

    def distinct(self, column: str) -> tuple[np.ndarray, list[object]]:
        """Returns each row's position among the column's distinct cells, and those cells."""
        series = self.frame[column]
        if series.dtype.kind in _PLAIN_KINDS:
            codes, values = pd.factorize(series)
            blank = [""] if (codes < 0).any() else []
            return np.where(codes < 0, len(values), codes), values.tolist() + blank
        # pandas' hashing ends a text at a NUL, so one client's cell could stand in for another's.
        cells = self._objects(column)
        positions: dict[object, int] = defaultdict(itertools.count().__next__)
        return np.fromiter(map(positions.__getitem__, cells), np.intp, len(cells)), list(positions)

    def map(self, column: str, read: Callable[[object], object], dtype: Any) -> np.ndarray:
        """Applies `read` to every cell of a column, and spares most repeated calls."""
        if self.frame[column].dtype.kind not in _PLAIN_KINDS:
            cached = functools.lru_cache(_CACHED_CELLS)(read)
            return np.fromiter(map(cached, self._objects(column)), dtype, len(self))
        codes, cells = self.distinct(column)
        return np.fromiter(map(read, cells), dtype, len(cells))[codes]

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
            warn(self._describe(column, odd, problem))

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
