"""Banded noise, under cyclic Poisson sampling or for clients who take turns (arXiv 2306.08153).

Columns that are at least `bands` apart share no row. So a client's k turns move the release by at
most √k, whichever way its updates point, and cost just what they do under independent noise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.privacy.clipping import Array
from tff_clientdp.privacy.mechanisms.correlated import (
    TRUSTED_SERVER,
    CorrelatedNoise,
    running_error,
)
from tff_clientdp.privacy.mechanisms.gaussian import Noise
from tff_clientdp.privacy.participation import CyclicPoisson, Participation, TakingTurns
from tff_clientdp.privacy.schedules import MAX_ROUNDS

MAX_BANDS = 2048
# Each band is a model-sized buffer to read and write in every round.
_USUAL_BANDS = (1, 2, 4, 8, 16, 32)
# A trial of the optimiser takes about rounds × bands products.
_PRODUCTS_OVER_ALL_TRIALS = 2_560_000_000


@dataclass(frozen=True)
class Banded(CorrelatedNoise):
    """M has `bands` bands and columns of norm 1. `noise_multiplier` is the deviation of Z.

    Args:
        rounds: A factory refuses a round past these.
        bands: Under turns, at most the `min_separation`. The server keeps one buffer fewer.
        coefficients: The column, at any scale. Left out, it is optimised for the running sum.

    >>> Banded(100, 1).column(3)
    array([1., 0., 0.])
    """

    rounds: int
    bands: int
    coefficients: Sequence[float] = field(default=(), kw_only=True)

    correlation = "banded"
    sentence = TRUSTED_SERVER.format("by a matrix of {bands:,} bands")
    samplings = ("cyclic-poisson", "min-separation")
    fields = ("bands",)

    def __post_init__(self) -> None:
        rounds = check_count("rounds", self.rounds, at_most=MAX_ROUNDS)
        bands = check_count("bands", self.bands, at_most=MAX_BANDS)
        found = self.coefficients if len(self.coefficients) else _optimised(rounds, bands)
        column = tuple(check_number("coefficients", each, at_least=0, at_most=1) for each in found)
        if len(column) != bands or column[0] < 1e-3 or max(np.diff(column), default=0) > 0:
            raise InputError("Give a coefficient for each band, falling from a first above 0.001.")
        for name, value in {"rounds": rounds, "bands": bands, "coefficients": column}.items():
            object.__setattr__(self, name, value)

    @classmethod
    def chosen(cls, choices: Mapping[str, Any]) -> Banded:
        if column := choices.get("noise_filter"):
            return Banded(1, len(column), coefficients=column)
        bands = check_count("bands", choices.get("bands", 1), at_most=MAX_BANDS)
        kind = _Unfitted if "bands" in choices else _Unchosen
        return kind(1, bands, coefficients=np.eye(1, bands)[0].tolist())

    @property
    def planned_turns(self) -> dict[str, int]:
        return {"bands": self.bands}

    @property
    def buffers(self) -> int:
        return self.bands - 1

    def sampling_for(self, name: str) -> str:
        return CyclicPoisson.name if name == "poisson" else name

    def check_sampling(self, participation: Participation) -> None:
        super().check_sampling(participation)
        if isinstance(participation, TakingTurns):
            if self.bands > (separation := participation.min_separation):
                raise InputError(
                    f"No ε is proved for {self.bands:,} bands with a min_separation of "
                    f"{separation:,}. Use at most {separation:,} bands, or keep a client's turns "
                    f"{self.bands:,} rounds apart."
                )
        elif participation != CyclicPoisson(self.bands):
            raise InputError(f"Noise of {self.bands:,} bands needs as many groups of clients.")

    def column(self, rounds: int) -> np.ndarray:
        return np.pad(self.coefficients, (0, rounds))[:rounds] / math.hypot(*self.coefficients)

    def inverse_column(self, rounds: int) -> np.ndarray:
        return _solved(self.column(self.bands), np.eye(1, rounds)[0])

    def step(self, buffers: Array, fresh: Array, xp: Any) -> tuple[Array, Array]:
        if not self.buffers:
            return buffers, fresh
        column = self.column(self.bands)
        noise = (fresh - xp.matmul(xp.asarray(column[None, 1:]), buffers)[0]) / column[0]
        return xp.concatenate([noise[None], buffers[:-1]]), noise

    def as_settings(self) -> dict[str, Any]:
        return {"bands": self.bands, "noise_filter": self.coefficients}


class _Unfitted(Banded):
    is_fitted = False

    def fittings(
        self, participation: Participation, rounds: int, rate: float
    ) -> Iterator[tuple[Participation, Noise]]:
        turns = participation if isinstance(participation, TakingTurns) else None
        most = turns.min_separation if turns else math.floor(1 / rate)
        for bands in self._options(min(rounds, most)):
            yield turns or CyclicPoisson(bands), Banded.chosen(Banded(rounds, bands).as_settings())

    def _options(self, most: int) -> list[int]:
        return [self.bands]


class _Unchosen(_Unfitted):
    def _options(self, most: int) -> list[int]:
        return sorted({min(bands, most) for bands in _USUAL_BANDS})


def _solved(column: np.ndarray, series: np.ndarray) -> np.ndarray:
    from scipy import signal  # too slow an import for `--help`

    return signal.lfilter([1.0], column, series)


@functools.lru_cache(maxsize=64)
def _optimised(rounds: int, bands: int) -> list[float]:
    """Searches the ratios of neighbours. At most 1, they keep the inverse from blowing up."""
    from scipy import optimize

    def loss(log_ratios: np.ndarray) -> tuple[float, np.ndarray]:
        column = np.exp(np.cumsum([0, *log_ratios]))
        prefix = _solved(column, np.ones(rounds))
        error, norm = running_error(prefix), column @ column
        weighted = np.pad(np.arange(rounds, 0, -1) / rounds * prefix, (0, bands - 1))
        slopes = 2 * column / norm - 2 * np.correlate(weighted, _solved(column, prefix)) / error
        return math.log(error * norm), np.cumsum((slopes * column)[::-1])[-2::-1].copy()

    if bands == 1:
        return [1.0]
    square_root = np.log(1 - 0.5 / np.arange(1, bands))
    bounds = [(-8, 0)] * (bands - 1)
    options = {"maxfun": min(_PRODUCTS_OVER_ALL_TRIALS // (rounds * bands), 100)}
    found = optimize.minimize(loss, square_root, jac=True, bounds=bounds, options=options)
    return np.exp(np.cumsum([0, *found.x])).round(6).tolist()
