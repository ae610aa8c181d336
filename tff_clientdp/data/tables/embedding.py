"""A text column as a pretrained encoder's vectors, less their mean and at one scale.

No directions are fitted. Principal components of a few hundred test texts would lie close to
single clients' vectors, and the vectors' own variances already put the useful directions first.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.encoder import Encoder
from tff_clientdp.data.tables.features import STEPS, Lookup, on_grid
from tff_clientdp.data.tables.table import Table
from tff_clientdp.privacy.allocation import TEXT_CENTRES
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import FEW_CLIENTS, Sums

# The variance of a column's features, added up. See experiments/text_encoder.py --validation.
TOTAL_VARIANCE = 16
_LEAST_VARIANCE = 0.01
_FINEST_STEPS = 128
_COUNT_WEIGHT = 0.3


@dataclass(frozen=True)
class Embedded:
    """A row's features are (vector − centre / STEPS) × scale. A blank's are 0."""

    name: str
    kind: str
    centre: list[int]
    scale: float

    @classmethod
    def fit(
        cls, name: str, rows: Table, index: ClientIndex, encoder: Encoder, sums: Sums, cost: float
    ) -> Embedded:
        """Each client weighs the same, however many rows it has."""
        codes, texts = _texts(rows, name)
        vectors = np.array(encoder.embed(texts), np.float64)
        is_text = vectors.any(axis=1) & np.array(list(map(bool, texts)))
        marked = np.column_stack([vectors, np.full(len(texts), _COUNT_WEIGHT)]) * is_text[:, None]
        parts, bound = index.shares(codes, len(texts)) @ marked, math.hypot(1, _COUNT_WEIGHT)
        totals, deviation = sums.total(TEXT_CENTRES.name, cost, parts, bound)
        clients = max(totals[-1] / _COUNT_WEIGHT, 3 * deviation / _COUNT_WEIGHT, 1e-9)
        mean = totals[:-1] / clients
        # James and Stein's shrinkage takes the noise's share out of the mean.
        noise = len(mean) * (deviation / clients) ** 2
        centre = _blurred(mean * max(1 - noise / max(mean @ mean, 1e-30), 0), clients)
        # The vectors have length 1.
        variance = 1 - 2 * (centre @ mean) + centre @ centre if noise == 0 else 1 - centre @ centre
        scale = float(f"{math.sqrt(TOTAL_VARIANCE / max(variance, _LEAST_VARIANCE)):.2g}")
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


def _blurred(mean: np.ndarray, holders: float) -> np.ndarray:
    """Rounds to a step that is at least the most by which one client can move a coordinate."""
    if holders < FEW_CLIENTS + 0.5:
        return np.zeros_like(mean)
    steps = min(2 ** int(math.log2(holders / 2)), _FINEST_STEPS)
    return np.rint(mean * steps) / steps
