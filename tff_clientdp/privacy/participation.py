"""Draws each round's cohort exactly as the accountant assumes."""

from collections.abc import Sequence
from typing import TypeVar, overload

import numpy as np

from tff_clientdp.errors import check_count
from tff_clientdp.privacy.plan import MAX_CLIENTS, Plan, check_cohort
from tff_clientdp.privacy.secret import Secret

Client = TypeVar("Client")


def sample_cohort(plan: Plan, round_index: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the sorted indices of the clients who join a round, counted from 0."""
    index = check_count("round_index", round_index, at_least=0, at_most=plan.rounds - 1)
    cohort = plan.clients_per_round[index]
    if plan.sampling == "fixed":
        return _subset(plan.clients, int(cohort), rng)
    return _poisson_subset(plan.clients, cohort, rng)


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
    check_cohort(clients_per_round, population, "poisson")
    rng = Secret.from_seed(None).generator("cohort") if rng is None else np.random.default_rng(rng)
    return _poisson_subset(population, float(clients_per_round), rng)


def _poisson_subset(clients: int, expected: float, rng: np.random.Generator) -> np.ndarray:
    # The same law as a coin for each client, in time that follows the cohort.
    return _subset(clients, rng.binomial(clients, expected / clients), rng)


def _subset(clients: int, size: int, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(clients, size, replace=False, shuffle=False))
