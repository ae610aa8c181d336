"""Reads and scales a column of numbers or dates. Each row's value depends on that row alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.table import Table

MAX_DEVIATIONS = 100
MAX_MAGNITUDE = 1e100
READERS = {"number": cells.read_number, "date": cells.read_date}
# Format 1 took these for categories, so a cell that doesn't fit must not stop a run.
FORGIVING_READERS: dict[str, Callable[[object, str | None], float]] = {
    "measure": cells.read_measure,
    "moment": cells.read_moment,
    "time": cells.read_time,
}
_REMEDIES = {
    "number": "Correct it, leave it blank if it is missing, or state the decimal mark (decimal)",
    "date": "Correct it, leave it blank if it is missing, or state the date order (date_order)",
}


@dataclass(frozen=True)
class Quantity:
    """A column of numbers or dates.

    Attributes:
        kind: The name of its reader. A measure's unit follows, as in "measure:kg".
        notation: Its decimal mark or date order, if known.
    """

    name: str
    kind: str
    notation: str | None
    mean: float = 0.0
    scale: float = 1.0
    flags_missing: bool = False

    def read(self, table: Table) -> np.ndarray:
        """Returns the column as float64, with NaN where it is missing."""
        kind, _, unit = self.kind.partition(":")
        values = table.numbers(self.name, (READERS | FORGIVING_READERS)[kind], self.notation)
        unreadable = np.abs(values) > MAX_MAGNITUDE
        if kind in READERS:
            table.refuse(self.name, unreadable, self._unreadable(kind))
            return values
        if unit:
            unreadable |= table.map(self.name, lambda c: cells.unit_of(c) not in ("", unit), bool)
        problem = f"is not a {kind}{unit and f' in {unit}'}, and counts as missing."
        table.warn(self.name, unreadable, problem)
        return np.where(unreadable, math.nan, values)

    def standardize(self, table: Table, values: np.ndarray) -> np.ndarray:
        scaled = (values - self.mean) / self.scale
        table.warn(
            self.name,
            np.abs(scaled) > MAX_DEVIATIONS,
            f"is over {MAX_DEVIATIONS} deviations from the column's mean, and is cut.",
        )
        return scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def find_missing(self, table: Table, values: np.ndarray) -> np.ndarray:
        missing = np.isnan(values)
        table.warn(self.name, missing, "is a missing value, and takes the column's mean.")
        return missing

    def _unreadable(self, kind: str) -> str:
        style = f" in the notation {self.notation!r}" if self.notation else " with one reading"
        return (
            f"is not a finite {kind}{style}. {_REMEDIES[kind]}. If the column holds "
            "categories, list it among the categorical columns."
        )
