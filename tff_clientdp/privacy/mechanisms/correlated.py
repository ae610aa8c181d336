"""Noise that later rounds partly take back (DP-FTRL).

Round t gets z·Cₜ·(M⁻¹Z)ₜ, for a lower-triangular Toeplitz matrix M and standard normal Z. The
rule's statistics get the same filter, so they are paid for at each turn like the update.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.clipping import Array
from tff_clientdp.privacy.mechanisms.gaussian import (
    Mechanism,
    MechanismState,
    Noise,
    Release,
    RoundSums,
)
from tff_clientdp.runtime import tf

TRUSTED_SERVER = (
    "The server is trusted: it sees each client's update. It adds Gaussian noise that is "
    "correlated across rounds, {}. Its buffers of past noise are as secret as the data. If two "
    "copies of a run go on from one round, each is a further run."
)


class CorrelatedNoise(Noise):
    """`rounds` are those that M was made for."""

    rounds: int
    is_steady = True

    @property
    def mechanism(self) -> type[Mechanism]:
        return CorrelatedMechanism

    @property
    def last_round(self) -> int:
        return self.rounds

    @property
    def buffers(self) -> int:
        """How many model-sized vectors the server keeps."""
        raise NotImplementedError

    def column(self, rounds: int) -> np.ndarray:
        """Returns M's first column."""
        raise NotImplementedError

    def inverse_column(self, rounds: int) -> np.ndarray:
        raise NotImplementedError

    def step(self, buffers: Array, fresh: Array, xp: Any) -> tuple[Array, Array]:
        """Returns the next buffers, and a round's noise. Both stay in the units of `fresh`."""
        raise NotImplementedError

    def gains(self, cohorts: np.ndarray) -> np.ndarray:
        return np.cumsum(self.inverse_column(len(cohorts))) ** 2

    def applied(self, series: np.ndarray) -> np.ndarray:
        """Multiplies by M along the last axis."""
        from scipy import signal  # too slow an import for `--help`

        rounds = series.shape[-1]
        column = self.column(rounds).reshape(*[1] * (series.ndim - 1), rounds)
        return signal.fftconvolve(series, column, axes=-1)[..., :rounds]

    def weighed(self, joined: np.ndarray) -> np.ndarray:
        return self.applied(self.applied(joined)[..., ::-1])[..., ::-1]


def running_error(prefix_column: np.ndarray) -> float:
    """Returns the running sum's variance, as a mean over the rounds, from its matrix's column."""
    return float(np.arange(len(prefix_column), 0, -1) @ prefix_column**2) / len(prefix_column)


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

    def release(self, state: Any, sums: RoundSums, draws: tf.Tensor) -> tuple[Any, Release]:
        buffers, noise = self.noise.step(state.buffers, draws, tf.experimental.numpy)
        return super().release(state._replace(buffers=buffers), sums, noise)
