"""Who joins each round, and which neighbours that protects."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar, overload

import numpy as np

from tff_clientdp.errors import InputError, check_choice, check_count, check_number
from tff_clientdp.privacy.secret import Secret

if TYPE_CHECKING:
    from dp_accounting import DpEvent

MAX_CLIENTS = 10**12

Client = TypeVar("Client")


@dataclass(frozen=True)
class Participation(ABC):
    """A way of drawing cohorts from public slots.

    Attributes:
        hides: What the guarantee hides about a client.
        sentence: For the statement, with the fields `cohort` and `rate`.
        shift: How many clip norms a neighbour can move a sum by.
        exact_cohorts: Whether a cohort has just its planned size, and so needs the population.
    """

    name: ClassVar[str]
    hides: ClassVar[str]
    sentence: ClassVar[str]
    shift: ClassVar[int]
    exact_cohorts: ClassVar[bool]

    @abstractmethod
    def draw(self, clients: int, cohort: float, rng: np.random.Generator) -> np.ndarray:
        """Returns the sorted slots that join a round."""

    def sampled(self, event: DpEvent, clients: int, cohort: float) -> DpEvent:
        """Returns what a round's release costs, given that its cohort was drawn in this way."""
        raise InputError(f"No ε is proved for {self.name} sampling. Use poisson or fixed.")

    def cohort_at(self, rate: float, clients: int) -> float:
        if self.exact_cohorts:
            return float(max(1, round(rate * clients)))
        # 15 digits turn 0.07 × 100 into 7, not 7.000000000000001.
        return float(f"{rate * clients:.15g}")

    def check_cohort(self, clients_per_round: float, clients: int) -> None:
        cohort = check_number("clients_per_round", clients_per_round, above=0)
        if cohort > clients:
            raise InputError(
                f"clients_per_round must be at most the number of clients, {clients:,}, "
                f"not {cohort:,.15g}."
            )
        if self.exact_cohorts and not cohort.is_integer():
            raise InputError(
                f"clients_per_round must be a whole number under {self.name} sampling, "
                f"not {cohort!r}."
            )


class PoissonSampling(Participation):
    name = "poisson"
    hides = "whether that client gave its records or none"
    sentence = (
        "Sampling is Poisson: each client joins each round independently, with probability "
        "{rate}, so {cohort} are expected."
    )
    shift = 1
    exact_cohorts = False

    def draw(self, clients: int, cohort: float, rng: np.random.Generator) -> np.ndarray:
        # The same law as a coin for each client, in time that follows the cohort.
        return _subset(clients, rng.binomial(clients, cohort / clients), rng)

    def sampled(self, event: DpEvent, clients: int, cohort: float) -> DpEvent:
        from dp_accounting import PoissonSampledDpEvent  # too slow an import for `--help`

        return PoissonSampledDpEvent(cohort / clients, event)


class FixedCohorts(Participation):
    name = "fixed"
    hides = "whether that client's records were replaced by any others, or by none"
    sentence = "Cohorts have a fixed size: exactly {cohort}, drawn at random in each round."
    shift = 2
    exact_cohorts = True

    def draw(self, clients: int, cohort: float, rng: np.random.Generator) -> np.ndarray:
        return _subset(clients, int(cohort), rng)

    def sampled(self, event: DpEvent, clients: int, cohort: float) -> DpEvent:
        from dp_accounting import SampledWithoutReplacementDpEvent

        return SampledWithoutReplacementDpEvent(clients, int(cohort), event)


PARTICIPATIONS = {kind.name: kind for kind in (PoissonSampling(), FixedCohorts())}


def participation_named(name: str) -> Participation:
    check_choice("sampling", name, PARTICIPATIONS)
    return PARTICIPATIONS[name]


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
    rng = Secret.from_seed(None).generator("cohort") if rng is None else np.random.default_rng(rng)
    return PoissonSampling().draw(population, float(clients_per_round), rng)


def _subset(clients: int, size: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(clients, size, replace=False, shuffle=False))
