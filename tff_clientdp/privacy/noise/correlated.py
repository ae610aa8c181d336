"""Noise that later rounds partly take back (DP-FTRL).

Round t gets z·Cₜ·(M⁻¹Z)ₜ, for a lower-triangular Toeplitz matrix M and standard normal Z. The
rule's statistics get the same filter, so they are paid for at each turn like the update.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tff_clientdp.privacy.clipping.rule import Array
from tff_clientdp.privacy.noise.independent import Noise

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
