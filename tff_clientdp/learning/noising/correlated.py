"""Passes each round's fresh draws through the noise's filter."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_clientdp.errors import InputError
from tff_clientdp.learning.mechanism import Mechanism, MechanismState, Release, Sums
from tff_clientdp.privacy.noise.correlated import CorrelatedNoise

# They are float64, and TFF sends the state as one message, of at most 2 GB.
_MOST_BUFFERED_VALUES = 200_000_000
# By then, a round's own deviation has settled.
_SETTLED = 2000


class CorrelatedState(NamedTuple):
    """`buffers` hold unit noise, so the clip norm multiplies last. They are secret."""

    rounds_done: Any
    clip_norm: Any
    key: Any
    buffers: Any

    released = MechanismState.released  # type: ignore[misc]


class CorrelatedMechanism(Mechanism):
    noise: CorrelatedNoise

    def first_state(self) -> CorrelatedState:
        if (values := self.noise.buffers * self.draw_size) > _MOST_BUFFERED_VALUES:
            raise InputError(
                f"{self.noise.buffers:,} buffers of past noise for {self.size:,} weights would "
                f"take {8e-9 * values:,.2f} GB, and the limit is {8e-9 * _MOST_BUFFERED_VALUES:g} "
                f"GB. Use banded noise with at most {_MOST_BUFFERED_VALUES // self.draw_size + 1:,}"
                " bands, or a smaller model."
            )
        buffers = tf.zeros([self.noise.buffers, self.draw_size], tf.float64)
        return CorrelatedState(**super().first_state()._asdict(), buffers=buffers)

    def stddev_factor(self, rounds_done: tf.Tensor, cohort: tf.Tensor) -> tf.Tensor:
        factors = np.sqrt(np.cumsum(self.noise.inverse_column(_SETTLED) ** 2))
        return tf.gather(factors, tf.minimum(rounds_done, _SETTLED - 1))

    def release(self, state: Any, sums: Sums, draws: tf.Tensor) -> tuple[Any, Release]:
        buffers, noise = self.noise.step(state.buffers, draws, tf.experimental.numpy)
        return super().release(state._replace(buffers=buffers), sums, noise)
