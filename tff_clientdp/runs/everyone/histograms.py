"""Noised histograms, and the bounds that they give for sums whose size nobody knows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tff_clientdp.privacy.curator import Curator, Noised

# A sum's bound cuts about this many clients for each client's worth of its noise.
_CUT_PER_NOISE = 2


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
    curator: Curator,
    name: str,
    cost: float,
    votes: Mapping[str, sparse.spmatrix],
    weights: Mapping[str, float],
) -> dict[str, Noised]:
    """Releases several columns' histograms at once. A client's votes are bounded all together."""
    scales = scales_for(list(votes), weights)
    joined = sparse.hstack([s * each for s, each in zip(scales, votes.values(), strict=True)])
    values, deviation = curator.total(name, cost, joined)
    parts = np.split(values, np.cumsum([each.shape[1] for each in votes.values()]))
    return {
        column: Noised(part / scale, deviation / scale)
        for column, part, scale in zip(votes, parts, scales, strict=False)
    }


def scales_for(columns: list[str], weights: Mapping[str, float]) -> np.ndarray:
    """Returns factors whose squares add up to 1. A column's weight is 1 unless it is given."""
    shares = np.array([weights.get(column, 1.0) for column in columns])
    return np.sqrt(shares / shares.sum())


def bulk(found: Noised, edges: np.ndarray) -> Histogram | None:
    """Keeps the stretch of bins around the peak, and any other that stands out from the noise."""
    smooth = np.convolve(found.values, [0.5, 1, 0.5], "same") / math.sqrt(1.5)
    peak = int(smooth.argmax())
    if max(smooth[peak], found.values[peak]) < 2.5 * found.deviation:
        return None
    stretches = np.cumsum(smooth < found.deviation)
    is_kept = (stretches == stretches[peak]) & (smooth >= found.deviation)
    # The clients with a rare outcome may lie well apart from the rest.
    is_kept |= found.values > 3.5 * found.deviation
    masses = np.where(is_kept & (found.values > found.deviation), found.values, 0)
    return Histogram(edges, masses) if masses.any() else None


def octaves(
    curator: Curator, name: str, cost: float, sizes: np.ndarray, guess: float, reach: int = 6
) -> Histogram:
    """Returns how one size for each client is spread, in log₂. It falls back on the guess."""
    edges = math.log2(guess) + np.arange(-reach - 0.5, reach + 1)
    codes = bins_of(np.log2(np.fmax(sizes, 1e-300)), edges)
    found = curator.total(name, cost, sparse.identity(len(edges) - 1, format="csr")[codes])
    fallback = Histogram(math.log2(guess) + np.array([-1.0, 1.0]), np.ones(1))
    return bulk(found, edges) or fallback


def bound_for(spread: Histogram, cost: float, width: int = 1) -> float:
    """Returns the bound at which a sum's bias and its noise are about even."""
    cut = _CUT_PER_NOISE * math.sqrt(width / cost) / spread.masses.sum()
    return float(2 ** spread.quantile(max(1 - cut, 0.5)))


def learn_bound(curator: Curator, name: str, cost: float, sizes: np.ndarray, guess: float) -> float:
    """Returns a size that only about as many clients pass as the noise could hide."""
    return bound_for(octaves(curator, name, cost, sizes, guess), cost)
