"""Who joins each round: Poisson sampling, fixed cohorts, turns, or Poisson sampling in cycles.

Each way draws its own cohorts and says what they cost, so the sampler and ε can't disagree.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tff_clientdp.errors import InputError, check_choice, check_count, check_number
from tff_clientdp.privacy.schedules import MAX_ROUNDS, Schedule, as_schedule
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
        nominal_note: What is said after a nominal ε, which is the paper's.
        shift: How many clip norms a neighbour can move a sum by.
        exact_cohorts: Whether a cohort has just its planned size.
        needs_population: Whether ε depends on more than the rate.
        fields: The settings that it takes.
    """

    name: ClassVar[str]
    hides: ClassVar[str] = "whether that client gave its records or none"
    sentence: ClassVar[str]
    secrecy: ClassVar[str] = "Who joined each round stays secret."
    nominal_note: ClassVar[str] = ", as if sampling were Poisson"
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
    """Each client joins by a secret coin of its own. A cohort may be empty."""

    name, nominal_note = "poisson", ""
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
    """Cohorts of one size. Replacing a client moves a sum by two clip norms, which ε pays for."""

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


def poisson_cohort(
    clients: int | Sequence[Any],
    clients_per_round: float,
    rng: np.random.Generator | None = None,
) -> Any:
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
        items: Any = clients
        return [items[index] for index in poisson_cohort(len(items), clients_per_round, rng)]
    population = check_count("clients", clients, at_most=MAX_CLIENTS)
    PoissonSampling().check_cohort(clients_per_round, population)
    return PoissonSampling().draw(population, float(clients_per_round), or_fresh(rng))


def _subset(clients: int, size: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(clients, size, replace=False, shuffle=False))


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


PARTICIPATIONS: dict[str, Participation] = {
    kind.name: kind for kind in (PoissonSampling(), FixedCohorts(), TakingTurns(), CyclicPoisson())
}


def participation_named(name: str) -> Participation:
    check_choice("sampling", name, PARTICIPATIONS)
    return PARTICIPATIONS[name]
