"""Fresh Gaussian noise from a trusted server. The other kinds say how they differ from it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.clipping import Clipping
from tff_clientdp.privacy.participation import Participation

if TYPE_CHECKING:
    from dp_accounting import DpEvent

# The statistics take at most this share of a round's sensitivity, and the updates the rest.
STATISTICS_SHARE = 1 / 5


class NoiseSplit(NamedTuple):
    """How a round's noise multiplier is shared between the updates and the rule's statistics."""

    update_multiplier: float
    count_stddev: float


@dataclass(frozen=True)
class Noise:
    """Who adds which noise.

    Attributes:
        correlation: With `trust`, the kind's name in the settings.
        sentence: For the statement, with the fields of `facts`.
        samplings: Those with which it has a proof, the usual one first.
        fields: The settings that it takes.
        is_steady: Whether the proof needs one multiplier and one cohort size for all rounds.
        by_clients: Whether clients add it, so that it matters who is present.
    """

    correlation: ClassVar[str] = "none"
    trust: ClassVar[str] = "central"
    sentence: ClassVar[str]
    samplings: ClassVar[tuple[str, ...]] = ()
    fields: ClassVar[tuple[str, ...]] = ()
    is_steady: ClassVar[bool] = False
    by_clients: ClassVar[bool] = False

    @classmethod
    def chosen(cls, choices: Mapping[str, Any]) -> Noise:
        return cls(**{name: choices[name] for name in cls.fields if name in choices})

    @property
    def title(self) -> str:
        return f"trust {self.trust}" if self.by_clients else f"correlation {self.correlation}"

    @property
    def is_fitted(self) -> bool:
        """If not, it stands in as independent noise until one of its `fittings` is taken."""
        return True

    @property
    def planned_turns(self) -> dict[str, int]:
        """The participation's settings that it was made for."""
        return {}

    def fittings(
        self, participation: Participation, rounds: int, rate: float
    ) -> Iterator[tuple[Participation, Noise]]:
        """Yields the forms that could suit a run, the cheapest first."""
        yield participation, self

    def sampling_for(self, name: str) -> str:
        return name

    def check(
        self, clipping: Clipping, multipliers: Sequence[float], cohorts: Sequence[float]
    ) -> None:
        """Refuses a rule or a schedule with which it has no proof."""
        if self.is_steady and any(len(set(schedule)) > 1 for schedule in (multipliers, cohorts)):
            raise InputError(
                f"With {self.title}, ε is proved only for one noise_multiplier and one cohort "
                "size in all rounds, an extension's too. For a schedule, use correlation none "
                "with trust central or local."
            )
        if clipping.no_guarantee and self != IndependentNoise():
            raise InputError(
                f"With clipping {clipping.name} there is no guarantee, so {self.title} would "
                "protect nothing. Use adaptive or fixed clipping."
            )

    def check_sampling(self, participation: Participation) -> None:
        if participation.name not in self.samplings:
            raise InputError(
                f"No ε is proved for {participation.name} sampling with {self.title}. The nearest "
                f"that has one is {self.title} with {self.samplings[0]} sampling."
            )

    def split(self, multiplier: float, cohort: float, statistic_bound: float) -> NoiseSplit:
        """Returns noise for the updates and the statistics that together costs `multiplier`.

        A server gives the statistics Andrew et al.'s deviation of m/20, but at least 5 z times
        their bound. So every cohort has a split, and the updates' extra noise is at most 2.1%.

        >>> IndependentNoise().split(1.0, 10, 0.5)
        NoiseSplit(update_multiplier=1.02062..., count_stddev=2.5)
        """
        if multiplier == 0 or statistic_bound == 0:
            return NoiseSplit(multiplier, 0.0)
        least = 1 / STATISTICS_SHARE * statistic_bound * multiplier
        stddev = least if self.by_clients else max(cohort / 20, least)
        share = (multiplier * statistic_bound / stddev) ** 2
        return NoiseSplit(multiplier / math.sqrt(1 - share), stddev)

    def event(
        self, multiplier: float, participation: Participation, clients: int, cohort: float
    ) -> DpEvent:
        """Returns all that a round releases, as one event."""
        from dp_accounting import GaussianDpEvent  # too slow an import for `--help`

        gaussian = GaussianDpEvent(multiplier / participation.shift)
        return participation.sampled(gaussian, clients, cohort)

    def charges(self, participation: Participation, multipliers: np.ndarray) -> np.ndarray:
        """Returns how often each round's event counts."""
        return participation.charges(multipliers)

    def gains(self, cohorts: np.ndarray) -> np.ndarray:
        """Returns what each round adds to the running sum's variance, over the multiplier's."""
        return np.ones(len(cohorts))

    @property
    def most_empty_slots(self) -> float:
        """How many public slots may lack a client."""
        return math.inf

    def clients_worth(self, clients: int) -> int:
        """Returns how many clients under a trusted server would give about as good a model."""
        return clients

    def weighed(self, joined: np.ndarray) -> np.ndarray:
        """Multiplies by the inverse of the noise's covariance across rounds, the last axis."""
        return joined

    def bytes_an_update(self, parameters: int) -> int:
        return 4 * parameters

    def facts(self) -> dict[str, Any]:
        """Returns JSON values for the summary, and for `sentence`."""
        named = {"correlation": self.correlation, "trust": self.trust}
        return named | {name: getattr(self, name) for name in self.fields}

    def as_settings(self) -> dict[str, Any]:
        """Returns the choices that give this very noise again."""
        return {name: getattr(self, name) for name in self.fields}


class IndependentNoise(Noise):
    sentence = (
        "The server is trusted: it sees each client's update, and adds fresh Gaussian noise to "
        "each round's sums."
    )
    samplings = ("poisson", "fixed", "min-separation")

    def facts(self) -> dict[str, Any]:
        return {}
