"""Bounds from the privacy loss distribution of Poisson-sampled rounds, the tightest we have.

Every grid rounds pessimistically, so a coarser one gives a bound that is looser but still true.
Where the method can't be trusted the functions return the trivial bound.
"""

import math
from functools import lru_cache, reduce
from itertools import pairwise

import numpy as np
from dp_accounting.pld.privacy_loss_distribution import (
    PrivacyLossDistribution,
    from_gaussian_mechanism,
    identity,
)

from tff_clientdp.privacy.accounting.events import MAX_KINDS, Release, Releases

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


def epsilon(releases: Releases, delta: float, resolution: int = FINE) -> float:
    if not _applies(releases) or delta < _min_delta(releases):
        return math.inf
    return _epsilon_of(_whole(releases, _interval(releases, resolution)), delta)


def delta(releases: Releases, epsilon: float) -> float:
    if not _applies(releases):
        return 1.0
    whole = _whole(releases, _interval(releases, FINE))
    found = float(whole.get_delta_for_epsilon(min(epsilon, MAX_EPSILON)))
    return min(max(found, _min_delta(releases)), 1.0)


def epsilon_by_round(releases: Releases, delta: float) -> np.ndarray:
    """Returns ε after each round; in a long plan, after some rounds and inf after the others."""
    bounds = np.full(releases.rounds, np.inf)
    if not _applies(releases) or delta < _min_delta(releases):
        return bounds
    interval = _interval(releases, COARSE)
    # Dropped tails are charged to δ. Without them the grid would grow with every round.
    tail = delta * 1e-4 / _MAX_COMPOSITIONS
    so_far = identity(interval)
    for start, stop in pairwise(_checkpoints(releases, interval)):
        for kind, count in releases.counts(start, stop):
            so_far = so_far.compose(_repeated(kind, count, interval), tail)
        bounds[stop - 1] = _epsilon_of(so_far, delta)
    return bounds


def _applies(releases: Releases) -> bool:
    return all(
        kind.sampling == "poisson" and kind.noise_multiplier >= MIN_NOISE_MULTIPLIER
        for kind in releases.kinds
    )


def _min_delta(releases: Releases) -> float:
    """Below this, the Fourier transforms' rounding errors could be a part of δ that matters."""
    return 1e-15 * max(releases.rounds, 1000)


def _epsilon_of(distribution: PrivacyLossDistribution, delta: float) -> float:
    with np.errstate(over="ignore"):
        found = float(distribution.get_epsilon_for_delta(delta))
    return found if found <= MAX_EPSILON else math.inf


def _interval(releases: Releases, resolution: int) -> float:
    """Returns the grid's step: as fine as the result needs, and as the cost allows."""
    variance = sum(count * _loss_variance(kind) for kind, count in releases.counts())
    deviation = math.sqrt(variance / releases.rounds)
    needed = max(deviation / resolution, min(_USUAL_INTERVAL, deviation / 10), _MIN_INTERVAL)
    ranges = [_loss_range(kind) for kind in releases.kinds]
    return max(
        needed, sum(ranges) / _MAX_POINTS, max(ranges) / (resolution * _MAX_POINTS_PER_RESOLUTION)
    )


def _loss_variance(release: Release) -> float:
    """The Rényi divergence of order 2, which is close to the variance of a round's loss."""
    return math.log1p(release.rate**2 * math.expm1(release.noise_multiplier**-2))


def _loss_range(release: Release) -> float:
    """About the largest loss on the grid, which reaches 10 deviations of the noise."""
    unsampled = 10 / release.noise_multiplier + 0.5 / release.noise_multiplier**2
    return math.log1p(release.rate * math.expm1(unsampled))


def _checkpoints(releases: Releases, interval: float) -> list[int]:
    """Returns 0 and the rounds to stop at: every one, or as many as is cheap, spread by ratio."""
    points = max(*map(_loss_range, releases.kinds), interval) / interval
    count = min(int(_POINTS_OVER_ALL_CHECKPOINTS / points), _MAX_COMPOSITIONS)
    if releases.rounds <= max(count, _ROUNDS_ALWAYS_CHECKED):
        return list(range(releases.rounds + 1))
    while True:
        stops = [0, *np.unique(np.geomspace(releases.rounds, 1, count).round()).astype(int)]
        if _compositions(releases, stops) <= _MAX_COMPOSITIONS:
            return stops
        count //= 2


def _compositions(releases: Releases, stops: list[int]) -> int:
    return sum(len(releases.counts(start, stop)) for start, stop in pairwise(stops))


def _whole(releases: Releases, interval: float) -> PrivacyLossDistribution:
    parts = (_repeated(kind, count, interval) for kind, count in releases.counts())
    return reduce(PrivacyLossDistribution.compose, parts)


def _repeated(release: Release, count: int, interval: float) -> PrivacyLossDistribution:
    once = _once(release, interval)
    return once if count == 1 else once.self_compose(count)


@lru_cache(maxsize=MAX_KINDS)
def _once(release: Release, interval: float) -> PrivacyLossDistribution:
    return from_gaussian_mechanism(
        release.noise_multiplier,
        sampling_prob=release.rate,
        value_discretization_interval=interval,
    )
