"""The one source of privacy facts: the sampler, the noise and ε all read the same plan."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.errors import InputError, check_choice, check_count, check_number
from tff_clientdp.jsonable import as_json
from tff_clientdp.privacy.clipping import AdaptiveClipping, Clipping
from tff_clientdp.privacy.mechanisms import parts_of
from tff_clientdp.privacy.mechanisms.gaussian import IndependentNoise, Noise
from tff_clientdp.privacy.participation import MAX_CLIENTS, Participation, PoissonSampling
from tff_clientdp.privacy.schedules import checked_floats, compact

ACCOUNTANTS = ("pld", "rdp", "moments", "tf-privacy")
# Each client is in just one of the last two groups, by its own coin.
EVERYONE, TRAINING, HELD_OUT = "all clients", "the training clients", "the held-out clients"


@dataclass(frozen=True)
class Allowance:
    """What a release beside the training rounds may spend.

    Attributes:
        clients: The group that it reads.
        cost: That of Gaussian noise, which is 1/z² for the noise multiplier z.
        epsilon: That of a release with no δ. It comes first, and is added to the others' ε.
        is_shared: Whether it is made once, before all the runs of a study or a search.
        after_round: Otherwise, how many rounds come before it.
    """

    name: str
    clients: str
    cost: float = 0.0
    epsilon: float = 0.0
    is_shared: bool = False
    after_round: int = 0


class Search(NamedTuple):
    """The search that a run is part of: its mean number of runs, and the plans that they draw.

    `budget` is the whole search's, and stands in for that of `Plan`.
    """

    expected_runs: float
    plans: tuple[Plan, ...]
    budget: float | None = None


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run's ε: its rounds, and every other release.

    Attributes:
        clients: The public slots. Under Poisson sampling ε depends only on the rate, so a plan
            for an unknown population has 1 here and the rates as its cohorts.
        clients_per_round: The expected cohort, which is also the mean's denominator.
        noise_multipliers: The noise's standard deviation over the clip norm.
        names_delta: The part of δ that pays for publishing names.
        budget: Where earlier releases decided the size of later ones, only the budget that was
            fixed before them is proved. It is then the plan's ε.
        is_counted: Whether `clients` is a noised count, and no number of public slots.
        is_extended: Whether rounds were added after the run began.
    """

    clients: int
    clients_per_round: tuple[float, ...]
    noise_multipliers: tuple[float, ...]
    delta: float
    participation: Participation = field(default_factory=PoissonSampling)
    clipping: Clipping = field(default_factory=AdaptiveClipping)
    accountant: str = "pld"
    noise: Noise = field(default_factory=IndependentNoise)
    allowances: tuple[Allowance, ...] = ()
    names_delta: float = 0.0
    budget: float | None = None
    is_counted: bool = False
    is_extended: bool = False
    search: Search | None = None

    def __post_init__(self) -> None:
        check_choice("accountant", self.accountant, ACCOUNTANTS)
        # dp-accounting miscounts fields that are not plain Python numbers.
        for name, value in {
            "clients": check_count("clients", self.clients, at_most=MAX_CLIENTS),
            "clients_per_round": checked_floats("clients_per_round", self.clients_per_round),
            "noise_multipliers": checked_floats("noise_multiplier", self.noise_multipliers),
            "delta": check_number("delta", self.delta, above=0, below=1),
        }.items():
            object.__setattr__(self, name, value)
        if len(self.clients_per_round) != self.rounds:
            raise InputError(
                f"clients_per_round has {len(self.clients_per_round):,} rounds and "
                f"noise_multipliers has {self.rounds:,}. Give both one value for each round."
            )
        for cohort in set(self.clients_per_round):
            self.participation.check_cohort(cohort, self.clients)

    @classmethod
    def from_json(cls, stored: dict[str, Any], clipping: Clipping | None = None) -> Plan:
        """A rule may be the user's own object, so it isn't stored. ε doesn't depend on it."""
        values = dict(stored)
        rounds, choices = values.pop("rounds"), dict(values.pop("choices"))
        for name in ("clients_per_round", "noise_multipliers"):
            values[name] = tuple(np.resize(values[name], rounds).tolist())
        parts = parts_of(choices.pop("sampling"), choices)
        rate = max(values["clients_per_round"], default=1) / values["clients"]
        search = values.pop("search")
        values["allowances"] = tuple(Allowance(**each) for each in values["allowances"])
        return cls(
            participation=parts.participation.arranged(parts.choices, rate),
            clipping=clipping or AdaptiveClipping(),
            noise=parts.noise,
            search=search
            and Search(**search | {"plans": tuple(map(cls.from_json, search["plans"]))}),
            **values,
        )

    def to_json(self) -> dict[str, Any]:
        """Schedules that never change are one number, and the parts are their settings."""
        parts = ("participation", "clipping", "noise")
        plain = {name: value for name, value in vars(self).items() if name not in parts}
        if self.search:
            plans = [plan.to_json() for plan in self.search.plans]
            plain["search"] = self.search._asdict() | {"plans": plans}
        plain |= {name: compact(plain[name]) for name in ("clients_per_round", "noise_multipliers")}
        return as_json(
            plain | {"rounds": self.rounds, "choices": self.choices() | self.noise.facts()}
        )

    @property
    def rounds(self) -> int:
        return len(self.noise_multipliers)

    def first(self, rounds: int) -> Plan:
        """Returns the plan of a run that stops after `rounds`, which may be 0."""
        end = check_count("rounds", rounds, at_least=0, at_most=self.rounds)
        return replace(
            self,
            clients_per_round=self.clients_per_round[:end],
            noise_multipliers=self.noise_multipliers[:end],
        )

    @property
    def training(self) -> Plan:
        """The rounds alone."""
        return replace(self, allowances=(), names_delta=0.0, budget=None, search=None)

    @property
    def is_more_than_training(self) -> bool:
        return bool(self.allowances or self.search)

    @property
    def pure_epsilon(self) -> float:
        return sum(each.epsilon for each in self.allowances)

    def cost(self, group: str) -> float:
        """Returns the cost of the Gaussian releases, beside the rounds, that read a group."""
        return sum(each.cost for each in self.allowances if each.clients in (EVERYONE, group))

    def allowance(self, name: str) -> float:
        """Returns the cost of the release of this name after the last round, if there is one."""
        return sum(
            a.cost for a in self.allowances if (a.name, a.after_round) == (name, self.rounds)
        )

    def check_proof(self) -> None:
        """Refuses parts that have no ε together."""
        self.noise.check_sampling(self.participation)
        self.noise.check(self.clipping, self.noise_multipliers, self.clients_per_round)

    @property
    def deviations(self) -> np.ndarray:
        """What each round adds, in quadrature, to the noise of the running sum. In clip norms."""
        return self.noise_multipliers * np.sqrt(self.noise.gains(np.array(self.clients_per_round)))

    @property
    def running_sum_noise(self) -> float:
        """That noise, as a root mean square over the rounds. It is a proxy for accuracy."""
        lasting = np.arange(self.rounds, 0, -1) / self.rounds
        return math.hypot(*self.deviations * np.sqrt(lasting))

    def choices(self) -> dict[str, Any]:
        """Returns the settings that give these very parts again."""
        return (
            {"sampling": self.participation.name}
            | vars(self.participation)
            | (self.noise.as_settings())
        )

    @property
    def is_noised(self) -> bool:
        """Whether every round has noise, so that there is an ε, if only a nominal one."""
        return self.clipping.bounds_updates and 0 not in self.noise_multipliers

    @property
    def no_guarantee(self) -> str | None:
        """Why this plan gives no privacy guarantee, or None where it gives one."""
        if self.clipping.bounds_updates and not self.is_noised:
            return "A noise multiplier of 0 adds no noise, so there is no privacy guarantee."
        return self.clipping.no_guarantee
