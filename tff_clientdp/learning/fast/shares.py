"""Deals the clients out among workers, so that each holds only its own clients' examples.

A client's update follows from its own examples and key, wherever it trains and whoever trains
beside it. So the deal may look at the clients' sizes, and may change in mid-run.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tff_clientdp.data.population import Partition
from tff_clientdp.data.sparse_rows import subset
from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.learning.task import Task

_NO_ROW = np.iinfo(np.int64).max


class Deal:
    """A cohort names its clients only by their rows, so a client goes by its lowest row."""

    def __init__(self, partition: Partition) -> None:
        self._lowest, self._groups = np.unique(_lowest_rows(partition), return_inverse=True)
        examples = np.bincount(self._groups, partition.sizes())
        self._ranks = np.argsort(np.argsort(-examples, kind="stable"))
        self.most_shares = max(1, np.count_nonzero(examples))

    def clients(self, turn: int, shares: int) -> np.ndarray:
        return np.flatnonzero(self._turns(self._groups, shares) == turn)

    def split(self, cohort: Cohort, shares: int) -> list[Cohort]:
        lowest, has_rows = np.full(len(cohort), _NO_ROW), cohort.sizes > 0
        starts = np.cumsum(cohort.sizes) - cohort.sizes
        lowest[has_rows] = np.minimum.reduceat(cohort.rows, starts[has_rows])
        turns = self._turns(np.asarray(np.searchsorted(self._lowest, lowest)), shares)
        return [cohort.take(turns == turn) for turn in range(shares)]

    def _turns(self, groups: np.ndarray, shares: int) -> np.ndarray:
        """Deals there and back, largest first, so that the shares come out about equal."""
        places = self._ranks[groups] % (2 * shares)
        return np.minimum(places, 2 * shares - 1 - places)


@dataclass(frozen=True, eq=False)
class Share:
    """A task with only some clients. `rows` has its examples' numbers in the whole, ascending."""

    task: Task
    rows: np.ndarray

    @classmethod
    def of(cls, task: Task, clients: np.ndarray) -> Share:
        whole = task.partition
        lengths = whole.lengths[clients]
        starts = np.where(lengths > 0, whole.starts[clients], 0).astype(np.int64)
        opened, closed = (
            np.bincount(edges.ravel(), minlength=len(whole.order) + 1)
            for edges in (starts, starts + lengths)
        )
        held = np.flatnonzero(np.cumsum(opened - closed))
        rows, order = np.unique(whole.order[held], return_inverse=True)
        partition = Partition(order, np.searchsorted(held, starts), lengths)
        features, labels = subset(task.features, rows), task.labels[rows]
        return cls(replace(task, features=features, labels=labels, partition=partition), rows)

    def renumbered(self, cohort: Cohort) -> Cohort:
        return replace(cohort, rows=np.searchsorted(self.rows, cohort.rows))


def _lowest_rows(partition: Partition) -> np.ndarray:
    """Lists no client's rows, of which overlapping clients may have billions between them."""
    starts, lengths = partition.starts.ravel(), partition.lengths.ravel()
    # In order, so that the gaps between stretches, which `reduceat` also visits, are short.
    filled = np.flatnonzero(lengths)
    filled = filled[np.argsort(starts[filled])]
    edges = np.stack([starts[filled], starts[filled] + lengths[filled]], axis=1)
    lowest = np.full(len(starts), _NO_ROW)
    lowest[filled] = np.minimum.reduceat(np.append(partition.order, 0), edges.ravel())[::2]
    return lowest.reshape(partition.starts.shape).min(axis=1, initial=_NO_ROW)
