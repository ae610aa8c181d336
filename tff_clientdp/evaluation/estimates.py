"""Means over clients' examples, from sums, with intervals for both the sampling and the noise."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tff_clientdp.privacy.statistics import ClientIndex, bins_of, bound_for, octaves
from tff_clientdp.privacy.sums import Sums

SCORES = "the scores"
_NORMAL_95 = 1.96
# The share of a mean's cost that pays for its variance, and for counting the clients that it cut.
_FOR_VARIANCE, _CUT_WEIGHT = 0.15, 0.5
# The square of a normal error has its ninth decile at 5.9 medians, and seldom passes 3 of those.
_LONG_TAIL, _PAST_DECILE = 12, 3
_RANK_BINS = 14


class Estimate(NamedTuple):
    """A mean, and the variances of its sampling and of its noise.

    Attributes:
        is_capped: Whether clipping clearly changed it, so that it isn't the mean that was meant.
    """

    value: float
    sampling: float
    noise: float
    is_capped: bool = False

    def interval(self, low: float = -math.inf, high: float = math.inf) -> list[float]:
        """Returns the value and the ends of its 95% interval, within what is possible."""
        reach = _NORMAL_95 * math.sqrt(self.sampling + self.noise)
        return np.clip([self.value, self.value - reach, self.value + reach], low, high).tolist()

    def plus(self, other: Estimate) -> Estimate:
        value, sampling, noise, capped = np.add(self, other).tolist()
        return Estimate(value, sampling, noise, bool(capped))


class Means:
    """Means over units: examples, tokens, or the examples of one class.

    A client weighs its units over `cap`, but at most 1. Making one pays `cost` for all the weight.

    Args:
        units: How many each example has.
    """

    def __init__(
        self, sums: Sums, cost: float, index: ClientIndex, units: np.ndarray, cap: float
    ) -> None:
        self._sums, self._index, self._units = sums, index, index.totals(units)
        cap = self._units.max(initial=1) if sums.is_exact else cap
        self._divisors = np.maximum(self._units, cap)
        self._weights = self._units / self._divisors
        found = sums.total(SCORES, cost, self._weights[:, None])
        self._weight_noise = found.deviation
        self.weight = float(max(found.values[0], found.deviation, 1e-300))

    def of(self, cost: float, values: np.ndarray, low: float, high: float) -> Estimate:
        """Takes each example's sum over its units. A client's own mean should lie in the range."""
        middle, half = (low + high) / 2, (high - low) / 2
        own = np.nan_to_num(self._own(values), nan=high)
        parts = (own - middle * self._weights)[:, None]
        total, deviation = self._sums.total(SCORES, (1 - _FOR_VARIANCE) * cost, parts, half)
        offset = total[0] / self.weight
        farthest = half + min(abs(offset), half)
        squares = np.minimum(np.abs(parts[:, 0] - offset * self._weights), 1e100) ** 2 / farthest**2
        if not self._sums.is_exact:
            squares = np.minimum(squares, 1)
        parts = np.column_stack([squares, _CUT_WEIGHT * (np.abs(parts) > half * (1 + 1e-9))])
        bound = math.hypot(1, _CUT_WEIGHT)
        (spread, cut), doubt = self._sums.total(SCORES, _FOR_VARIANCE * cost, parts, bound)
        noise = deviation**2 + (offset * self._weight_noise) ** 2
        return Estimate(
            middle + offset,
            max(spread, doubt / 2) * farthest**2 / self.weight**2,
            # A ratio is no longer near normal once its denominator is in doubt.
            noise / self.weight**2 if self.weight > 4 * self._weight_noise else math.inf,
            bool(doubt and cut > 3 * doubt and cut > 0.01 * _CUT_WEIGHT * self.weight),
        )

    def of_rows(self, cost: float, rows: sparse.csr_matrix) -> tuple[np.ndarray, float]:
        """Returns the mean of a vector for each example, of any size, and its noise's deviation."""
        parts = sparse.csr_matrix(self._index.means(rows).multiply(self._weights[:, None]))
        norms = np.sqrt(parts.power(2) @ np.ones(parts.shape[1]))
        bound = 2 * bound_for(octaves(self._sums, SCORES, cost / 4, norms, 1, 12), cost)
        total, deviation = self._sums.total(SCORES, cost * 3 / 4, parts, bound)
        return total / self.weight, deviation / self.weight

    def reach(
        self, cost: float, values: np.ndarray, guess: float, octaves_around: int = 7
    ) -> tuple[float, bool]:
        """Returns a size that few clients' own means pass, and whether those have a long tail."""
        sizes = np.abs(self._own(values) / np.maximum(self._weights, 1e-300))[self._units > 0]
        spread = octaves(self._sums, SCORES, cost, np.nan_to_num(sizes), guess, octaves_around)
        median, decile = 2 ** spread.quantile(np.array([0.5, 0.9]))
        is_long = bool(decile > _LONG_TAIL * median and not self._sums.is_exact)
        return max(_PAST_DECILE * decile, bound_for(spread, cost)), is_long

    def ranks(self, cost: float, scores: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns, for each score, the share of these units with a lower one, and its noise.

        The scores should be log odds around 0. Ties count half.
        """
        if self._sums.is_exact:
            distinct, codes = np.unique(scores, return_inverse=True)
            masses = np.bincount(codes, units, len(distinct))
            return (np.cumsum(masses) - masses / 2)[codes] / max(masses.sum(), 1e-300), 0.0
        sizes = np.abs(self._index.means(scores))
        scale = 2 ** octaves(self._sums, SCORES, cost / 4, sizes, 0.25, reach=5).quantile(0.5)
        bent, edges = np.arcsinh(scores / scale), np.linspace(-2.1, 2.1, _RANK_BINS + 1)
        flags = np.eye(_RANK_BINS)[bins_of(bent, edges)] * units[:, None]
        parts = self._index.means(flags) * (self._index.sizes / self._divisors)[:, None]
        masses, deviation = self._sums.total(SCORES, cost * 3 / 4, parts)
        # The weight is known better than the sum of the bins, whose error is shared out.
        below = np.cumsum([0, *masses + (self.weight - masses.sum()) / _RANK_BINS]) / self.weight
        shares = np.maximum.accumulate(below.clip(0, 1))
        # The outer bins have no end, so a score far out nears 0 or 1.
        edges[[0, -1]] *= 1.4
        return np.interp(bent, edges, shares), _RANK_BINS / 12 * (deviation / self.weight) ** 2

    def _own(self, values: np.ndarray) -> np.ndarray:
        """Returns each client's mean, times its weight."""
        return self._index.totals(values) / self._divisors
