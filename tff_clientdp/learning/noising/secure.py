"""Clients send integers with shares of Skellam noise, and the server decodes their modular sum.

A message holds the update and the statistics as one rotated vector, and then a 1 for being present.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.learning.mechanism import Mechanism, Release, Sums, finite_or_zero, norm, whole
from tff_clientdp.privacy.clipping.rule import Released
from tff_clientdp.privacy.noise.distributed import DistributedNoise, Grid
from tff_clientdp.privacy.noise.independent import STATISTICS_SHARE
from tff_clientdp.privacy.secret import Secret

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

    def message(self, released: Released, own: Sums) -> Sums:
        for_updates, for_statistics = self._shares
        update = tf.cast(own.updates, tf.float64) / whole(released.clip_norm)
        vector = finite_or_zero(
            tf.concat([for_updates * update, for_statistics * own.statistics], 0)
        )
        vector = self._rotation.turn(vector * (self.grid.scale / tf.maximum(norm(vector), 1)))
        rounded = _rounded_within(vector, self.grid.squared_norm, released.rounds_done)
        return Sums(tf.pad(rounded, [[0, 1]]), tf.zeros_like(own.statistics))

    def with_share(self, released: Released, message: Sums, key: tf.Tensor) -> Sums:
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

    def release(self, state: Any, sums: Sums, draws: tf.Tensor) -> tuple[Any, Release]:
        total, half = tf.cast(sums.updates, tf.int64) + tf.cast(draws, tf.int64), self.modulus // 2
        total = tf.cast(tf.math.floormod(total + half, self.modulus) - half, tf.float64)
        is_enough = total[-1] >= self.clients_per_round[0] - self.noise.max_dropouts
        vector = tf.where(is_enough, self._rotation.turn_back(total[:-1]) / self.grid.scale, 0)
        (updates, statistics), shares = tf.split(vector, [self.size, self.statistics]), self._shares
        decoded = Sums(updates * whole(state.clip_norm) / shares[0], statistics / (shares[1] or 1))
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
