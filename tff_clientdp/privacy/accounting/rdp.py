"""Bounds from Rényi divergences: the RDP accountant, and the paper's moments accountant."""

import logging
import math
from dataclasses import dataclass
from functools import lru_cache

import dp_accounting
import numpy as np
from dp_accounting import DpEvent, NeighboringRelation
from dp_accounting.rdp.rdp_privacy_accountant import DEFAULT_RDP_ORDERS

from tff_clientdp.privacy.accounting.events import Events

ALL_ORDERS = tuple(DEFAULT_RDP_ORDERS)
# Far cheaper, since a fractional order is a long series and a large one a long sum.
WHOLE_ORDERS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64, 128)
FEW_ORDERS = (1.5, 1.75, 2.25, 2.5, 3.5, 4.5, *WHOLE_ORDERS)
MOMENT_ORDERS = tuple(range(2, 34))  # the paper's moments 1 to 32

# Below this, sampling hides next to nothing and dp-accounting's series overflow.
_MIN_SAMPLED_NOISE = 0.01
_MIN_INTEGRATED_NOISE, _ROUNDING = 0.3, 1e-12
_RELATIONS = {
    dp_accounting.PoissonSampledDpEvent: NeighboringRelation.ADD_OR_REMOVE_ONE,
    dp_accounting.SampledWithoutReplacementDpEvent: NeighboringRelation.REPLACE_ONE,
}


@dataclass(frozen=True)
class RenyiBound:
    """Adds up divergences at `orders`, and converts them by the best order.

    The conversion is Canonne, Kamath and Steinke's (arXiv 2004.00010), as in dp-accounting,
    or with `classic` the plain tail bound of the moments accountant.
    """

    orders: tuple[float, ...]
    classic: bool = False

    def epsilon(self, events: Events, delta: float) -> float:
        return self.converted(self.total(events), delta)

    def converted(self, divergences: np.ndarray, delta: float) -> float:
        return max(0.0, float(np.min(divergences + self._conversion(delta))))

    def largest_cost(self, epsilon: float, delta: float) -> float:
        """Returns the largest 1/z² at which one Gaussian release stays within the budget."""
        return float(np.max(2 * (epsilon - self._conversion(delta)) / np.array(self.orders)))

    def epsilon_by_round(self, events: Events, delta: float) -> np.ndarray:
        by_kind = np.array([divergences(kind, self.orders) for kind in events.kinds])
        best = np.full(events.rounds, np.inf)
        for at_order, conversion in zip(by_kind.T, self._conversion(delta), strict=True):
            best = np.minimum(best, np.cumsum(_charged(events, at_order)) + conversion)
        return np.maximum(best, 0)

    def delta(self, events: Events, epsilon: float) -> float:
        excess = self.total(events) + self._conversion(1.0) - epsilon
        log_delta = float(np.min(excess * (np.array(self.orders) - 1)))
        # Never 0: Gaussian noise gives no pure guarantee.
        return max(math.exp(min(log_delta, 0)), math.ulp(0))

    def total(self, events: Events) -> np.ndarray:
        parts = [count * divergences(kind, self.orders) for kind, count in events.counts()]
        return np.sum(parts, axis=0)

    def _conversion(self, delta: float) -> np.ndarray:
        """What is added to each order's divergence to give ε."""
        orders = np.array(self.orders)
        tail = -math.log(delta) / (orders - 1)
        return (
            tail if self.classic else tail + np.log1p(-1 / orders) - np.log(orders) / (orders - 1)
        )


def _charged(events: Events, by_kind: np.ndarray) -> np.ndarray:
    return np.where(events.charges > 0, by_kind[events.by_round], 0) * events.charges


@lru_cache(maxsize=1024)
def divergences(event: DpEvent, orders: tuple[float, ...]) -> np.ndarray:
    """Returns one round's Rényi divergence at each order."""
    if hasattr(event, "divergences"):  # An event that dp-accounting lacks has its own.
        return event.divergences(np.array(orders))
    is_sampled = not isinstance(event, dp_accounting.GaussianDpEvent)
    noise = (event.event if is_sampled else event).noise_multiplier
    with np.errstate(divide="ignore", over="ignore"):
        unsampled = np.array(orders) / (2 * noise**2)
        if noise < _MIN_SAMPLED_NOISE or not is_sampled:
            return unsampled
        sampled = _sampled_divergences(event, _RELATIONS[type(event)], orders)
    # Sampling never costs privacy, but its bound can be the looser one, or round to below 0.
    return np.maximum(np.fmin(sampled, unsampled), 0)


@lru_cache(maxsize=1024)
def by_quadrature(event: DpEvent, orders: tuple[float, ...]) -> np.ndarray:
    """Returns the same as `divergences`, a hundred times as fast for a Poisson-sampled round.

    It integrates the moment of Mironov et al. (arXiv 1908.10530) by the trapezoid rule. The
    integrand is analytic within πz² of the real line, so the error is below float64's rounding.
    """
    inner = getattr(event, "event", None)
    is_poisson = isinstance(event, dp_accounting.PoissonSampledDpEvent)
    if not (is_poisson and isinstance(inner, dp_accounting.GaussianDpEvent)):
        return divergences(event, orders)
    noise, rate = inner.noise_multiplier, event.sampling_probability
    if noise < _MIN_INTEGRATED_NOISE or rate == 1:
        return divergences(event, orders)
    step, found = min(noise, noise**2) / 3, []
    points = np.arange(-12 * noise, max(orders) + 12 * noise, step)
    density = -((points / noise) ** 2) / 2 + math.log(step / noise / math.sqrt(2 * math.pi))
    ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + (points - 0.5) / noise**2)
    for order in orders:
        end = points.searchsorted(order + 12 * noise)
        terms = density[:end] + order * ratio[:end]
        found.append((terms.max() + math.log(np.exp(terms - terms.max()).sum())) / (order - 1))
    return np.maximum(found, 0) + _ROUNDING


def _sampled_divergences(
    event: DpEvent, relation: NeighboringRelation, orders: tuple[float, ...]
) -> np.ndarray:
    logger = logging.getLogger("absl")
    logger.addFilter(_is_news)
    try:
        # Version 0.4.3 has no public name for the divergences.
        return dp_accounting.rdp.RdpAccountant(orders, relation).compose(event)._rdp
    finally:
        logger.removeFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """Later versions log each order that they leave out, though the bound stays true."""
    return "failed to converge" not in record.getMessage()
