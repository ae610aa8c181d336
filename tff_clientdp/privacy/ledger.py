"""One budget for all of a run's releases, which are Gaussian and touch clients without sampling."""

from __future__ import annotations

import functools
import math
from dataclasses import asdict, dataclass, replace
from decimal import ROUND_CEILING, Context
from typing import Any

from scipy.optimize import brentq

from tff_clientdp.privacy.accounting.gaussian import epsilon_between

# Each client is in just one of the last two groups, by its own coin.
EVERYONE, TRAINING, HELD_OUT = "all clients", "the training clients", "the held-out clients"
_DELTA_FOR_NAMES = 0.1


@dataclass(frozen=True)
class Entry:
    """A Gaussian release, whose `cost` is 1/z² for its noise multiplier z.

    Attributes:
        delta: The chance that it publishes a name which only one client holds.
    """

    release: str
    clients: str
    cost: float
    delta: float = 0.0


@dataclass(frozen=True)
class Ledger:
    """A budget, and what has been released or set aside under it. It can't be overdrawn.

    Earlier releases decide what later ones cost. So the guarantee is the budget, which was fixed
    first, and never the smaller sum that a run happens to reach (arXiv 2210.17520).
    """

    epsilon: float
    delta: float
    entries: tuple[Entry, ...] = ()

    def __post_init__(self) -> None:
        names = sum(entry.delta for entry in self.entries)
        is_within = min(self.left(TRAINING), self.left(HELD_OUT)) >= -1e-12 * self.capacity
        if not (is_within and names <= self.delta_for_names):
            raise ValueError(f"The ledger passes its budget of epsilon = {self.epsilon:g}.")

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Ledger:
        entries = tuple(Entry(**entry) for entry in stored["entries"])
        return cls(stored["epsilon"], stored["delta"], entries)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"entries": list(map(asdict, self.entries))}

    def plus(self, *entries: Entry) -> Ledger:
        return replace(self, entries=(*self.entries, *entries))

    @property
    def delta_for_names(self) -> float:
        return _DELTA_FOR_NAMES * self.delta

    @property
    def capacity(self) -> float:
        """The cost that one client can bear in all."""
        return _capacity(self.epsilon, self.delta - self.delta_for_names)

    def left(self, group: str) -> float:
        spent = sum(entry.cost for entry in self.entries if entry.clients in (EVERYONE, group))
        return self.capacity - spent

    def cost_of(self, release: str) -> float:
        return sum(entry.cost for entry in self.entries if entry.release == release)

    def noise_for(self, rounds: int) -> float:
        """Returns the least multiplier of four digits at which training fits into what is left."""
        exact = math.sqrt(rounds / self.left(TRAINING))
        return float(Context(4, ROUND_CEILING).create_decimal(repr(exact)))

    def epsilon_of(self, cost: float) -> float:
        """Returns the ε of Gaussian releases that stand alone."""
        return float(epsilon_between(math.sqrt(cost), self.delta - self.delta_for_names))

    def lines(self) -> list[dict[str, Any]]:
        return [
            {
                "release": entry.release,
                "clients": entry.clients,
                "epsilon": self.epsilon_of(entry.cost),
                "delta": float(f"{self.delta - self.delta_for_names + entry.delta:.12g}"),
                "noise_multiplier": entry.cost**-0.5,
            }
            for entry in self.entries
        ]


@functools.lru_cache(8)
def _capacity(epsilon: float, delta: float) -> float:
    apart = brentq(lambda x: epsilon_between(x, delta) - epsilon, 1e-9, 1e3, xtol=1e-15)
    # The margin covers the search's error, and the rounding of sums of costs.
    return (1 - 1e-6) * apart**2
