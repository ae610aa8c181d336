"""What every way of choosing cohorts is."""

from __future__ import annotations

from abc import ABC
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.privacy.secret import Secret

if TYPE_CHECKING:
    from dp_accounting import DpEvent

MAX_CLIENTS = 10**12
# A checkpoint holds each slot's place.
MAX_PLACED_CLIENTS = 20_000_000


class Sampler:
    """Draws one run's cohorts.

    Attributes:
        order: The slots' secret places, where a round depends on them. It is all of the state.
    """

    order: np.ndarray = np.zeros(0, np.int32)

    def cohort(self, round_index: int, rng: np.random.Generator | None = None) -> np.ndarray:
        """Returns the sorted slots that join a round. Rounds count from 0."""
        raise NotImplementedError

    def candidates(self, round_index: int) -> np.ndarray | None:
        """Returns the slots that an observer may know to be due. None stands for all."""
        return None


@dataclass(frozen=True)
class Participation(ABC):
    """A way of drawing cohorts from public slots.

    Attributes:
        hides: What the guarantee hides about a client.
        sentence: For the statement, with the fields `cohort`, `rate` and those of `facts`.
        secrecy: What the guarantee assumes of an observer.
        shift: How many clip norms a neighbour can move a sum by.
        exact_cohorts: Whether a cohort has just its planned size.
        needs_population: Whether ε depends on more than the rate.
        fields: The settings that it takes.
    """

    name: ClassVar[str]
    hides: ClassVar[str] = "whether that client gave its records or none"
    sentence: ClassVar[str]
    secrecy: ClassVar[str] = "Who joined each round stays secret."
    shift: ClassVar[int] = 1
    exact_cohorts: ClassVar[bool] = False
    needs_population: ClassVar[bool] = False
    fields: ClassVar[tuple[str, ...]] = ()

    def arranged(self, choices: Mapping[str, Any], rate: float) -> Participation:
        """Returns this kind with its settings, where the largest cohort has this share."""
        return self

    def usual_cohort(self, choices: Mapping[str, Any], clients: int, cohort: float) -> float:
        """Returns the default cohort, from the one that Poisson sampling would have."""
        return cohort

    def sampler(self, clients: int, cohorts: Sequence[float], order: Order) -> Sampler:
        raise NotImplementedError

    def sampler_by_coins(self, slots: int, cohorts: Sequence[float], coins: np.ndarray) -> Sampler:
        """Returns a sampler of the clients themselves, where `slots` is only a noised count.

        Each client has a secret coin in [0, 1), and no other client has a say in when it joins.
        """
        raise NotImplementedError

    def is_sampled(self, rate: object) -> bool:
        """Whether ε rests on secret sampling. `rate` is the cohort's share, where that is known."""
        return True

    def sampled(self, event: DpEvent, clients: int, cohort: float) -> DpEvent:
        """Returns what a round's release costs, given that its cohort was drawn in this way."""
        raise InputError(f"No ε is proved for {self.name} sampling. Use poisson or fixed.")

    def charges(self, multipliers: np.ndarray) -> np.ndarray:
        """Returns how often each round's event counts. Every prefix bounds the rounds in it."""
        return np.ones(len(multipliers), int)

    def facts(self, rounds: int) -> dict[str, Any]:
        return {}

    def places_filled(self, clients: int, cohorts: Sequence[float]) -> float:
        """Returns the expected number of updates in all rounds."""
        return sum(cohorts)

    def concern(self, clients: int, cohorts: Sequence[float]) -> str | None:
        """Says why cohorts will fall short of their planned size, if they will."""
        return None

    def cohort_at(self, rate: float, clients: int) -> float:
        if self._counts_heads(clients):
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
        if self._counts_heads(clients) and not cohort.is_integer():
            raise InputError(
                f"clients_per_round must be a whole number under {self.name} sampling, "
                f"not {cohort!r}."
            )

    def _counts_heads(self, clients: int) -> bool:
        """A plan for an unknown population has one client, and rates for cohorts."""
        return self.exact_cohorts and (clients > 1 or self.needs_population)


# The slots' places, or a generator to draw them from.
Order = np.ndarray | Sequence[int] | np.random.Generator | None


def placed(clients: int, order: Order) -> np.ndarray:
    """Returns each place's slot. A random place tells nothing of a client's rank."""
    clients = check_count("clients", clients, at_most=MAX_PLACED_CLIENTS)
    if order is None or isinstance(order, np.random.Generator):
        return or_fresh(order).permutation(clients).astype(np.int32)
    if not np.array_equal(np.sort(order), np.arange(clients)):
        raise InputError(f"order must hold each of the {clients:,} clients' numbers once.")
    return np.array(order, np.int32)


def or_fresh(rng: np.random.Generator | None) -> np.random.Generator:
    return Secret.from_seed(None).generator("cohort") if rng is None else np.random.default_rng(rng)
