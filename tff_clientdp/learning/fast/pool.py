"""What the fast engine's server hands to the place where clients train, and what comes back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.privacy.clipping.rule import Released


class Work(NamedTuple):
    weights: np.ndarray
    learning_rate: float
    cohort: Cohort


class Totals(NamedTuple):
    """What some clients add up to.

    Attributes:
        updates: The sum of the scaled updates. For diagnostics, that of the whole ones follows.
        norms: Each update's, in no set order.
    """

    updates: np.ndarray
    statistics: np.ndarray
    norms: np.ndarray

    def plus(self, parts: Iterable[Totals]) -> Totals:
        updates, statistics, norms = self.updates.copy(), self.statistics.copy(), [self.norms]
        for part in parts:
            updates += part.updates
            statistics += part.statistics
            norms.append(part.norms)
        return Totals(updates, statistics, np.concatenate(norms))


class Pool(Protocol):
    """`LocalPool` or `LinearPool` on this machine, or `RayPool` on many."""

    def norms(self, work: Work) -> tuple[np.ndarray, Any]:
        """Returns the updates' norms, and those of the updates that there is room to keep."""

    def totals(self, work: Work, released: Released, kept: Any = None) -> Totals:
        """Trains the clients whose updates aren't in `kept`, and adds them all up."""
