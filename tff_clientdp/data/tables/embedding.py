"""A text column as a pretrained encoder's vectors, less their mean and at one scale.

No directions are fitted. Principal components of a few hundred test texts would lie close to
single clients' vectors, and the vectors' own variances already put the useful directions first.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tff_clientdp.data.rarity import MIN_HOLDERS, two_digits
from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.encoder import Encoder
from tff_clientdp.data.tables.features import STEPS, Lookup, on_grid
from tff_clientdp.data.tables.table import Table

# The variance of a column's features, added up. See experiments/text_encoder.py --validation.
TOTAL_VARIANCE = 16
_LEAST_VARIANCE = 0.01
_FINEST_STEPS = 128


@dataclass(frozen=True)
class Embedded:
    """A row's features are (vector − centre / STEPS) × scale. A blank's are 0."""

    name: str
    kind: str
    centre: list[int]
    scale: float

    @classmethod
    def fit(cls, name: str, test: Table, owners: np.ndarray, encoder: Encoder) -> Embedded:
        """Each test client weighs the same, however many rows it has."""
        codes, texts = _texts(test, name)
        vectors = np.array(encoder.embed(texts), np.float64)
        kept = (vectors.any(axis=1) & np.array(list(map(bool, texts))))[codes]
        _, owners, sizes = np.unique(owners[kept], return_inverse=True, return_counts=True)
        weights = np.bincount(codes[kept], 1 / sizes[owners] / max(len(sizes), 1), len(texts))
        centre = _blurred(weights @ vectors, min(len(sizes), np.count_nonzero(weights)))
        variance = weights @ np.square(vectors - centre).sum(axis=1) if kept.any() else 1
        scale = two_digits(math.sqrt(TOTAL_VARIANCE / max(variance, _LEAST_VARIANCE)))
        return cls(name, "text", (centre * STEPS).astype(int).tolist(), scale)

    @property
    def width(self) -> int:
        return len(self.centre)

    def encode(self, table: Table, encoder: Encoder) -> Lookup:
        """Returns the vectors as they are before they are centred and scaled."""
        codes, texts = _texts(table, self.name)
        centre = np.array(self.centre, np.float32) / STEPS
        vectors = np.empty((len(texts), self.width), np.float32)
        for row, text, vector in zip(vectors, texts, encoder.embed(texts), strict=True):
            row[:] = on_grid(vector) if text and vector.any() else centre
        return Lookup(codes, sparse.csr_matrix(vectors))


def _texts(table: Table, name: str) -> tuple[np.ndarray, list[str]]:
    codes, distinct = table.distinct(name)
    return codes, list(map(cells.as_text, distinct))


def _blurred(mean: np.ndarray, holders: int) -> np.ndarray:
    """Rounds to a step that is at least the most by which one client can move a coordinate."""
    if holders < MIN_HOLDERS:
        return np.zeros_like(mean)
    steps = min(2 ** int(math.log2(holders / 2)), _FINEST_STEPS)
    return np.rint(mean * steps) / steps
