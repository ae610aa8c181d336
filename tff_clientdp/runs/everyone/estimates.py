"""Noised means over the held-out clients, with intervals for both the sampling and the noise."""

import math
from typing import NamedTuple

import numpy as np

from tff_clientdp.privacy.curator import Curator, Noised
from tff_clientdp.runs.everyone.books import SCORES
from tff_clientdp.runs.everyone.histograms import learn_bound
from tff_clientdp.runs.everyone.holdings import Holdings

NORMAL_95 = 1.96
# The weight of a value's square, beside the value's own.
_FOR_SQUARES = 0.5
_FOR_WEIGHT = 0.08


class Estimate(NamedTuple):
    """A value, and its 95% interval."""

    value: float
    low: float
    high: float


class Means:
    """Means over rows, where a client weighs its rows over `cap`, but at most 1.

    Each release takes a `share` of the curator's allowance. Making one pays for the total weight.
    """

    def __init__(self, curator: Curator, holdings: Holdings, cap: float) -> None:
        self._curator, self._holdings, self._cap = curator, holdings, cap
        self._cost = (1 - _FOR_WEIGHT) * curator.allowance
        self._weights = np.minimum(holdings.sizes / cap, 1)
        found = curator.total(SCORES, _FOR_WEIGHT * curator.allowance, self._weights[:, None])
        self._weight, self._weight_noise = max(found.values[0], found.deviation), found.deviation

    def reach(self, share: float, values: np.ndarray, guess: float) -> float:
        """Returns a size that few clients' own means pass."""
        sizes = np.abs(self._holdings.means(values))
        return learn_bound(self._curator, SCORES, share * self._cost, sizes, guess)

    def of(self, share: float, values: np.ndarray, low: float, high: float) -> Estimate:
        """Each client's own mean is first cut to lie between `low` and `high`."""
        middle, half = (low + high) / 2, (high - low) / 2
        own = ((self._holdings.means(np.nan_to_num(values, nan=high)) - middle) / half).clip(-1, 1)
        parts = self._weights[:, None] * np.column_stack([own, _FOR_SQUARES * (2 * own**2 - 1)])
        bound = math.hypot(1, _FOR_SQUARES)
        sums, deviation = self._curator.total(SCORES, share * self._cost, parts, bound)
        mean = float(np.clip(sums[0] / self._weight, -1, 1))
        # An upper estimate, as no weight is above 1.
        squares = min(((sums[1] + deviation) / _FOR_SQUARES / self._weight + 1) / 2, 1)
        sampling = max(squares - mean**2, 0) / self._weight
        noise = (deviation**2 + (mean * self._weight_noise) ** 2) / self._weight**2
        is_clear = self._weight > 3 * self._weight_noise
        reach = NORMAL_95 * math.sqrt(sampling + noise) if is_clear else 2
        ends = np.clip([mean, mean - reach, mean + reach], -1, 1)
        return Estimate(*(middle + half * ends).tolist())

    def by_bin(
        self, share: float, bins: np.ndarray, count: int, values: np.ndarray, bound: float = 1
    ) -> Noised:
        """Returns bin × column sums of `values`, whose rows should have norms within `bound`."""
        flags, width = bins[:, None] == np.arange(count), count * values.shape[1]
        spread = (flags[:, :, None] * values[:, None, :]).reshape(len(bins), width)
        parts = self._holdings.means(spread, self._cap)
        found = self._curator.total(SCORES, share * self._cost, parts, bound)
        return Noised(found.values.reshape(count, -1), found.deviation)
