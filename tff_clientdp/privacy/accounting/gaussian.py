"""The exact privacy of Gaussian releases without sampling (Balle and Wang, arXiv 1805.06530)."""

import math

import numpy as np
from scipy import special

from tff_clientdp.privacy.accounting.events import Events

_MOST_SEPARATION = 1e4


def epsilon(events: Events, delta: float) -> float:
    return float(epsilon_between(_separations(events)[-1], delta))


def delta(events: Events, epsilon: float) -> float:
    separation = min(_separations(events)[-1], _MOST_SEPARATION)
    return min(max(float(_delta(separation, epsilon)), math.ulp(0)), 1.0)


def epsilon_by_round(events: Events, delta: float) -> np.ndarray:
    distinct, places = np.unique(_separations(events), return_inverse=True)
    return epsilon_between(distinct, delta)[places]


def epsilon_between(separation: np.ndarray | float, delta: float) -> np.ndarray:
    """Returns the ε between two normal laws that lie `separation` deviations apart.

    >>> float(epsilon_between(1.0, 1e-5))
    4.377...
    """
    apart = np.clip(separation, 1e-9, _MOST_SEPARATION)
    low, high = np.zeros_like(apart), apart * (apart / 2 + 40)
    # Bisection that keeps the upper end, so the result is always a bound.
    for _ in range(45):
        middle = (low + high) / 2
        holds = _delta(apart, middle) <= delta
        low, high = np.where(holds, low, middle), np.where(holds, middle, high)
    return np.where(apart < _MOST_SEPARATION, np.where(_delta(apart, 0.0) > delta, high, 0), np.inf)


def _delta(separation: np.ndarray | float, epsilon: np.ndarray | float) -> np.ndarray:
    upper, lower = (special.log_ndtr(s * separation - epsilon / separation) for s in (0.5, -0.5))
    return -np.exp(upper) * np.expm1(np.minimum(epsilon + lower - upper, 0))


def _separations(events: Events) -> np.ndarray:
    noises = np.maximum([kind.noise_multiplier for kind in events.kinds], 1e-100)
    return np.sqrt(np.cumsum(events.charges / noises[events.by_round] ** 2))
