"""Poisson sampling from fixed groups in turn, as banded noise needs (arXiv 2306.08153)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_clientdp.errors import InputError, check_count
from tff_clientdp.privacy.participation.base import Order, Participation, Sampler, or_fresh, placed
from tff_clientdp.privacy.participation.sampled import Independently, PoissonSampling

if TYPE_CHECKING:
    from dp_accounting import DpEvent


@dataclass(frozen=True)
class CyclicPoisson(Participation):
    """Round t samples group t mod `bands`, at `bands` times the rate."""

    bands: int = 1

    name = "cyclic-poisson"
    sentence = (
        "Sampling is cyclic Poisson: the clients fall into {bands:,} groups, which take the rounds "
        "in turn. In its group's round each client joins independently, so {cohort} are expected."
    )
    fields = ("bands",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "bands", check_count("bands", self.bands))

    def arranged(self, choices: Mapping[str, Any], rate: float) -> CyclicPoisson:
        return CyclicPoisson(choices.get("bands", 1))

    def sampler(self, clients: int, cohorts: Sequence[float], order: Order) -> Sampler:
        return CyclicSampler(clients, cohorts[0], self.bands, order=order)

    def sampler_by_coins(self, slots: int, cohorts: Sequence[float], coins: np.ndarray) -> Sampler:
        rates = self.bands * np.array(cohorts) / slots
        return Independently((coins * self.bands).astype(int), self.bands, rates)

    def sampled(self, event: DpEvent, clients: int, cohort: float) -> DpEvent:
        return PoissonSampling().sampled(event, clients, min(self.bands * cohort, clients))

    def charges(self, multipliers: np.ndarray) -> np.ndarray:
        return (np.arange(len(multipliers)) % self.bands == 0).astype(int)

    def facts(self, rounds: int) -> dict[str, Any]:
        return {"bands": self.bands}

    def check_cohort(self, clients_per_round: float, clients: int) -> None:
        super().check_cohort(clients_per_round, clients)
        if self.bands * clients_per_round > clients * (1 + 1e-14):
            raise InputError(
                f"With {self.bands:,} bands, a group is too small for the cohort. Use at most "
                f"{int(clients / clients_per_round):,}, or sample fewer clients."
            )


class CyclicSampler(Sampler):
    """Draws the cohorts for `Banded` noise. The arguments are as for `TurnSampler`.

    >>> groups = CyclicSampler(4, 2, bands=2, order=[3, 0, 1, 2])
    >>> groups.cohort(0).tolist(), groups.cohort(1).tolist()
    ([1, 3], [0, 2])
    """

    def __init__(
        self, clients: int, clients_per_round: float, bands: int, *, order: Order = None
    ) -> None:
        self.order, groups = placed(clients, order), CyclicPoisson(bands)
        groups.check_cohort(clients_per_round, clients)
        self._bands, self._rate = groups.bands, min(bands * clients_per_round / clients, 1.0)

    def cohort(self, round_index: int, rng: np.random.Generator | None = None) -> np.ndarray:
        group, rng = self.candidates(round_index), or_fresh(rng)
        joined = rng.choice(group, rng.binomial(len(group), self._rate), replace=False)
        return np.sort(joined).astype(np.int64)

    def candidates(self, round_index: int) -> np.ndarray:
        first = check_count("round_index", round_index, at_least=0) % self._bands
        return self.order[first :: self._bands]
