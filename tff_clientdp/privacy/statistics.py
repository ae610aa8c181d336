"""Tools for building statistics from sums: rows grouped by client, histograms, and bounds."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tff_clientdp.privacy.sums import Noised, Parts, Sums

# A sum's bound cuts about this many clients for each client's worth of its noise.
_CUT_PER_NOISE = 2
# How far the large clients' mean may lie from the others', and their share that goes unseen.
_HOW_UNLIKE, _UNSEEN_SHARE = 0.2, 0.1
_CLIENTS_AT_ONCE = 2**16


class ClientIndex:
    """Turns values of rows into values of clients. Each depends on that client's rows alone.

    Attributes:
        owners: Each row's client, numbered from 0.
        sizes: Each client's number of rows. None has 0.
    """

    def __init__(self, owners: np.ndarray) -> None:
        _, self.owners, self.sizes = np.unique(owners, return_inverse=True, return_counts=True)

    def __len__(self) -> int:
        return len(self.sizes)

    def totals(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, values, len(self))

    def means(self, values: Parts, cap: float = 1.0) -> Any:
        """Returns each client's mean. That of one with under `cap` rows shrinks in proportion."""
        rows, weights = len(self.owners), 1 / np.maximum(self.sizes, cap)[self.owners]
        shape = len(self), rows
        return sparse.csr_matrix((weights, (self.owners, np.arange(rows))), shape) @ values

    def shares(self, codes: np.ndarray, width: int, cap: float = 1.0) -> sparse.csr_matrix:
        """Returns the share of each client's rows that has each code. A negative code is none."""
        rows = np.flatnonzero(codes >= 0)
        flags = sparse.csr_matrix((np.ones(len(rows)), (rows, codes[rows])), (len(codes), width))
        return self.means(flags, cap)

    def ranks(self) -> np.ndarray:
        """Returns each row's number among its client's rows."""
        order, ranks = np.argsort(self.owners, kind="stable"), np.empty(len(self.owners), int)
        starts = self.sizes.cumsum() - self.sizes
        ranks[order] = np.arange(len(order)) - starts.repeat(self.sizes)
        return ranks


class Histogram(NamedTuple):
    """Mass that lies evenly within each bin. It is made of released values."""

    edges: np.ndarray
    masses: np.ndarray

    def quantile(self, shares: np.ndarray | float) -> np.ndarray:
        held = np.flatnonzero(self.masses > 0)
        ends = np.cumsum(self.masses[held])
        wanted = np.multiply(shares, ends[-1])
        bins = np.searchsorted(ends, wanted).clip(max=len(held) - 1)
        rest = (ends[bins] - wanted) / self.masses[held[bins]]
        return self.edges[held[bins] + 1] - rest * np.diff(self.edges)[held[bins]]

    def sample(self) -> np.ndarray:
        """Returns evenly spaced quantiles, which stand for the values."""
        return self.quantile((np.arange(2000) + 0.5) / 2000)


def bins_of(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The outer bins take whatever lies beyond them. NaN gets -1."""
    return np.where(np.isnan(values), -1, np.searchsorted(edges[1:-1], values, "right"))


def poll(
    sums: Sums,
    name: str,
    cost: float,
    votes: Mapping[str, sparse.spmatrix],
    weights: Mapping[str, float] | None = None,
) -> dict[str, Noised]:
    """Asks for several columns' histograms at once. A client's votes are bounded all together.

    A column's share of the cost follows its weight, which is 1 unless it is given.
    """
    shares = np.array([(weights or {}).get(column, 1.0) for column in votes])
    scales = np.sqrt(shares / shares.sum())
    columns = list(map(sparse.csr_matrix, votes.values()))

    def joined(start: int) -> sparse.csr_matrix:
        own = (each[start : start + _CLIENTS_AT_ONCE] for each in columns)
        return sparse.hstack([s * each for s, each in zip(scales, own, strict=True)], "csr")

    starts = range(0, columns[0].shape[0] or 1, _CLIENTS_AT_ONCE)
    values, deviation = sums.total(name, cost, map(joined, starts))
    parts = np.split(values, np.cumsum([each.shape[1] for each in votes.values()]))
    # Rounding keeps the order of the clients from breaking ties.
    return {
        column: Noised((part / scale).round(8), deviation / scale)
        for column, part, scale in zip(votes, parts, scales, strict=False)
    }


def octaves(
    sums: Sums,
    name: str,
    cost: float,
    sizes: np.ndarray,
    guess: float,
    span: int = 6,
    fallback: float | None = None,
) -> Histogram:
    """Returns how one size for each client is spread, in log₂, within `span` of the guess."""
    edges = math.log2(guess) + np.arange(-span - 0.5, span + 1)
    codes = bins_of(np.log2(np.fmax(sizes, 1e-300)), edges)
    found = sums.total(name, cost, sparse.identity(len(edges) - 1, format="csr")[codes])
    around = math.log2(fallback or guess) + np.array([-1.0, 1.0])
    return _bulk(found, edges) or Histogram(around, np.ones(1))


def bound_for(spread: Histogram, cost: float) -> float:
    """Returns the bound at which the bias and the noise of a sum of this cost are about even."""
    cut = _CUT_PER_NOISE / math.sqrt(cost) / spread.masses.sum()
    return float(2 ** spread.quantile(max(1 - cut, 0.5)))


def learn_cap(sums: Sums, name: str, cost: float, sizes: np.ndarray, used_at: float) -> float:
    """Returns the most examples that a client weighs as, in sums of the cost `used_at`.

    A low cap leaves out the large clients' further examples, and a high one drowns all in noise.
    """
    if sums.is_exact:
        return float(sizes.max(initial=1))
    # Where the noise hides the sizes, a low cap is the smaller risk.
    spread = octaves(sums, name, cost, sizes, 64, fallback=4)
    seen, clients = 2 ** spread.sample(), spread.masses.sum()
    caps = np.geomspace(max(seen.mean(), 1), 2 * max(seen.max(), 1), 30)
    weights = np.minimum(seen / caps[:, None], 1).mean(axis=1)
    # A few clients too many for the histogram to show may still be very large.
    left_out = 1 - weights * caps / seen.mean() + _UNSEEN_SHARE * seen.mean() / caps
    errors = np.hypot(_HOW_UNLIKE * left_out, 1 / (math.sqrt(used_at) * clients * weights))
    return float(caps[errors.argmin()])


def _bulk(found: Noised, edges: np.ndarray) -> Histogram | None:
    """Keeps the stretch of bins around the peak, and any other that stands out from the noise."""
    smooth = np.convolve(found.values, [0.5, 1, 0.5], "same") / math.sqrt(1.5)
    peak = int(smooth.argmax())
    if max(smooth[peak], found.values[peak]) < 2.5 * found.deviation:
        return None
    # A stray bin far out would set a bound, so each step away from the peak needs more.
    needed = found.deviation * np.minimum(0.6 * np.abs(np.arange(len(smooth)) - peak) + 0.4, 2.2)
    stretches = np.cumsum(smooth < needed)
    is_kept = (stretches == stretches[peak]) & (smooth >= needed) & (found.values > needed)
    # The clients with a rare outcome may lie well apart from the rest.
    is_kept |= found.values > 4 * found.deviation
    masses = np.where(is_kept, found.values, 0)
    return Histogram(edges, masses) if masses.any() else None
