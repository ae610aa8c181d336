"""The noise that hides a client, and what a round with it costs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from tff_clientdp.privacy.participation import Participation

if TYPE_CHECKING:
    from dp_accounting import DpEvent


class NoiseSplit(NamedTuple):
    """How a round's noise multiplier is shared between the updates and the rule's statistics."""

    update_multiplier: float
    count_stddev: float


@dataclass(frozen=True)
class Noise(ABC):
    """Who adds which noise. `sentence` says it in the statement."""

    sentence: ClassVar[str]

    @abstractmethod
    def split(self, multiplier: float, cohort: float, statistic_bound: float) -> NoiseSplit:
        """Returns noise for the updates and the statistics that together costs `multiplier`."""

    @abstractmethod
    def event(
        self, multiplier: float, participation: Participation, clients: int, cohort: float
    ) -> DpEvent:
        """Returns all that a round releases as one event, or refuses the participation."""


class IndependentNoise(Noise):
    sentence = (
        "The server is trusted: it sees each client's update, and adds fresh Gaussian noise to "
        "each round's sums."
    )

    def split(self, multiplier: float, cohort: float, statistic_bound: float) -> NoiseSplit:
        """The statistics get Andrew et al.'s deviation of m/20, but at least 5 z times their bound.

        With that floor every cohort has a split, and the updates' extra noise is at most 2.1%.

        >>> IndependentNoise().split(1.0, 10, 0.5)
        NoiseSplit(update_multiplier=1.02062..., count_stddev=2.5)
        """
        if multiplier == 0 or statistic_bound == 0:
            return NoiseSplit(multiplier, 0.0)
        stddev = max(cohort / 20, 5 * statistic_bound * multiplier)
        share = (multiplier * statistic_bound / stddev) ** 2
        return NoiseSplit(multiplier / math.sqrt(1 - share), stddev)

    def event(
        self, multiplier: float, participation: Participation, clients: int, cohort: float
    ) -> DpEvent:
        from dp_accounting import GaussianDpEvent  # too slow an import for `--help`

        gaussian = GaussianDpEvent(multiplier / participation.shift)
        return participation.sampled(gaussian, clients, cohort)
