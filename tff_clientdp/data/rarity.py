"""Finds what too few of the test data's clients hold for it to be shared."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from tff_clientdp.data.clients import Examples
from tff_clientdp.data.labels import Labels
from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.columns import Quantity
from tff_clientdp.data.tables.format_1 import Categories, OneHotEncoding

MIN_HOLDERS = 5


class Holders:
    """Counts test clients, taking ids that look alike as one. `public` columns hide nothing."""

    def __init__(self, test: Examples, public: Collection[str]) -> None:
        self.test, self.public = test.rows, public
        self.owners = _as_categories(test.ids)[1][test.owners]

    def _rare_categories(self, column: str) -> set[str]:
        if column in self.public:
            return set()
        codes, distinct = self.test.distinct(column)
        names, merged = _as_categories(distinct)
        return set(names[_holders(merged[codes], self.owners) < MIN_HOLDERS]) - {""}

    def is_rare(self, rows: np.ndarray) -> bool:
        return 0 < len(np.unique(self.owners[rows])) < MIN_HOLDERS

    def blur(self, column: Quantity, values: np.ndarray | None = None) -> Quantity:
        """Rounds a mean and a scale from which a few clients' numbers could be worked out."""
        values = column.read(self.test) if values is None else values
        known = ~np.isnan(values)
        if column.name in self.public or not known.any():
            return column
        codes, owners = np.unique(values[known], return_inverse=True)[1], self.owners[known]
        unusual = owners[codes != _holders(codes, owners).argmax()]
        if len(np.unique(unusual if len(unusual) else owners)) >= MIN_HOLDERS:
            return column
        # A scale under the mean's last digit would push the features far from 0.
        scale = max(column.scale, abs(two_digits(column.mean)) / 100)
        return replace(column, mean=two_digits(column.mean), scale=two_digits(scale))

    def shareable_encoding(self, encoding: OneHotEncoding) -> OneHotEncoding:
        """Later versions never list what is rare."""
        columns: list[Quantity | Categories] = [
            replace(column, categories=self._masked(column.name, column.categories))
            if isinstance(column, Categories)
            else self.blur(column)
            for column in encoding.columns
        ]
        return OneHotEncoding(columns)

    def shareable_labels(self, labels: Labels) -> Labels:
        if labels.target:
            return replace(labels, target=self.blur(labels.target))
        return replace(labels, classes=tuple(self._masked(labels.column, labels.classes or ())))

    def _masked(self, column: str, names: Collection[str]) -> list[str]:
        rare = self._rare_categories(column)
        # Categories are in lower case, so no cell is ever taken for a placeholder.
        return [
            f"Withheld {position}" if rare & {name, cells.category(name)} else name
            for position, name in enumerate(names)
        ]


def _as_categories(values: Iterable[object]) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(np.array(list(map(cells.category, values)), object), return_inverse=True)


def _holders(codes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Returns how many clients hold each code."""
    clients = int(owners.max()) + 1
    return np.bincount(np.unique(codes.astype(np.int64) * clients + owners) // clients)


def two_digits(number: float) -> float:
    return float(f"{number:.2g}")
