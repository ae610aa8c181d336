"""Each client adds the whole noise to its own update."""

import math

import tensorflow as tf

from tff_clientdp.learning.draws import philox_draws
from tff_clientdp.learning.mechanism import Mechanism, Sums, whole
from tff_clientdp.privacy.clipping.rule import Released
from tff_clientdp.privacy.secret import Secret


class LocalMechanism(Mechanism):
    def with_share(self, released: Released, message: Sums, key: tf.Tensor) -> Sums:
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
        return Sums(tf.cast(noised, message.updates.dtype), statistics)

    def draws(self, secret: Secret, round_index: int, present: int) -> tf.Tensor:
        return math.sqrt(present) * super().draws(secret, round_index, present)

    def stddev_factor(self, rounds_done: tf.Tensor, cohort: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(cohort)
