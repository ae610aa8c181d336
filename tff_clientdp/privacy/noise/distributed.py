"""Shares of Skellam noise under a secure sum (arXiv 2110.04995).

A client rounds its update and statistics to one integer vector of norm at most D, and the honest
clients' shares add up to the variance μ = (z·D)². The rounding's slack comes out of the scale, so
ε doesn't depend on the model's size.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tff_clientdp.errors import InputError, check_count
from tff_clientdp.privacy.clipping import Clipping
from tff_clientdp.privacy.noise.independent import Noise
from tff_clientdp.privacy.participation import Participation

# ε is charged for this μ, and a coarser grid is refused. A finer one would gain under 0.6%.
LEAST_VARIANCE = 400
# Poisson samplers lose precision far beyond this μ.
_MOST_VARIANCE = 2**32
_MOST_NORM = 2**24
# The sum wraps round at this many of its deviations.
_HEADROOM = 5
_NOTABLE_SLACK = 1.1


@dataclass(frozen=True)
class SkellamEvent:
    """Noise of variance μ on an integer vector of the squared norm D₂² and the 1-norm D₁."""

    variance: float
    squared_norm: float
    one_norm: float

    def divergences(self, orders: np.ndarray) -> np.ndarray:
        """The bound is for whole orders, and a divergence never falls with its order."""
        orders, mu = np.ceil(orders), self.variance
        excess = ((2 * orders - 1) * self.squared_norm + 6 * self.one_norm) / (4 * mu**2)
        return orders * self.squared_norm / (2 * mu) + np.minimum(excess, 1.5 * self.one_norm / mu)


class Grid(NamedTuple):
    """A vector of norm 1 is multiplied by `scale`, and rounded to within `squared_norm`."""

    scale: float
    squared_norm: int
    share_variance: float


@dataclass(frozen=True)
class DistributedNoise(Noise):
    """Clients send integers modulo 2^bits, of which the server gets only the sum.

    Args:
        max_dropouts: A round that lacks more clients than this releases nothing.
        max_colluders: How many of a cohort may tell the server their noise, or add none.
    """

    bits: int = 16
    max_dropouts: int = 0
    max_colluders: int = 0

    trust = "distributed"
    sentence = (
        "Clients add shares of Skellam noise to updates of {bits} bits a value, and the server "
        "gets only their modular sum. ε holds against the server together with up to "
        "{max_colluders:,} clients of each round, and a slot that nobody holds counts as one "
        "of them. A round that more than {max_dropouts:,} drop "
        "out of releases nothing. The secure sum is only simulated. A deployment must supply a "
        "secure aggregation protocol that enforces that least cohort, clients that the server "
        "can't fake, and clients that keep to their own turns and draw their own noise from a "
        "cryptographic generator."
    )
    samplings = ("min-separation",)
    fields = ("bits", "max_dropouts", "max_colluders")
    is_steady = by_clients = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", check_count("bits", self.bits, at_least=8, at_most=32))
        for name in self.fields[1:]:
            object.__setattr__(self, name, check_count(name, getattr(self, name), at_least=0))

    def check(
        self, clipping: Clipping, multipliers: Sequence[float], cohorts: Sequence[float]
    ) -> None:
        super().check(clipping, multipliers, cohorts)
        self._honest(min(cohorts))

    def event(
        self, multiplier: float, participation: Participation, clients: int, cohort: float
    ) -> SkellamEvent:
        # For integers, the 1-norm is at most the squared norm.
        squared_norm = LEAST_VARIANCE / max(multiplier, 1e-100) ** 2
        return SkellamEvent(LEAST_VARIANCE, squared_norm, squared_norm)

    def gains(self, cohorts: np.ndarray) -> np.ndarray:
        return cohorts / self._honest(cohorts[0])

    @property
    def most_empty_slots(self) -> float:
        """Whoever plays an empty slot knows its noise, like a client who sides with the server."""
        return self.max_colluders

    def bytes_an_update(self, parameters: int) -> int:
        return math.ceil(self.bits * parameters / 8)

    def grid(self, multiplier: float, cohort: float, size: int) -> Grid:
        """Returns the finest grid on which the sum fits, even if all updates point one way."""
        share = multiplier**2 / self._honest(cohort) if multiplier else 0.0
        spread = math.sqrt(cohort * share + cohort**2 / size)
        norm = min(2 ** (self.bits - 1) / (_HEADROOM * spread), _MOST_NORM)
        squared = math.floor(min(norm**2, _MOST_VARIANCE / max(multiplier**2, 1e-30)))
        # Rounding then stays within the norm with a probability of at least 1 − e^−½.
        scale = math.sqrt(max(squared - size / 4 - math.sqrt(size) / 2 + 0.25, 0)) - 0.5
        is_coarse = 0 < multiplier**2 * squared < LEAST_VARIANCE
        if is_coarse or scale <= math.sqrt(squared) / 4 or cohort >= 2 ** (self.bits - 1):
            raise InputError(
                f"{self.bits} bits are too few for the sum of {cohort:,.0f} updates of {size:,} "
                f"values at a noise_multiplier of {multiplier:g}. Raise bits, to at most 32."
            )
        if (slack := math.sqrt(squared) / scale) > _NOTABLE_SLACK:
            warnings.warn(
                f"Rounding {size:,} values to {self.bits} bits raises the noise by "
                f"{slack - 1:.0%}. Raise bits to {min(self.bits + 4, 32)} to avoid most of that.",
                stacklevel=2,
            )
        return Grid(scale, squared, share * squared)

    def _honest(self, cohort: float) -> float:
        if (honest := cohort - self.max_dropouts - self.max_colluders) <= 0:
            raise InputError(
                "max_dropouts and max_colluders must together be below clients_per_round, or "
                "nobody is left to add the noise."
            )
        return honest
