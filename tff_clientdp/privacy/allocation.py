"""Shares a budget out among the statistics. The shares affect only accuracy."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tff_clientdp.privacy.sums import ExactSums, Sums

# Labels, categories or words, and units each get this share of the δ that pays for names.
_LISTS_OF_NAMES = 3


class Share(NamedTuple):
    """A statistic wants the clients to number `signal` deviations of its noise, for each column.

    It gets between the shares `least` and `most` of the budget.
    """

    name: str
    signal: float
    least: float
    most: float

    def of(self, capacity: float, clients: float, columns: float = 1) -> float:
        """Returns its cost, where one client can bear the cost `capacity` in all."""
        wanted = columns * (self.signal / clients) ** 2
        return min(max(wanted, self.least * capacity), self.most * capacity)


# The largest shares that one kind of data can take add up to under 0.9, so training gets some.
KINDS = Share("the columns' kinds", 14, 0.001, 0.08)
UNITS = Share("the columns' units", 10, 0.001, 0.01)
CLASSES = Share("the label set", 400, 0.005, 0.16)
UNNAMED = Share("the share of other labels", 60, 0.001, 0.06)
TARGET = Share("the target's scale", 60, 0.005, 0.2)
SCALES = Share("the centres and scales", 80, 0.01, 0.16)
TOKENS = Share("the categories and words", 700, 0.01, 0.06)
TEXT_CENTRES = Share("the encoded texts' centres", 300, 0.005, 0.03)
WHITENING = Share("the whitening", 100, 0.01, 0.06)
VOCABULARY = Share("the vocabulary", 4000, 0.01, 0.25)
FORMS = Share("the types of the features and labels", 30, 0.002, 0.15)
SIZES = Share("the clients' sizes", 60, 0.002, 0.02)
CONSTANT = Share("the constant guess", 400, 0.01, 0.1)
NORMS = Share("the clip norm", 200, 0.008, 0.03)
CALIBRATION = Share("the model's scale and bias", 700, 0.03, 0.1)


@dataclass(frozen=True)
class Allocation:
    """A source of sums, and what each statistic may cost there.

    Attributes:
        clients: Their number, as far as it is known.
        capacity: The cost that one client can bear in all, in training too.
        limits: The most that each statistic may cost. They follow from the count and the header.
        names_delta: What pays for the chance that a name of one client alone is published.
    """

    sums: Sums
    clients: int
    capacity: float
    limits: Mapping[Share, float]
    names_delta: float

    @classmethod
    def exact(cls, clients: int) -> Allocation:
        return cls(ExactSums(), clients, math.inf, {}, 0.0)

    @property
    def delta_a_list(self) -> float:
        return self.names_delta / _LISTS_OF_NAMES

    @property
    def signal(self) -> float:
        """The clients, in deviations of the noise of a count that took the whole budget."""
        return self.clients * math.sqrt(self.capacity)

    def cost(self, share: Share, columns: float = 1) -> float:
        if self.sums.is_exact:
            return math.inf
        return min(share.of(self.capacity, self.clients, columns), self.limits[share])

    def signal_of(self, share: Share, columns: float = 1) -> float:
        """Returns the signal that a statistic would reach with the share that it gets."""
        return self.clients * math.sqrt(self.cost(share, columns) / columns)
