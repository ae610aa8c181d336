"""Cohorts that are drawn afresh, and in secret, for each round."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar, overload

import numpy as np

from tff_clientdp.errors import check_count
from tff_clientdp.privacy.participation.base import (
    MAX_CLIENTS,
    Order,
    Participation,
    Sampler,
    or_fresh,
)

if TYPE_CHECKING:
    from dp_accounting import DpEvent

Client = TypeVar("Client")


class Memoryless(Participation):
    @abstractmethod
    def draw(self, clients: int, cohort: float, rng: np.random.Generator) -> np.ndarray:
        """Returns the sorted slots that join a round."""

    def sampler(self, clients: int, cohorts: Sequence[float], order: Order) -> Sampler:
        return _Afresh(self, clients, cohorts)


@dataclass
class _Afresh(Sampler):
    kind: Memoryless
    clients: int
    cohorts: Sequence[float]

    def cohort(self, round_index: int, rng: np.random.Generator | None = None) -> np.ndarray:
        return self.kind.draw(self.clients, self.cohorts[round_index], or_fresh(rng))


@dataclass
class Independently(Sampler):
    """In round t, each client of the group t mod `cycle` joins with the chance `rates[t]`."""

    groups: np.ndarray
    cycle: int
    rates: np.ndarray

    def cohort(self, round_index: int, rng: np.random.Generator | None = None) -> np.ndarray:
        joins = or_fresh(rng).random(len(self.groups)) < self.rates[round_index]
        return np.flatnonzero(joins & (self.groups == round_index % self.cycle))

    def candidates(self, round_index: int) -> np.ndarray | None:
        return np.flatnonzero(self.groups == round_index % self.cycle) if self.cycle > 1 else None


class PoissonSampling(Memoryless):
    name = "poisson"
    sentence = (
        "Sampling is Poisson: each client joins each round independently, with probability "
        "{rate}, so {cohort} are expected."
    )

    def draw(self, clients: int, cohort: float, rng: np.random.Generator) -> np.ndarray:
        # The same law as a coin for each client, in time that follows the cohort.
        return _subset(clients, rng.binomial(clients, cohort / clients), rng)

    def sampler_by_coins(self, slots: int, cohorts: Sequence[float], coins: np.ndarray) -> Sampler:
        return Independently(np.zeros(len(coins), int), 1, np.array(cohorts) / slots)

    def is_sampled(self, rate: object) -> bool:
        return rate != 1

    def sampled(self, event: DpEvent, clients: int, cohort: float) -> DpEvent:
        from dp_accounting import PoissonSampledDpEvent  # too slow an import for `--help`

        return PoissonSampledDpEvent(cohort / clients, event)


class FixedCohorts(Memoryless):
    name = "fixed"
    hides = "whether that client's records were replaced by any others, or by none"
    sentence = "Cohorts have a fixed size: exactly {cohort}, drawn at random in each round."
    shift = 2
    exact_cohorts = needs_population = True

    def draw(self, clients: int, cohort: float, rng: np.random.Generator) -> np.ndarray:
        return _subset(clients, int(cohort), rng)

    def sampled(self, event: DpEvent, clients: int, cohort: float) -> DpEvent:
        from dp_accounting import SampledWithoutReplacementDpEvent

        return SampledWithoutReplacementDpEvent(clients, int(cohort), event)


@overload
def poisson_cohort(
    clients: int, clients_per_round: float, rng: np.random.Generator | None = None
) -> np.ndarray: ...
@overload
def poisson_cohort(
    clients: Sequence[Client], clients_per_round: float, rng: np.random.Generator | None = None
) -> list[Client]: ...
def poisson_cohort(
    clients: int | Sequence[Client],
    clients_per_round: float,
    rng: np.random.Generator | None = None,
) -> np.ndarray | list[Client]:
    """Lets each client join independently, so that `clients_per_round` come on average.

    The cohort may be empty. Run that round like any other: skipping it breaks the guarantee.

    Args:
        clients: The population's size, to get sorted indices, or its items, to get a list of them.
        clients_per_round: The expected cohort size.
        rng: Leave it out for a fresh draw. Whoever can repeat the draw knows who took part.

    >>> poisson_cohort(["a", "b", "c"], 3)
    ['a', 'b', 'c']
    """
    if isinstance(clients, Sequence) or np.ndim(clients) > 0:
        items: Sequence[Client] = clients  # type: ignore[assignment]
        return [items[index] for index in poisson_cohort(len(items), clients_per_round, rng)]
    population = check_count("clients", clients, at_most=MAX_CLIENTS)
    PoissonSampling().check_cohort(clients_per_round, population)
    return PoissonSampling().draw(population, float(clients_per_round), or_fresh(rng))


def _subset(clients: int, size: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(clients, size, replace=False, shuffle=False))
