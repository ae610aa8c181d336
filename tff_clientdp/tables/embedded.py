"""A column of texts or photos as a pretrained encoder's vectors, less their mean and at one scale.

No directions are fitted. Principal components of a few hundred test examples would lie close to
single clients' vectors, and the vectors' own variances already put the useful directions first.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import FEW_CLIENTS, TEXT_CENTRES, Sums
from tff_clientdp.tables.features import STEPS, Lookup, on_grid
from tff_clientdp.tables.pretrained.encoders import NO_PHOTO, Encoder
from tff_clientdp.tables.table import Table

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
        codes, vectors = encoder.of_column(rows, name)
        marked = np.column_stack([vectors, _COUNT_WEIGHT * vectors.any(axis=1)])
        parts, bound = index.shares(codes, len(vectors)) @ marked, math.hypot(1, _COUNT_WEIGHT)
        totals, deviation = sums.total(TEXT_CENTRES.name, cost, parts, bound)
        clients = max(totals[-1] / _COUNT_WEIGHT, 3 * deviation / _COUNT_WEIGHT, 1e-9)
        mean = totals[:-1] / clients
        # James and Stein's shrinkage takes the noise's share out of the mean.
        noise = len(mean) * (deviation / clients) ** 2
        centre = _blurred(mean * max(1 - noise / max(mean @ mean, 1e-30), 0), clients)
        # The vectors have length 1.
        variance = 1 - 2 * (centre @ mean) + centre @ centre if noise == 0 else 1 - centre @ centre
        scale = float(f"{math.sqrt(TOTAL_VARIANCE / max(variance, _LEAST_VARIANCE)):.2g}")
        return cls(name, encoder.kind, (centre * STEPS).astype(int).tolist(), scale)

    @property
    def width(self) -> int:
        return len(self.centre)

    def encode(self, table: Table, encoder: Encoder) -> Lookup:
        """Returns the vectors as they are before they are centred and scaled."""
        codes, vectors = encoder.of_column(table, self.name)
        is_there = vectors.any(axis=1)
        if self.kind == "image":
            table.warn(self.name, ~is_there[codes], NO_PHOTO)
        centre = np.array(self.centre, np.float32) / STEPS
        return Lookup(
            codes, sparse.csr_matrix(np.where(is_there[:, None], on_grid(vectors), centre))
        )


def _blurred(mean: np.ndarray, holders: float) -> np.ndarray:
    """Rounds to a step that is at least the most by which one client can move a coordinate."""
    if holders < FEW_CLIENTS + 0.5:
        return np.zeros_like(mean)
    steps = min(2 ** int(math.log2(holders / 2)), _FINEST_STEPS)
    return np.rint(mean * steps) / steps
