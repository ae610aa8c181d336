"""Each client noises its own update, and trusts nobody."""

from __future__ import annotations

import math

import numpy as np

from tff_clientdp.privacy.clipping import Released
from tff_clientdp.privacy.mechanisms.gaussian import (
    Mechanism,
    Noise,
    RoundSums,
    philox_draws,
    whole,
)
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runtime import tf


class LocalNoise(Noise):
    """ε holds for each client's messages alone, so the sum has the noise of the whole cohort."""

    trust = "local"
    sentence = (
        "Nobody else is trusted: each client adds Gaussian noise to its own update and keeps to "
        "its own turns, even if it has no records. ε holds against the server and all other "
        "clients together. Between any two sets of records, it is that of half the noise "
        "multiplier. The clients are simulated in one program, which holds all of their records. "
        "A deployment must give each client a cryptographic generator of its own."
    )
    samplings = ("min-separation",)
    by_clients, trusted = True, "nobody"
    unaudited = "Canaries see only the sums, and not each client's message as the server does."

    @property
    def mechanism(self) -> type[Mechanism]:
        return LocalMechanism

    def gains(self, cohorts: np.ndarray) -> np.ndarray:
        return cohorts

    def clients_worth(self, clients: int) -> int:
        return math.isqrt(clients)


class LocalMechanism(Mechanism):
    def with_share(self, released: Released, message: RoundSums, key: tf.Tensor) -> RoundSums:
        _, multiplier, count_stddev = self._scheduled(released.rounds_done)
        draws = philox_draws(key, released.rounds_done, self.draw_size)
        for_updates, for_statistics = tf.split(draws, [self.size, self.statistics])
        stddev = tf.math.multiply_no_nan(whole(released.clip_norm), multiplier)
        noised = tf.cast(message.updates, tf.float64) + stddev * for_updates
        statistics = (
            message.statistics + count_stddev / (self.statistic_bound or 1) * for_statistics
        )
        # Without a bound they have no noise, so they must not leave the client.
        statistics *= float(self.statistic_bound > 0)
        return RoundSums(tf.cast(noised, message.updates.dtype), statistics)

    def draws(self, secret: Secret, round_index: int, present: int) -> tf.Tensor:
        return math.sqrt(present) * super().draws(secret, round_index, present)

    def stddev_factor(self, rounds_done: tf.Tensor, cohort: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(cohort)
