"""Buffered linear Toeplitz noise, for clients who take turns (arXiv 2408.08868)."""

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
from tff_clientdp.privacy.participation import Participation, TakingTurns
from tff_clientdp.privacy.schedules import MAX_ROUNDS

_BUFFERS = 4
_ROUNDS_OVER_ALL_TRIALS = 60_000_000
_NEGLIGIBLE = -60  # as a natural logarithm


@dataclass(frozen=True)
class BLT(CorrelatedNoise):
    """M has c₀ = 1 and cₜ = Σⱼ wⱼ θⱼ^(t−1). `noise_multiplier` is the deviation of Z.

    Args:
        rounds: A factory refuses a round past these.
        min_separation: The fewest rounds between a client's turns, where neighbours are 1 apart.
        max_participations: The most turns of a client.
        decays: θ. Left out, it is optimised with `weights` for the least noise in the running sum.
        weights: w.

    >>> len(BLT(100, 50, 2).decays)
    4
    """

    rounds: int
    min_separation: int
    max_participations: int
    decays: Sequence[float] = field(default=(), kw_only=True)
    weights: Sequence[float] = field(default=(), kw_only=True)

    correlation = "blt"
    sentence = TRUSTED_SERVER.format("by a buffered linear Toeplitz matrix")
    samplings = ("min-separation",)

    def __post_init__(self) -> None:
        values: dict[str, Any] = {"rounds": check_count("rounds", self.rounds, at_most=MAX_ROUNDS)}
        values |= {name: check_count(name, getattr(self, name)) for name in TakingTurns.fields}
        given = self.decays, self.weights
        found = given if any(map(len, given)) else _optimised(*values.values())
        # The sensitivity's formula needs a column that is never negative and never rises.
        for name, each in zip(("decays", "weights"), found, strict=True):
            values[name] = tuple(check_number(name, x, at_least=0, at_most=1) for x in each)
        if len(values["decays"]) != len(values["weights"]) or sum(values["weights"]) > 1:
            raise InputError("Give a weight for each decay, and weights that add up to at most 1.")
        for name, value in values.items():
            object.__setattr__(self, name, value)

    @classmethod
    def chosen(cls, choices: Mapping[str, Any]) -> BLT:
        decays, weights = np.reshape(choices.get("noise_filter", (0, 0)), (2, -1)).tolist()
        return BLT(1, 1, 1, decays=decays, weights=weights) if "noise_filter" in choices else _BLANK

    @property
    def is_fitted(self) -> bool:
        return self is not _BLANK

    @property
    def planned_turns(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in TakingTurns.fields}

    @property
    def buffers(self) -> int:
        return len(self.decays)

    def fittings(
        self, participation: Participation, rounds: int, rate: float
    ) -> Iterator[tuple[Participation, Noise]]:
        fitted = BLT(rounds, **participation.facts(rounds))
        yield participation, BLT.chosen(fitted.as_settings())

    def column(self, rounds: int) -> np.ndarray:
        return _column(self.decays, self.weights, rounds)

    def inverse_column(self, rounds: int) -> np.ndarray:
        return _inverse_column(self.decays, self.weights, rounds)

    def charges(self, participation: Participation, multipliers: np.ndarray) -> np.ndarray:
        """The worst client joins first, and then as often as it may."""
        return self.applied(participation.charges(multipliers)) ** 2

    def step(self, buffers: Array, fresh: Array, xp: Any) -> tuple[Array, Array]:
        noise = fresh - xp.matmul(xp.asarray([self.weights], "float64"), buffers)[0]
        return xp.asarray(self.decays, "float64")[:, None] * buffers + noise, noise

    def as_settings(self) -> dict[str, Any]:
        return {"noise_filter": (*self.decays, *self.weights)}


def _column(decays: Any, weights: Any, rounds: int) -> np.ndarray:
    column = np.eye(1, rounds)[0]
    for decay, weight in zip(decays, weights, strict=True):
        # Denormal numbers are very slow, and these terms are far below the rounding.
        lasting = _NEGLIGIBLE / math.log(np.clip(abs(decay), 1e-30, 1 - 1e-12))
        length = min(rounds - 1, math.ceil(lasting) + 1)
        terms = np.full(length, float(decay))
        terms[:1] = weight
        column[1 : length + 1] += np.cumprod(terms)
    return column


def _inverse_column(decays: Any, weights: Any, rounds: int) -> np.ndarray:
    """M⁻¹ is a BLT too, whose decays are the eigenvalues of diag(θ) − √w √wᵀ."""
    roots = np.sqrt(weights)
    eigenvalues, vectors = np.linalg.eigh(np.diag(decays) - np.outer(roots, roots))
    return _column(eigenvalues, -((roots @ vectors) ** 2), rounds)


@functools.lru_cache(maxsize=32)
def _optimised(rounds: int, separation: int, turns: int) -> tuple[list[float], list[float]]:
    """Minimises the running sum's variance times the squared sensitivity."""
    from scipy import optimize, special  # too slow an import for `--help`

    separation = min(separation, rounds)

    def parameters(free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The last share is left over, which keeps the weights' sum below 1.
        return special.expit(free[:_BUFFERS]), special.softmax([*free[_BUFFERS:], 0])[:-1]

    def loss(free: np.ndarray) -> float:
        column = np.pad(_column(*parameters(free), rounds), (0, -rounds % separation))
        moved = column.reshape(-1, separation).cumsum(axis=0)
        moved[turns:] -= moved[:-turns].copy()
        error = running_error(np.cumsum(_inverse_column(*parameters(free), rounds)))
        return math.log(np.sum(moved.ravel()[:rounds] ** 2) * error)

    logits = np.linspace(0, math.log(min(rounds, 4 * separation) + 1), _BUFFERS)
    found = optimize.minimize(
        loss,
        np.concatenate([logits, -1 - logits / 2]),
        method="L-BFGS-B",
        bounds=[(-16, 16)] * (2 * _BUFFERS),
        options={"maxfun": min(_ROUNDS_OVER_ALL_TRIALS // rounds, 3000), "ftol": 1e-7},
    )
    # Rounding down keeps the limits, and drops the digits that differ by machine.
    decays, weights = (np.floor(each * 1e8) / 1e8 for each in parameters(found.x))
    return decays.tolist(), weights.tolist()


_BLANK = BLT(1, 1, 1, decays=[0], weights=[0])
