"""How one column becomes features. Each row's features depend on that row alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.table import Table

MAX_DEVIATIONS = 100
MAX_MAGNITUDE = 1e100
READERS = {"number": cells.read_number, "date": cells.read_date}
_REMEDIES = {
    "number": "Correct it, leave it blank if it is missing, or state the decimal mark (decimal)",
    "date": "Correct it, leave it blank if it is missing, or state the date order (date_order)",
}


@dataclass(frozen=True)
class Quantity:
    """A column of numbers or dates. `notation` is its decimal mark or date order, if known."""

    name: str
    kind: str
    notation: str | None
    mean: float = 0.0
    scale: float = 1.0
    flags_missing: bool = False

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def read(self, table: Table) -> np.ndarray:
        """Returns the column as float64, with NaN where it is missing."""
        if self.kind == "number" and table.holds_numbers(self.name):
            values = table.frame[self.name].to_numpy(np.float64, na_value=math.nan)
        else:
            read, notation = READERS[self.kind], self.notation
            values = table.map(self.name, lambda cell: read(cell, notation), np.float64)
        table.refuse(self.name, np.abs(values) > MAX_MAGNITUDE, self._unreadable())
        return values

    def standardize(self, table: Table, values: np.ndarray) -> np.ndarray:
        scaled = (values - self.mean) / self.scale
        table.warn(
            self.name,
            np.abs(scaled) > MAX_DEVIATIONS,
            f"is over {MAX_DEVIATIONS} deviations from the test data's mean, and is cut to that.",
        )
        return scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def write(self, table: Table, features: np.ndarray) -> None:
        values = self.read(table)
        missing = np.isnan(values)
        table.warn(self.name, missing, "is a missing value, and takes the test data's mean.")
        features[:, 0] = np.where(missing, 0, self.standardize(table, values))
        if self.flags_missing:
            features[:, 1] = missing

    def _unreadable(self) -> str:
        style = f" in the notation {self.notation!r}" if self.notation else " with one reading"
        return (
            f"is not a finite {self.kind}{style}. {_REMEDIES[self.kind]}. If the column holds "
            "categories, list it among the categorical columns."
        )


@dataclass(frozen=True)
class Categories:
    """A column with one feature for each category, and `buckets` more that all others share.

    A blank sets no feature. Nor does an unlisted value, if there are no buckets.
    """

    name: str
    categories: list[str]
    kind: str = "category"
    buckets: int = 0

    @property
    def width(self) -> int:
        return len(self.categories) + self.buckets

    def write(self, table: Table, features: np.ndarray) -> None:
        blank, unknown = -1, -2
        positions = {"": blank} | {name: i for i, name in enumerate(self.categories)}

        def find(cell: object) -> int:
            name = cells.category(cell)
            if name in positions or not self.buckets:
                return positions.get(name, unknown)
            return len(self.categories) + cells.text_hash(name) % self.buckets

        found = table.map(self.name, find, np.intp)
        table.warn(self.name, found == unknown, "is not in the test data, so it counts as blank.")
        rows = np.flatnonzero(found >= 0)
        features[rows, found[rows]] = 1


Column = Quantity | Categories
