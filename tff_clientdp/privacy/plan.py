"""The one source of privacy facts: the sampler, the noise and ε all read the same plan."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tff_clientdp.errors import InputError, check_choice, check_count, check_number
from tff_clientdp.privacy.clipping import AdaptiveClipping, Clipping
from tff_clientdp.privacy.noise import IndependentNoise, Noise
from tff_clientdp.privacy.participation import MAX_CLIENTS, Participation, PoissonSampling
from tff_clientdp.privacy.schedules import checked_floats

ACCOUNTANTS = ("pld", "rdp", "moments", "tf-privacy")


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run's ε: its parts, and one entry for each round.

    Attributes:
        clients: The public slots. Under Poisson sampling ε depends only on the rate, so a plan
            for an unknown population has 1 here and the rates as its cohorts.
        clients_per_round: The expected cohort, which is also the mean's denominator.
        noise_multipliers: The noise's standard deviation over the clip norm.
    """

    clients: int
    clients_per_round: tuple[float, ...]
    noise_multipliers: tuple[float, ...]
    delta: float
    participation: Participation = field(default_factory=PoissonSampling)
    clipping: Clipping = field(default_factory=AdaptiveClipping)
    accountant: str = "pld"
    noise: Noise = field(default_factory=IndependentNoise)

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
