"""The report's curves, from noised counts in bins whose edges no client can move.

A curve is its x, its y, and the two ends of a 95% interval for y.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from tff_clientdp.privacy.curator import Noised
from tff_clientdp.runs.everyone.estimates import Estimate, Means
from tff_clientdp.runs.everyone.histograms import bins_of

# Around the constant guess: in log odds, or in deviations of the label.
_ODDS = np.array([-np.inf, -2, -1, -0.4, 0, 0.4, 1, 2, np.inf])
_VALUES = np.array([-3, -1, -0.5, -0.2, 0, 0.2, 0.5, 1, 3])
_RESIDUALS = np.linspace(-3, 3, 16)
# A point needs this many deviations of its count's noise.
_CLEAR = 5
_REDRAWS = 400


def of_chances(
    means: Means, share: float, chances: np.ndarray, happened: np.ndarray, usual: float
) -> tuple[dict[str, Any], Estimate]:
    """Returns the calibration and the ROC curve, and the area under that."""
    edges = special.expit(special.logit(usual) + _ODDS)
    bins, widths = bins_of(np.nan_to_num(chances), edges), np.diff(edges)
    within = (chances - edges[bins]) / np.maximum(widths[bins], 1e-300) - 0.5
    values = np.column_stack([~happened, happened, within])
    sums, deviation = means.by_bin(share, bins, len(widths), values, math.hypot(1, 0.5))
    counts, totals = Noised(sums[:, :2], deviation), sums[:, :2].sum(axis=1)
    shown = totals > _CLEAR * deviation
    places = edges[:-1] + widths * (_ratio(sums[:, 2], totals) + 0.5).clip(0, 1)
    observed = _with_interval(counts, lambda c: _ratio(c[:, 1], c.sum(axis=1)).clip(0, 1))
    roc = np.vstack([_roc(counts.values)[0], _with_interval(counts, lambda c: _roc(c)[1])])
    curves = {
        "calibration": np.vstack([places, observed])[:, shown],
        "roc": np.maximum.accumulate(roc.clip(0, 1), axis=1),
    }
    return curves, Estimate(*_with_interval(counts, _area).tolist())


def of_values(
    means: Means, share: float, values: np.ndarray, labels: np.ndarray, centre: float
) -> dict[str, np.ndarray]:
    """Returns the calibration and the residuals, in deviations of the label."""
    reach, ones = _VALUES[-1], np.ones((len(values), 1))
    both = (np.nan_to_num(np.column_stack([values, labels])) - centre).clip(-reach, reach) / reach
    bins = bins_of(reach * both[:, 0], _VALUES)
    found = means.by_bin(share * 0.75, bins, len(_VALUES) - 1, np.hstack([ones, both]), 1.5)
    shown = found.values[:, 0] > _CLEAR * found.deviation
    # A label's sum varies with the sample by about a third of its count's deviation.
    sampling = found.values[:, :1].clip(0) * [0, 0, 1 / reach**2]
    observed = _with_interval(found, lambda sums: _ratio(sums[:, 2], sums[:, 0]), sampling)
    calibration = np.vstack([_ratio(found.values[:, 1], found.values[:, 0]), observed])
    bins = bins_of(np.nan_to_num(labels - values), _RESIDUALS)
    counts = means.by_bin(share * 0.25, bins, len(_RESIDUALS) - 1, ones)
    shares = _with_interval(counts, lambda c: _ratio(c[:, 0], c.sum()).clip(0, 1))
    return {
        "calibration": centre + reach * calibration[:, shown].clip(-1, 1),
        "residuals": np.vstack([(_RESIDUALS[:-1] + _RESIDUALS[1:]) / 2, shares]),
    }


def _with_interval(
    found: Noised, figure: Callable[[np.ndarray], Any], sampling: np.ndarray | None = None
) -> np.ndarray:
    """Redraws the noise and the sampling around released sums, which by default are counts."""
    variances = found.deviation**2 + (found.values.clip(0) if sampling is None else sampling)
    draws = np.random.default_rng(0).normal(size=(_REDRAWS, *found.values.shape))
    figures = [figure(found.values + np.sqrt(variances) * draw) for draw in draws]
    return np.array([figure(found.values), *np.quantile(figures, [0.025, 0.975], axis=0)])


def _ratio(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return sums / np.maximum(counts, 1e-9)


def _roc(counts: np.ndarray) -> np.ndarray:
    sums = np.pad(counts[::-1].cumsum(axis=0), [(1, 0), (0, 0)])
    return _ratio(sums, sums[-1]).T


def _area(counts: np.ndarray) -> float:
    false_alarms, hits = _roc(counts)
    return float(np.clip(np.diff(false_alarms) @ (hits[1:] + hits[:-1]) / 2, 0, 1))
