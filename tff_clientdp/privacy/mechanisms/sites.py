"""Sites that each hold some clients, and each add a share of the noise to their own sums.

Only the total of all shares is ever seen. docs/explanation/sites.md has the proof.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.errors import InputError, check_count
from tff_clientdp.privacy.mechanisms.gaussian import Mechanism, Noise
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.privacy.sums import Key, Noised, NoisedSums, Parts
from tff_clientdp.runtime import tf

MAX_SITES = 1000
# The deviation of one site's noise, in steps of the grid. The sum of 10¹⁰ clients still fits.
GRID_STEPS = 4096
# A cost is rounded down to float32, so that machines whose last bits differ ask for the same.
_ROUNDED_DOWN = 1 - 1e-6


@dataclass(frozen=True)
class SiteNoise(Noise):
    """The shares of any `sites` − `max_colluders` sites add up to the noise that ε rests on."""

    sites: int | None = None
    max_colluders: int = 1

    trust = "sites"
    sentence = (
        "No coordinator is trusted. Each of the {sites} sites adds a share of Gaussian noise to "
        "its own sums, and only the total of all shares can be read. ε holds against whoever runs "
        "the exchange together with up to {max_colluders} of the sites. A client trusts its own "
        "site."
    )
    samplings, fields = ("poisson",), ("sites", "max_colluders")
    trusted = "each client's own site, and most of the others"
    unaudited = "Canaries see all of the noise, and a site knows its own share of it."

    def __post_init__(self) -> None:
        most = (self.sites or MAX_SITES) - 1
        if not 1 <= check_count("max_colluders", self.max_colluders, at_least=0) <= most:
            raise InputError(
                f"max_colluders must be from 1 to {most:,}, one less than the number of sites. "
                "Every site knows its own noise, so it can't be 0."
            )

    @property
    def mechanism(self) -> type[Mechanism]:
        return SiteMechanism

    @property
    def title(self) -> str:
        return f"trust {self.trust}"

    @property
    def honest(self) -> int:
        """An unknown number of sites counts as the fewest, which need the most noise."""
        return self.sites - self.max_colluders if self.sites else 1

    @property
    def gain(self) -> float:
        """The variance of all the shares, over that of the honest ones."""
        return 1 + self.max_colluders / self.honest

    def gains(self, cohorts: np.ndarray) -> np.ndarray:
        return np.full(len(cohorts), self.gain)

    def clients_worth(self, clients: int) -> int:
        return max(int(clients / math.sqrt(self.gain)), 1)

    def bytes_sent(self, parameters: int, updates: int, rounds: int) -> int:
        return 8 * parameters * (self.sites or 0) * rounds


class SiteMechanism(Mechanism):
    """Where no `SiteSums` noises a round, as on the TFF engine, the shares are drawn as a sum."""

    noise: SiteNoise

    def draws(self, secret: Secret, round_index: int, present: int) -> tf.Tensor:
        return math.sqrt(self.noise.gain) * super().draws(secret, round_index, present)

    def stddev_factor(self, rounds_done: tf.Tensor, cohort: tf.Tensor) -> Any:
        return math.sqrt(self.noise.gain)


class Request(NamedTuple):
    """What every site works out for itself, from the plan and the totals so far.

    Attributes:
        label: No two requests of a run have the same.
        clients: The group that it reads.
        about: Whatever else the sites must agree on.
    """

    label: str
    clients: str
    cost: float
    size: int
    about: str = ""


@dataclass(frozen=True, eq=False)
class Sites:
    """The declared sites, all simulated on one table. Real ones exchange their shares instead.

    Attributes:
        own: At a real site, its name.
        coins: At a real site, the secret that decides whom it holds out.
    """

    names: tuple[str, ...]
    own: str | None = None
    coins: bytes | None = None

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    @property
    def facts(self) -> tuple[str, ...]:
        """For the statement."""
        return (
            f"The sites were declared: {', '.join(self.names)}. They are simulated in one program, "
            "which holds all of their records.",
        )

    def total(self, request: Request, share: np.ndarray) -> np.ndarray:
        """Returns the sum of all sites' shares modulo 2⁶⁴, given that of those which are here."""
        return share

    def agreed(self, label: str, values: np.ndarray, about: str = "") -> np.ndarray:
        """Returns the first site's numbers. They must follow from no record but by a sum."""
        return values


class SiteSums(NoisedSums):
    """Takes the sums over the clients who are here, and answers for those of all sites."""

    def __init__(
        self,
        secret: Secret,
        purpose: str,
        allowance: float,
        clients: str,
        sites: Sites,
        colluders: int,
    ) -> None:
        super().__init__(secret, f"{purpose}, sum", allowance)
        self._clients, self._sites = clients, sites
        self._noise = SiteNoise(len(sites.names), colluders)
        self.gain = self._noise.gain

    def names(
        self, name: str, cost: float, votes: Parts, keys: Sequence[Key], most: int, delta: float
    ) -> dict[Key, float]:
        """Names can't be summed, so none is ever published."""
        return {}

    def noised(self, label: str, cost: float, sums: np.ndarray, bound: float) -> Noised:
        cost = float(np.float32(cost * _ROUNDED_DOWN))
        step = bound / math.sqrt(cost * self._noise.honest) / GRID_STEPS
        share = np.zeros(sums.size, np.uint64)
        # In a simulation one share holds all the sums, which leaves the total's law as it is.
        for site in range(1 if self._sites.own else len(self._sites.names)):
            own = GRID_STEPS * self.normal(f"{label} {site}", sums.size)
            own = own + sums.ravel() / step * (site == 0)
            share += np.rint(own).astype(np.int64).view(np.uint64)
        total = self._sites.total(Request(label, self._clients, cost, sums.size), share)
        values = step * total.view(np.int64).reshape(sums.shape)
        return Noised(values, bound * math.sqrt(self.gain / cost))
