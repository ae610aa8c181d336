"""Shares out a budget. The shares affect only accuracy, and follow from a noised count alone."""

import math
from typing import NamedTuple

import numpy as np

from tff_clientdp.privacy.curator import Curator
from tff_clientdp.privacy.ledger import EVERYONE, Entry, Ledger
from tff_clientdp.privacy.secret import Secret


class Need(NamedTuple):
    """A release wants the clients to number `clarity` deviations of its noise, for each column.

    It gets between the shares `least` and `most` of the budget.
    """

    clarity: float
    least: float
    most: float


# The largest shares add up to under 0.9, so training always gets some.
KINDS = Need(14, 0.002, 0.08)
CLASSES = Need(400, 0.01, 0.16)
UNNAMED = Need(60, 0.001, 0.06)
TARGET = Need(60, 0.005, 0.2)
SCALES = Need(80, 0.02, 0.16)
TOKENS = Need(700, 0.01, 0.06)
WHITENING = Need(100, 0.01, 0.06)
SIZES = Need(40, 0.003, 0.02)
CONSTANT = Need(300, 0.01, 0.1)
NORMS = Need(200, 0.01, 0.03)
TUNING = Need(700, 0.04, 0.1)
_COUNTS = (0.005, 0.045)
_RECOUNT_BELOW = 200


class Purse:
    """What all clients pay before training. Making one pays for the count.

    Attributes:
        clients: Their noised number, at least 1.
    """

    def __init__(self, ledger: Ledger, secret: Secret, clients: int, slots: int | None) -> None:
        self._ledger, self._capacity = ledger, ledger.capacity
        self.curator = Curator(secret, "before training", self._capacity)
        self.delta_a_list = ledger.delta_for_names / 2
        name = "the number of clients" if slots is None else "the share of slots in use"
        counts: list[float] = []
        for share in _COUNTS:
            found = self.curator.total(name, share * self._capacity, np.ones((clients, 1)))
            counts.append(found.values[0])
            mean = round(float(np.average(counts, weights=_COUNTS[: len(counts)])))
            self.clients = max(mean if slots is None else min(mean, slots), 1)
            if self.signal > _RECOUNT_BELOW:
                break

    @property
    def signal(self) -> float:
        """The clients, in deviations of the noise of a count that took the whole budget."""
        return self.clients * math.sqrt(self._capacity)

    def cost(self, need: Need, columns: float = 1) -> float:
        share = columns * (need.clarity / self.signal) ** 2
        return min(max(share, need.least), need.most) * self._capacity

    def clarity(self, need: Need, columns: float = 1) -> float:
        """Returns what a release would reach with the share that it gets."""
        return self.clients * math.sqrt(self.cost(need, columns) / columns)

    def ledger(self) -> Ledger:
        costs, deltas = self.curator.costs, self.curator.deltas
        return self._ledger.plus(*(Entry(n, EVERYONE, costs[n], deltas.get(n, 0.0)) for n in costs))
