"""Shares of Skellam noise under a secure sum (arXiv 2110.04995).

A client rotates its update and statistics, and rounds them to one integer vector of norm at most
D, with a last 1 for being present. The honest clients' shares add up to the variance μ = (z·D)².
The rounding's slack comes out of the scale, so ε doesn't depend on the model's size.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.errors import InputError, check_count
from tff_clientdp.privacy.clipping import Clipping, Released
from tff_clientdp.privacy.mechanisms.gaussian import (
    STATISTICS_SHARE,
    Mechanism,
    Noise,
    Release,
    RoundSums,
    finite_or_zero,
    norm,
    whole,
)
from tff_clientdp.privacy.participation import Participation
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runtime import tf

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
    trusted = "the secure sum"

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", check_count("bits", self.bits, at_least=8, at_most=32))
        for name in self.fields[1:]:
            object.__setattr__(self, name, check_count(name, getattr(self, name), at_least=0))

    @property
    def mechanism(self) -> type[Mechanism]:
        return SecureMechanism

    @classmethod
    def defaults(cls, choices: Mapping[str, Any], cohort: float, dropout: float) -> dict[str, Any]:
        expected = cohort * dropout
        if "max_dropouts" not in choices:
            rarely_passed = math.ceil(expected + 3 * math.sqrt(expected * (1 - dropout)))
            return {"max_dropouts": max(min(rarely_passed, round(cohort) - 1), 0)}
        if choices["max_dropouts"] < expected:
            warnings.warn(
                f"About {expected:,.3g} clients a round will drop out, which is above "
                "max_dropouts. So about half of the rounds, or more, will release nothing.",
                stacklevel=5,
            )
        return {}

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

    def bytes_sent(self, parameters: int, updates: int, rounds: int) -> int:
        return math.ceil(self.bits * parameters / 8) * updates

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


_MOST_SIDE = 48


class Rotation:
    """Random signs, then a Hartley transform along each axis of a nearly cubic array.

    It needs far less padding than a Hadamard transform, and runs as a few matrix products.

    Attributes:
        size: That of a rotated vector.
    """

    def __init__(self, length: int) -> None:
        self._length, self._sides = length, list[int]()
        for axes in range(max(math.ceil(math.log(length, _MOST_SIDE)), 1), 0, -1):
            self._sides.append(math.ceil((length / math.prod(self._sides)) ** (1 / axes)))
        self.size = math.prod(self._sides)

    def turn(self, vector: tf.Tensor) -> tf.Tensor:
        return self._transformed(self._flipped(tf.pad(vector, [[0, self.size - self._length]])))

    def turn_back(self, vector: tf.Tensor) -> tf.Tensor:
        return self._flipped(self._transformed(vector))[: self._length]

    def _flipped(self, vector: tf.Tensor) -> tf.Tensor:
        heads = tf.random.stateless_uniform([self.size], [0, 0], alg="philox") < 0.5
        return tf.where(heads, vector, -vector)

    def _transformed(self, vector: tf.Tensor) -> tf.Tensor:
        """It is its own inverse. Each product also moves the last axis to the front."""
        for side in reversed(self._sides):
            angles = 2 * np.pi / side * np.outer(np.arange(side), np.arange(side))
            hartley = (np.cos(angles) + np.sin(angles)) / math.sqrt(side)
            vector = tf.matmul(hartley, tf.reshape(vector, [-1, side]), transpose_b=True)
        return tf.reshape(vector, [self.size])


# Each fails with a probability below e^−½. After the last, the client counts as empty.
_MOST_ROUNDINGS = 60


class SecureMechanism(Mechanism):
    noise: DistributedNoise

    @property
    def modulus(self) -> int:
        return 2**self.noise.bits

    @property
    def draw_size(self) -> int:
        return self._rotation.size + 1

    @functools.cached_property
    def grid(self) -> Grid:
        return self.noise.grid(
            self.noise_multipliers[0], self.clients_per_round[0], self._rotation.size
        )

    def message(self, released: Released, own: RoundSums) -> RoundSums:
        for_updates, for_statistics = self._shares
        update = tf.cast(own.updates, tf.float64) / whole(released.clip_norm)
        vector = finite_or_zero(
            tf.concat([for_updates * update, for_statistics * own.statistics], 0)
        )
        vector = self._rotation.turn(vector * (self.grid.scale / tf.maximum(norm(vector), 1)))
        rounded = _rounded_within(vector, self.grid.squared_norm, released.rounds_done)
        return RoundSums(tf.pad(rounded, [[0, 1]]), tf.zeros_like(own.statistics))

    def with_share(self, released: Released, message: RoundSums, key: tf.Tensor) -> RoundSums:
        mean = tf.constant(self.grid.share_variance / 2, tf.float64)
        counts = tf.random.stateless_poisson([2, self._rotation.size], key, mean, tf.int64)
        share = tf.pad(counts[0] - counts[1], [[0, 1]], constant_values=1)
        return message._replace(updates=tf.math.floormod(message.updates + share, self.modulus))

    def draws(self, secret: Secret, round_index: int, present: int) -> tf.Tensor:
        rng, mean = (
            secret.generator(f"shares {round_index}"),
            present * self.grid.share_variance / 2,
        )
        counts = rng.poisson(mean, [2, self._rotation.size])
        return tf.constant(np.append(counts[0] - counts[1], present), tf.float64)

    def shift(self, one: Release, other: Release) -> float:
        return math.hypot(*self._moves(one, other) * self._shares) / self._slack

    def stddev_factor(self, rounds_done: tf.Tensor, cohort: tf.Tensor) -> float:
        return self._slack * math.sqrt(self.noise.gains(np.array(self.clients_per_round))[0])

    def release(self, state: Any, sums: RoundSums, draws: tf.Tensor) -> tuple[Any, Release]:
        total, half = tf.cast(sums.updates, tf.int64) + tf.cast(draws, tf.int64), self.modulus // 2
        total = tf.cast(tf.math.floormod(total + half, self.modulus) - half, tf.float64)
        is_enough = total[-1] >= self.clients_per_round[0] - self.noise.max_dropouts
        vector = tf.where(is_enough, self._rotation.turn_back(total[:-1]) / self.grid.scale, 0)
        (updates, statistics), shares = tf.split(vector, [self.size, self.statistics]), self._shares
        decoded = RoundSums(
            updates * whole(state.clip_norm) / shares[0], statistics / (shares[1] or 1)
        )
        state, release = super().release(state, decoded, tf.zeros_like(vector))
        release.measurements["released"] = tf.cast(is_enough, tf.float64)
        return state, release

    @functools.cached_property
    def _rotation(self) -> Rotation:
        return Rotation(self.size + self.statistics)

    @property
    def _shares(self) -> tuple[float, float]:
        """The update's and the statistics' parts of a vector of norm 1."""
        share = STATISTICS_SHARE if self.statistic_bound else 0.0
        return math.sqrt(1 - share**2), share

    @property
    def _slack(self) -> float:
        """By how much rounding may lengthen a vector. The noise is that much larger too."""
        return math.sqrt(self.grid.squared_norm) / self.grid.scale


def _rounded_within(vector: tf.Tensor, squared_norm: int, salt: tf.Tensor) -> tf.Tensor:
    """Rounds at random until the squared norm, in integers, is within the bound.

    Privacy rests on that bound alone, so the coins may follow from the client's own vector.
    """
    own = tf.bitcast(tf.fingerprint(vector[tf.newaxis]), tf.int64)[0]

    def fits(rounded: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(rounded * rounded) <= squared_norm

    def attempt(number: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        seed = tf.stack([own, salt * _MOST_ROUNDINGS + number])
        coins = tf.random.stateless_uniform(vector.shape, seed, alg="philox")
        return number + 1, tf.cast(tf.floor(vector + tf.cast(coins, tf.float64)), tf.int64)

    _, rounded = tf.while_loop(
        lambda number, rounded: (number < _MOST_ROUNDINGS) & ~fits(rounded),
        attempt,
        attempt(tf.zeros([], tf.int64)),
    )
    return tf.where(fits(rounded), rounded, 0)
