"""The one door through which anything but training learns of protected clients."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse, special

from tff_clientdp.privacy.secret import Secret

# Costs are shares of an allowance, and their sum may pass it in the last bits.
_ROUNDING = 1 + 1e-12
# However large the budget, a name needs more clients than this.
_FEW_CLIENTS = 4

Key = TypeVar("Key")


class Noised(NamedTuple):
    """Sums, and the deviation of the noise in each."""

    values: np.ndarray
    deviation: float


class Curator:
    """Releases sums over clients with Gaussian noise. It bounds each client's part itself.

    A release's cost is 1/z², for its noise multiplier z. Costs add up, even where each is chosen
    by the releases before it, as long as they keep to an allowance that was fixed first (Smith and
    Thakurta, arXiv 2210.17520). A caller must make each client's row from that client's records
    and from released values alone.

    Attributes:
        costs: What has been spent, by the name of the release.
        deltas: Likewise, the chances that a name of one client alone was published.
    """

    def __init__(self, secret: Secret, purpose: str, allowance: float) -> None:
        self._secret, self._purpose, self.allowance = secret, purpose, allowance
        self._draws = 0
        self.costs: dict[str, float] = {}
        self.deltas: dict[str, float] = {}

    def total(
        self, name: str, cost: float, parts: np.ndarray | sparse.spmatrix, bound: float = 1.0
    ) -> Noised:
        """Adds up one row for each client, cut to the norm `bound`."""
        return self._release(name, cost, _clipped_sum(parts, bound), bound)

    def common(
        self,
        name: str,
        cost: float,
        votes: sparse.spmatrix,
        keys: Sequence[Key],
        most: int,
        delta: float,
    ) -> dict[Key, float]:
        """Returns the keys that many clients vote for, with their totals. Each names a column.

        The keys may come from the records, and must be sorted. That any is returned for which only
        one client votes has a chance of at most `delta`. A client has `most` votes.
        """
        self.deltas[name] = self.deltas.get(name, 0.0) + delta
        sums = _clipped_sum(_largest(sparse.csr_matrix(votes), most), 1.0)
        totals, deviation = self._release(name, cost, sums, 1.0)
        threshold = _FEW_CLIENTS - deviation * special.ndtri(delta / most)
        # A key without a vote is no candidate, or one client could bring any number of them.
        passed = np.flatnonzero((totals > threshold) & (sums > 0))
        return {keys[column]: float(totals[column]) for column in passed}

    def products(
        self,
        name: str,
        cost: float,
        blocks: Iterable[tuple[np.ndarray, np.ndarray]],
        width: int,
        bound: float,
    ) -> Noised:
        """Adds up each client's mean of its rows' outer products. Rows are cut to `bound`.

        A block is some rows, and how many rows the client of each has in all.
        """
        sums = np.zeros((width, width))
        for rows, sizes in blocks:
            rows = _finite(rows)
            rows *= (_scales(np.linalg.norm(rows, axis=1), bound) / np.sqrt(sizes))[:, None]
            sums += rows.T @ rows
        found = self._release(name, cost, sums, bound**2)
        return Noised((found.values + found.values.T) / 2, found.deviation / math.sqrt(2))

    def _release(self, name: str, cost: float, sums: np.ndarray, bound: float) -> Noised:
        if not 0 < cost <= self.allowance * _ROUNDING - sum(self.costs.values()):
            raise RuntimeError(f"Releasing {name} would pass the allowance.")
        self.costs[name] = self.costs.get(name, 0.0) + cost
        self._draws += 1
        uniform = self._secret.uniform(f"{self._purpose} {self._draws}", sums.size)
        deviation = bound / math.sqrt(cost)
        noise = special.ndtri(uniform + 2.0**-53).reshape(sums.shape)
        return Noised(sums + deviation * noise, deviation)


def _clipped_sum(parts: np.ndarray | sparse.spmatrix, bound: float) -> np.ndarray:
    parts = sparse.csr_matrix(parts, dtype=float, copy=True)
    parts.sum_duplicates()
    parts.data = _finite(parts.data)
    norms = np.sqrt(parts.power(2) @ np.ones(parts.shape[1]))
    return parts.T @ _scales(norms, bound)


def _finite(values: np.ndarray) -> np.ndarray:
    """Returns float64 values whose squares can't overflow."""
    return np.nan_to_num(values.astype(float)).clip(-1e100, 1e100)


def _scales(norms: np.ndarray, bound: float) -> np.ndarray:
    return bound / np.maximum(norms, bound)


def _largest(votes: sparse.csr_matrix, most: int) -> sparse.csr_matrix:
    """Keeps each client's `most` largest votes. Among equal ones, the earlier columns stay."""
    cells = votes.tocoo()
    cells.sum_duplicates()
    order = np.lexsort((cells.col, -cells.data, cells.row))
    rows = cells.row[order]
    kept = order[np.arange(len(rows)) - np.searchsorted(rows, rows) < most]
    return sparse.csr_matrix((cells.data[kept], (cells.row[kept], cells.col[kept])), votes.shape)
