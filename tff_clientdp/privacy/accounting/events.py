"""A plan as the accountants see it: a few kinds of noised release, and which one each round is."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tff_clientdp.privacy.clipping import MedianClipping
from tff_clientdp.privacy.plan import Plan

# The accountants' time follows the number of kinds, not the number of rounds.
MAX_KINDS = 200
# More noise than this is charged as this much, which keeps the arithmetic in range.
MAX_NOISE_MULTIPLIER = 1e6


class Release(NamedTuple):
    """One round's Gaussian sum over a sampled cohort."""

    clients: int
    cohort: float
    noise_multiplier: float
    sampling: str

    @property
    def rate(self) -> float:
        return self.cohort / self.clients


@dataclass(frozen=True, eq=False)
class Releases:
    """The distinct releases of a plan, and for each round its index among them."""

    kinds: tuple[Release, ...]
    by_round: np.ndarray

    @property
    def rounds(self) -> int:
        return len(self.by_round)

    def counts(self, start: int = 0, stop: int | None = None) -> list[tuple[Release, int]]:
        """Returns how often each kind occurs in a span of rounds."""
        indices, counts = np.unique(self.by_round[start:stop], return_counts=True)
        return [(self.kinds[i], int(count)) for i, count in zip(indices, counts, strict=True)]


def accounted_sampling(plan: Plan) -> str:
    """Median clipping's nominal ε is the paper's, which treats every cohort as Poisson."""
    return "poisson" if isinstance(plan.clipping, MedianClipping) else plan.sampling


@lru_cache(maxsize=4)
def releases_of(plan: Plan) -> Releases:
    """Groups the rounds of a plan whose every round has noise.

    Past `MAX_KINDS`, cohorts are rounded up and noise down until few enough kinds are left.
    That can only raise ε.
    """
    cohorts = np.array(plan.clients_per_round)
    noises = np.minimum(plan.noise_multipliers, MAX_NOISE_MULTIPLIER)
    # One complex number a pair: np.unique sorts those far faster than rows.
    pairs, by_round = np.unique(cohorts + 1j * noises, return_inverse=True)
    octaves = 2.0**-10
    while len(pairs) > MAX_KINDS:
        rounded = _largest_nearby(pairs.real, octaves) - 1j * _largest_nearby(-pairs.imag, octaves)
        pairs, merged = np.unique(rounded, return_inverse=True)
        by_round = merged[by_round]
        octaves *= 2
    sampling = accounted_sampling(plan)
    kinds = (Release(plan.clients, pair.real, pair.imag, sampling) for pair in pairs.tolist())
    return Releases(tuple(kinds), by_round)


def _largest_nearby(values: np.ndarray, octaves: float) -> np.ndarray:
    """Replaces each value with the largest in its cell of a logarithmic grid."""
    cells, cell_of = np.unique(np.log2(np.abs(values)) // octaves, return_inverse=True)
    largest = np.full(len(cells), -np.inf)
    np.maximum.at(largest, cell_of, values)
    return largest[cell_of]
