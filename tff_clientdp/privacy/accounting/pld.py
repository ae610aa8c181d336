"""Bounds from the privacy loss distribution of Poisson-sampled rounds, the tightest we have.

Every grid rounds pessimistically, so a coarser one gives a bound that is looser but still true.
Where the method can't be trusted the functions return the trivial bound.
"""

import math
from functools import lru_cache, reduce
from itertools import pairwise
from typing import Any

import numpy as np
from dp_accounting import DpEvent
from dp_accounting.pld.pld_pmf import PLDPmf, create_pmf_pessimistic_connect_dots_fixed_gap
from dp_accounting.pld.privacy_loss_distribution import (
    PrivacyLossDistribution,
    identity,
)
from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss
from scipy import special

from tff_clientdp.privacy.accounting.events import MAX_KINDS, Events

MIN_NOISE_MULTIPLIER = 0.1
MAX_EPSILON = 600  # exp(-ε) underflows a little further on

# Grid steps in one standard deviation of a round's loss. The error falls with the square.
FINE = 100
COARSE = 8

_USUAL_INTERVAL = 1e-4
_MIN_INTERVAL = 1e-5
# These bound time and memory.
_MAX_POINTS = 300_000  # over all kinds of round
_MAX_POINTS_PER_RESOLUTION = 2000  # for one kind
_MAX_COMPOSITIONS = 800
_POINTS_OVER_ALL_CHECKPOINTS = 2_000_000
_ROUNDS_ALWAYS_CHECKED = 300


def epsilon(events: Events, delta: float) -> float:
    if not _applies(events) or delta < _min_delta(events):
        return math.inf
    return _epsilon_of(_whole(events, _interval(events, FINE)), delta)


def delta(events: Events, epsilon: float) -> float:
    if not _applies(events):
        return 1.0
    whole = _whole(events, _interval(events, FINE))
    found = float(whole.get_delta_for_epsilon(min(epsilon, MAX_EPSILON)))
    return min(max(found, _min_delta(events)), 1.0)


def epsilon_by_round(events: Events, delta: float) -> np.ndarray:
    """Returns ε after each round; in a long plan, after some rounds and inf after the others."""
    bounds = np.full(events.rounds, np.inf)
    if not _applies(events) or delta < _min_delta(events):
        return bounds
    interval = _interval(events, COARSE)
    # Dropped tails are charged to δ. Without them the grid would grow with every round.
    tail = delta * 1e-4 / _MAX_COMPOSITIONS
    so_far = identity(interval)
    for start, stop in pairwise(_checkpoints(events, interval)):
        for kind, count in events.counts(start, stop):
            so_far = so_far.compose(_repeated(kind, count, interval), tail)
        bounds[stop - 1] = _epsilon_of(so_far, delta)
    return bounds


def _applies(events: Events) -> bool:
    noises = (kind.event.noise_multiplier for kind in events.kinds)
    return events.are_poisson and min(noises) >= MIN_NOISE_MULTIPLIER


def _min_delta(events: Events) -> float:
    """Below this, the Fourier transforms' rounding errors could be a part of δ that matters."""
    return 1e-15 * max(events.rounds, 1000)


def _epsilon_of(distribution: PrivacyLossDistribution, delta: float) -> float:
    with np.errstate(over="ignore"):
        found = float(distribution.get_epsilon_for_delta(delta))
    return found if found <= MAX_EPSILON else math.inf


def _interval(events: Events, resolution: int) -> float:
    """Returns the grid's step: as fine as the result needs, and as the cost allows."""
    variance = sum(count * _loss_variance(kind) for kind, count in events.counts())
    deviation = math.sqrt(variance / sum(events.totals))
    needed = max(deviation / resolution, min(_USUAL_INTERVAL, deviation / 10), _MIN_INTERVAL)
    ranges = [_loss_range(kind) for kind in events.kinds]
    return max(
        needed, sum(ranges) / _MAX_POINTS, max(ranges) / (resolution * _MAX_POINTS_PER_RESOLUTION)
    )


def _loss_variance(event: DpEvent) -> float:
    """The Rényi divergence of order 2, which is close to the variance of a round's loss."""
    return math.log1p(event.sampling_probability**2 * math.expm1(event.event.noise_multiplier**-2))


def _loss_range(event: DpEvent) -> float:
    """About the largest loss on the grid, which reaches 10 deviations of the noise."""
    unsampled = 10 / event.event.noise_multiplier + 0.5 / event.event.noise_multiplier**2
    return math.log1p(event.sampling_probability * math.expm1(unsampled))


def _checkpoints(events: Events, interval: float) -> list[int]:
    """Returns 0 and the rounds to stop at: every one, or as many as is cheap, spread by ratio."""
    points = max(*map(_loss_range, events.kinds), interval) / interval
    count = min(int(_POINTS_OVER_ALL_CHECKPOINTS / points), _MAX_COMPOSITIONS)
    if events.rounds <= max(count, _ROUNDS_ALWAYS_CHECKED):
        return list(range(events.rounds + 1))
    while True:
        stops = [0, *np.unique(np.geomspace(events.rounds, 1, count).round()).astype(int)]
        if _compositions(events, stops) <= _MAX_COMPOSITIONS:
            return stops
        count //= 2


def _compositions(events: Events, stops: list[int]) -> int:
    return sum(len(events.counts(start, stop)) for start, stop in pairwise(stops))


def _whole(events: Events, interval: float) -> PrivacyLossDistribution:
    parts = (_repeated(kind, count, interval) for kind, count in events.counts())
    return reduce(PrivacyLossDistribution.compose, parts)


def _repeated(event: DpEvent, count: int, interval: float) -> PrivacyLossDistribution:
    once = _once(event, interval)
    return once if count == 1 else once.self_compose(count)


@lru_cache(maxsize=MAX_KINDS)
def _once(event: DpEvent, interval: float) -> PrivacyLossDistribution:
    """Does as dp-accounting's `from_gaussian_mechanism`, which takes its grid a point at a time."""
    noise, rate = event.event.noise_multiplier, event.sampling_probability

    def one_way(adjacency: AdjacencyType) -> PLDPmf:
        loss = GaussianPrivacyLoss(noise, sampling_prob=rate, adjacency_type=adjacency)
        ends: Any = loss.connect_dots_bounds()
        low, high = (
            math.floor(ends.epsilon_lower / interval),
            math.ceil(ends.epsilon_upper / interval),
        )
        deltas = _deltas(
            np.arange(low, high + 1) * interval, noise, rate, adjacency == AdjacencyType.REMOVE
        )
        return create_pmf_pessimistic_connect_dots_fixed_gap(interval, low, high, deltas)

    ways = [AdjacencyType.REMOVE, *[AdjacencyType.ADD] * (rate < 1)]
    return PrivacyLossDistribution(*map(one_way, ways))


def _deltas(epsilons: np.ndarray, noise: float, rate: float, is_removal: bool) -> np.ndarray:
    """Returns δ between N(0, z²) and its mixture with `rate` of N(1, z²), at each ε.

    The mixture's density is e^ε times the other's at one point, if at all, and δ lies beyond it.
    """
    signed = epsilons if is_removal else -epsilons
    with np.errstate(all="ignore"):
        # The logarithm of (e^signed − 1 + rate) / rate, which is that point's loss unsampled.
        near, far = np.log1p(np.expm1(signed) / rate), np.log1p((rate - 1) * np.exp(-signed))
        loss = signed if rate == 1 else np.where(signed < 1, near, signed + far - math.log(rate))
        point, side = noise * loss + 0.5 / noise, -1 if is_removal else 1
        plain, shifted = (special.log_ndtr(side * each) for each in (point, point - 1 / noise))
        mixed = np.logaddexp(np.log1p(-rate) + plain, math.log(rate) + shifted)
        upper, lower = (mixed, plain) if is_removal else (plain, mixed)
        deltas = np.exp(upper) - np.exp(epsilons + lower)
        without_point = -np.expm1(epsilons) if is_removal else 0
    return np.where(np.isfinite(loss), deltas, without_point).clip(0, 1)
