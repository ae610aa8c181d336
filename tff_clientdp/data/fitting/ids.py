"""Tells a column of item ids from ages and counts, which are whole numbers that repeat too."""

from collections.abc import Iterable

import numpy as np

_MIN_VALUES = 50
_BINS = 20
_STANDARD_ERRORS = 4
_MAX_CLASSES = 32
_ROUNDING = 1e-12


def are_ids(values: np.ndarray, labels: np.ndarray, owners: np.ndarray) -> bool:
    """Whether clients who share a whole number agree on the label, beyond the number's trend.

    `labels` are class numbers or float targets, and `owners` the rows' client numbers.
    """
    known = ~np.isnan(values)
    values, labels, owners = values[known], labels[known], owners[known]
    if (values % 1).any():
        return False
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) < _MIN_VALUES:
        return False
    edges = np.unique(np.quantile(values, np.linspace(0, 1, _BINS + 1)))
    bins = np.searchsorted(edges[1:-1], values)
    # A holding is one client's rows of one value.
    holdings, holding = np.unique(np.int64(owners) * len(distinct) + codes, return_inverse=True)
    held_values = holdings % len(distinct)
    holders = np.bincount(held_values)
    pairs = max(int(holders @ (holders - 1)), 1)
    squares = products = trend_variance = 0.0
    for outcome in _outcomes(labels):
        trend = _means(outcome, bins)[bins]
        effects = _means(outcome - trend, holding)
        squares += np.sum(effects**2)
        products += np.sum(np.bincount(held_values, effects) ** 2)
        trend_variance += trend.var(ddof=1)
    covariance = (products - squares) / pairs
    standard_error = squares / len(holdings) / np.sqrt(pairs / 2)
    return bool(covariance > max(_STANDARD_ERRORS * standard_error, trend_variance, _ROUNDING))


def _outcomes(labels: np.ndarray) -> Iterable[np.ndarray]:
    if labels.dtype.kind == "f":
        return [labels]
    commonest = np.argsort(-np.bincount(labels), kind="stable")[:_MAX_CLASSES]
    return (labels == label for label in commonest)


def _means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups, values) / np.maximum(np.bincount(groups), 1)
