"""The one source of privacy facts: the sampler, the noise and ε all read the same plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np

from tff_clientdp.errors import InputError, check_choice, check_count, check_number
from tff_clientdp.privacy.clipping import AdaptiveClipping, Clipping, MedianClipping

MAX_ROUNDS = 100_000
MAX_CLIENTS = 10**12
SAMPLINGS = ("poisson", "fixed")
ACCOUNTANTS = ("pld", "rdp", "moments", "tf-privacy")

Schedule = float | Sequence[float]


def as_schedule(name: str, value: Schedule | np.ndarray) -> tuple[float, ...]:
    """Returns one number, or one for each round, as a tuple of finite floats of at least 0.

    >>> as_schedule("noise_multiplier", 1), as_schedule("noise_multiplier", [2, 1.5])
    ((1.0,), (2.0, 1.5))
    """
    given = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        given = [given]
    if len(given) == 0:
        raise InputError(f"{name} is empty. Give one number, or one for each round.")
    return _checked_floats(name, given)


def _checked_floats(name: str, values: Sequence[float]) -> tuple[float, ...]:
    if len(values) > MAX_ROUNDS:
        raise InputError(f"{name} has {len(values):,} rounds; the limit is {MAX_ROUNDS:,}.")
    # The first test only saves time: searches build many long plans.
    return tuple(
        value
        if type(value) is float and 0 <= value < math.inf
        else check_number(name, value, at_least=0)
        for value in values
    )


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run's ε, with one entry for each round.

    Attributes:
        clients: The population, taken as public. Under Poisson sampling ε depends only on the
            rate, so a plan for an unknown population has 1 here and the rates as its cohorts.
        clients_per_round: The expected cohort, which is also the mean's denominator.
        noise_multipliers: The noise's standard deviation over the clip norm.
        sampling: `poisson` protects a client's presence; `fixed`, its replacement by another.
        clipping: None is plain federated averaging.
    """

    clients: int
    clients_per_round: tuple[float, ...]
    noise_multipliers: tuple[float, ...]
    delta: float
    sampling: str = "poisson"
    clipping: Clipping | None = field(default=AdaptiveClipping())
    accountant: str = "pld"

    def __post_init__(self) -> None:
        check_choice("sampling", self.sampling, SAMPLINGS)
        check_choice("accountant", self.accountant, ACCOUNTANTS)
        if self.clipping is not None and not isinstance(self.clipping, get_args(Clipping)):
            raise InputError(
                "clipping must be FixedClipping, AdaptiveClipping, MedianClipping or None, "
                f"not {self.clipping!r}."
            )
        # dp-accounting miscounts fields that are not plain Python numbers.
        for name, value in {
            "clients": check_count("clients", self.clients, at_most=MAX_CLIENTS),
            "clients_per_round": _checked_floats("clients_per_round", self.clients_per_round),
            "noise_multipliers": _checked_floats("noise_multiplier", self.noise_multipliers),
            "delta": check_number("delta", self.delta, above=0, below=1),
        }.items():
            object.__setattr__(self, name, value)
        if len(self.clients_per_round) != self.rounds:
            raise InputError(
                f"clients_per_round has {len(self.clients_per_round):,} rounds and "
                f"noise_multipliers has {self.rounds:,}. Give both one value for each round."
            )
        for cohort in set(self.clients_per_round):
            check_cohort(cohort, self.clients, self.sampling)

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
    def no_guarantee(self) -> str | None:
        """Why this plan gives no privacy guarantee, or None where it gives one."""
        if self.clipping is None:
            return "Updates are neither clipped nor noised, so there is no privacy guarantee."
        if 0 in self.noise_multipliers:
            return "A noise multiplier of 0 adds no noise, so there is no privacy guarantee."
        if isinstance(self.clipping, MedianClipping):
            return (
                "Median clipping releases the median norm without noise, so there is no "
                "privacy guarantee and its ε is only nominal."
            )
        return None


def check_cohort(clients_per_round: float, clients: int, sampling: str) -> None:
    """Refuses a cohort size that can't be drawn from `clients`."""
    cohort = check_number("clients_per_round", clients_per_round, above=0)
    if cohort > clients:
        raise InputError(
            f"clients_per_round must be at most the number of clients, {clients:,}, "
            f"not {cohort:,.15g}."
        )
    if sampling == "fixed" and not cohort.is_integer():
        raise InputError(
            f"clients_per_round must be a whole number under fixed sampling, not {cohort!r}."
        )
