"""Bounds from the privacy loss distribution of Poisson-sampled rounds, the tightest we have.

Every grid rounds pessimistically, so a coarser one gives a bound that is looser but still true.
Where the method can't be trusted the functions return the trivial bound.
"""

import math
from functools import lru_cache, reduce
from itertools import pairwise

import numpy as np
from dp_accounting import DpEvent
from dp_accounting.pld.privacy_loss_distribution import (
    PrivacyLossDistribution,
    from_gaussian_mechanism,
    identity,
)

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
    return from_gaussian_mechanism(
        event.event.noise_multiplier,
        sampling_prob=event.sampling_probability,
        value_discretization_interval=interval,
    )
