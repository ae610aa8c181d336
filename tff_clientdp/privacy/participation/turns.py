"""Clients who take turns. The guarantee needs only two limits, and no secret."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_clientdp.errors import InputError, check_count
from tff_clientdp.privacy.participation.base import Order, Participation, Sampler, placed
from tff_clientdp.privacy.schedules import MAX_ROUNDS, Schedule, as_schedule

if TYPE_CHECKING:
    from dp_accounting import DpEvent


@dataclass(frozen=True)
class TakingTurns(Participation):
    """Rounds i < j are j − i apart. Without a cap, a client has as many turns as fit."""

    min_separation: int = 1
    max_participations: int | None = None

    name = "min-separation"
    sentence = (
        "Clients take turns, up to {cohort} in a round. Each joins at most {max_participations:,} "
        "times, at least {min_separation:,} rounds apart. Sampling amplifies nothing."
    )
    secrecy = (
        "Who joined each round may be public. But who joins, or drops out, doesn't depend on "
        "anyone's records."
    )
    exact_cohorts = True
    fields = ("min_separation", "max_participations")

    def __post_init__(self) -> None:
        for name in self.fields[: 1 + (self.max_participations is not None)]:
            object.__setattr__(self, name, check_count(name, getattr(self, name)))

    def arranged(self, choices: Mapping[str, Any], rate: float) -> TakingTurns:
        # 1 / (m / K) can round to just below a whole number.
        usual = max(math.floor(min(1 / rate, 1e9) * (1 + 1e-14)), 1)
        return TakingTurns(choices.get("min_separation", usual), choices.get("max_participations"))

    def usual_cohort(self, choices: Mapping[str, Any], clients: int, cohort: float) -> float:
        """The largest that keeps the separation, since a larger cohort then costs nothing."""
        separation = choices.get("min_separation") or max(int(clients / cohort), 1)
        if "max_participations" in choices and choices.get("rounds"):
            spread = math.ceil(choices["rounds"] / choices["max_participations"])
            separation = max(separation, spread)
        return max(clients // separation, 1)

    def sampler(self, clients: int, cohorts: Sequence[float], order: Order) -> Sampler:
        limits = self.min_separation, self.max_participations
        return TurnSampler(clients, np.ceil(cohorts).tolist(), *limits, order=order)

    def sampler_by_coins(self, slots: int, cohorts: Sequence[float], coins: np.ndarray) -> Sampler:
        turns = self.sampler(slots, cohorts, np.arange(slots))
        return _SharedSlots(turns, (coins * slots).astype(int))

    def is_sampled(self, rate: object) -> bool:
        return False

    def sampled(self, event: DpEvent, clients: int, cohort: float) -> DpEvent:
        return event

    def charges(self, multipliers: np.ndarray) -> np.ndarray:
        """A client has at most one turn in each stretch of b rounds, at worst its dearest."""
        rounds, least = len(multipliers), multipliers.min()
        stretch, costs = min(self.min_separation, rounds), (least / multipliers) ** 2
        dearest = np.maximum.accumulate(
            np.pad(costs, (0, -rounds % stretch)).reshape(-1, stretch), 1
        )
        so_far = np.cumsum(np.diff(dearest, axis=1, prepend=0))[:rounds]
        capped = (self.max_participations or rounds) * np.maximum.accumulate(costs)
        return np.diff(np.minimum(so_far, capped), prepend=0) / costs

    def facts(self, rounds: int) -> dict[str, Any]:
        turns = min(math.ceil(rounds / self.min_separation), self.max_participations or rounds)
        return {"min_separation": self.min_separation, "max_participations": turns}

    def places_filled(self, clients: int, cohorts: Sequence[float]) -> float:
        ends: list[float] = []
        for cohort in cohorts:
            ends.append(self.next_end(ends, clients, cohort))
        return ends[-1] if ends else 0

    def concern(self, clients: int, cohorts: Sequence[float]) -> str | None:
        if (filled := self.places_filled(clients, cohorts)) >= sum(cohorts) * (1 - 1e-9):
            return None
        return (
            f"Within min_separation and max_participations, clients can fill only "
            f"{filled / sum(cohorts):.0%} of the cohorts' places, and ε holds only if the rest "
            "stay empty. Lower clients_per_round, or loosen the limits."
        )

    def next_end(self, ends: Sequence[float], clients: int, cohort: float) -> float:
        """Returns how far a round gets along a queue that holds the clients over and over."""
        rested = ends[-self.min_separation] if len(ends) >= self.min_separation else 0
        last = (self.max_participations or math.inf) * clients
        return min((ends[-1] if ends else 0) + cohort, rested + clients, last)


class TurnSampler(Sampler):
    """Lets clients take turns in a random order. A cohort falls short sooner than break a limit.

    Args:
        clients: The population's size. Cohorts hold numbers below it.
        clients_per_round: The cohort size, or one for each round.
        min_separation: The fewest rounds between a client's turns. By default ⌊K/m⌋.
        max_participations: The most turns of a client. By default as many as fit.
        order: An earlier sampler's `order`. Save it with the model, and pass it after a restart.

    >>> turns = TurnSampler(6, 2, order=[5, 0, 3, 1, 4, 2])
    >>> [turns.cohort(index).tolist() for index in range(4)]
    [[0, 5], [1, 3], [2, 4], [0, 5]]
    """

    def __init__(
        self,
        clients: int,
        clients_per_round: Schedule,
        min_separation: int | None = None,
        max_participations: int | None = None,
        *,
        order: Order = None,
    ) -> None:
        self.order = placed(clients, order)
        self._cohorts = as_schedule("clients_per_round", clients_per_round)
        for cohort in set(self._cohorts):
            TakingTurns().check_cohort(cohort, clients)
        usual = len(self.order) // max(self._cohorts)
        separation: Any = usual if min_separation is None else min_separation
        self._turns = TakingTurns(separation, max_participations)
        self._ends: list[float] = []

    def cohort(self, round_index: int, rng: np.random.Generator | None = None) -> np.ndarray:
        last = len(self._cohorts) - 1 or MAX_ROUNDS
        index = check_count("round_index", round_index, at_least=0, at_most=last)
        while len(self._ends) <= index:
            cohort = self._cohorts[len(self._ends) % len(self._cohorts)]
            self._ends.append(self._turns.next_end(self._ends, len(self.order), cohort))
        places = np.arange(int(self._ends[index - 1]) if index else 0, int(self._ends[index]))
        return np.sort(self.order[places % len(self.order)]).astype(np.int64)

    def candidates(self, round_index: int) -> np.ndarray:
        return self.cohort(round_index)


@dataclass
class _SharedSlots(Sampler):
    """Each client takes the turns of the slot that its coin picks, whoever else picked it."""

    turns: Sampler
    slots: np.ndarray

    def cohort(self, round_index: int, rng: np.random.Generator | None = None) -> np.ndarray:
        return np.flatnonzero(np.isin(self.slots, self.turns.cohort(round_index)))

    def candidates(self, round_index: int) -> np.ndarray:
        return self.cohort(round_index)


def turns_in(log: Sequence[Iterable[Hashable]], clients: int) -> dict[str, int]:
    """Returns the tightest limits that a log of each round's clients keeps.

    >>> turns_in([["a", "b"], ["c"], [], ["a"], ["c"]], 3)
    {'min_separation': 3, 'max_participations': 2}
    """
    latest: dict[Hashable, int] = {}
    turns, separation = Counter[Hashable](), max(len(log), 1)
    for index, cohort in enumerate(log):
        if isinstance(cohort, str | bytes) or not isinstance(cohort, Iterable):
            raise InputError(f"log must list the clients of each round, but has {cohort!r}.")
        for client in cohort:
            # Any other object could differ each time that one client joins.
            if not isinstance(client, str | bytes | Integral):
                raise InputError(f"log must hold ids, as text or whole numbers, not {client!r}.")
            separation = min(separation, index - latest.get(client, -len(log)))
            if not separation:
                raise InputError(f"A client joined round {index} twice, which no ε here covers.")
            latest[client] = index
            turns[client] += 1
    if len(turns) > check_count("clients", clients):
        raise InputError(
            f"log has {len(turns):,} different ids, but there are {clients:,} clients."
        )
    return {"min_separation": separation, "max_participations": max(turns.values(), default=1)}
