"""The fitting of run format 1, and its encoding, version 1: scaled numbers and one-hot categories.

That format's checkpoints hold only a hash of the result, so nothing here may ever change it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.columns import Quantity
from tff_clientdp.data.tables.guessing import fit_scale
from tff_clientdp.data.tables.table import Table
from tff_clientdp.errors import InputError

_MAX_CATEGORIES = 1_000
_MAX_FEATURE_VALUES = 2_000_000_000
_ROWS_TO_SPOT_FREE_TEXT = 20


@dataclass(frozen=True)
class Categories:
    """A column with one feature for each category. A blank or unlisted value sets none."""

    name: str
    categories: list[str]
    kind: str = "category"


@dataclass(frozen=True)
class OneHotEncoding:
    columns: list[Quantity | Categories]

    @classmethod
    def fit(
        cls, test: Table, names: Collection[str], guessed: dict[str, Quantity]
    ) -> OneHotEncoding:
        columns = [
            fit_scale(guessed[name], test) if name in guessed else _fit_categories(name, test)
            for name in sorted(names)
        ]
        if not any(columns):
            raise InputError(f"In format 1, no column of {test.name} can serve as a feature.")
        return cls([column for column in columns if column])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> OneHotEncoding:
        entries = stored["columns"]
        return cls([(Categories if e["kind"] == "category" else Quantity)(**e) for e in entries])

    def to_json(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    @property
    def width(self) -> int:
        return sum(map(_width, self.columns))

    def encode(self, table: Table) -> np.ndarray:
        edges = np.cumsum([0, *map(_width, self.columns)]).tolist()
        if len(table) * edges[-1] > _MAX_FEATURE_VALUES:
            raise InputError(
                f"The {len(table):,} rows of {table.name} with {edges[-1]:,} features each pass "
                f"this encoding's limit of {_MAX_FEATURE_VALUES:,} values. Use fewer rows."
            )
        features = np.zeros((len(table), edges[-1]), np.float32)
        for column, start in zip(self.columns, edges, strict=False):
            if isinstance(column, Categories):
                _write_categories(column, table, features[:, start:])
            else:
                _write_quantity(column, table, features[:, start:])
        return features


def _fit_categories(name: str, test: Table) -> Categories | None:
    seen = set(map(cells.category, test.distinct(name)[1]))
    categories = sorted(seen - {""})
    if len(seen) == 1 or len(categories) == len(test) >= _ROWS_TO_SPOT_FREE_TEXT:
        return None
    if len(categories) > _MAX_CATEGORIES:
        raise InputError(f"Column {name!r} has more categories than format 1 can hold.")
    return Categories(name, categories)


def _width(column: Quantity | Categories) -> int:
    return len(column.categories) if isinstance(column, Categories) else 1 + column.flags_missing


def _write_quantity(column: Quantity, table: Table, features: np.ndarray) -> None:
    values = column.read(table)
    missing = column.find_missing(table, values)
    features[:, 0] = np.where(missing, 0, column.standardize(table, values))
    if column.flags_missing:
        features[:, 1] = missing


def _write_categories(column: Categories, table: Table, features: np.ndarray) -> None:
    blank, unknown = -1, -2
    positions = {"": blank} | {name: i for i, name in enumerate(column.categories)}
    found = table.map(column.name, lambda c: positions.get(cells.category(c), unknown), np.intp)
    table.warn(column.name, found == unknown, "is not in the test data, so it counts as blank.")
    rows = np.flatnonzero(found >= 0)
    features[rows, found[rows]] = 1
