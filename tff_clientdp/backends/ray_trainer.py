"""Splits a cohort over Ray workers. They return clipped sums; the noise stays with the driver.

Each worker holds only its own clients' examples. A client's update follows from those and its
key, wherever it trains. So the sharding may look at the clients' sizes, and may change mid-run.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tff_clientdp.backends.protocol import Algorithm, Cohort, Totals, Work, Workload
from tff_clientdp.cluster.actor_pool import ActorPool, Worker, WorkerLostError, actors_at
from tff_clientdp.cluster.payload import Payload
from tff_clientdp.data.population import Partition
from tff_clientdp.privacy.clipping import Released
from tff_clientdp.runtime import Cores
from tff_clientdp.tables.sparse_rows import subset


class Sharding:
    """Which worker's share each client is in."""

    def __init__(self, partition: Partition) -> None:
        sizes = partition.sizes()
        self._ranks = np.argsort(np.argsort(-sizes, kind="stable"))
        self.most_shares = max(1, np.count_nonzero(sizes))

    def clients(self, turn: int, shares: int) -> np.ndarray:
        return np.flatnonzero(self._turns(slice(None), shares) == turn)

    def split(self, cohort: Cohort, shares: int) -> list[Cohort]:
        turns = self._turns(cohort.clients, shares)
        return [cohort.take(turns == turn) for turn in range(shares)]

    def _turns(self, clients: np.ndarray | slice, shares: int) -> np.ndarray:
        """Deals there and back, largest first, so that the shares come out about equal."""
        places = self._ranks[clients] % (2 * shares)
        return np.minimum(places, 2 * shares - 1 - places)


@dataclass(frozen=True, eq=False)
class Shard:
    """A task with only some clients. `rows` has its examples' numbers in the whole, ascending."""

    task: Workload
    rows: np.ndarray

    @classmethod
    def of(cls, task: Workload, clients: np.ndarray) -> Shard:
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
        weights = None if task.weights is None else task.weights[rows]
        own = replace(task, features=features, labels=labels, weights=weights, partition=partition)
        return cls(own, rows)

    def renumbered(self, cohort: Cohort) -> Cohort:
        places = np.searchsorted(self.rows, cohort.rows)
        if not np.array_equal(np.append(self.rows, -1)[places], cohort.rows):
            # Training on the nearest rows instead would count their owner twice.
            raise RuntimeError("A worker was sent a client that it doesn't hold.")
        return replace(cohort, rows=places)


class ShardTrainer:
    """Trains one share's clients. It holds nothing that the driver can't send again."""

    def __init__(self) -> None:
        self._cores = Cores(1)
        self._kept: Any = None

    def hold(self, payload: Payload) -> None:
        self._share, algorithm, diagnostics = payload.open()
        self._trainer = self._share.task.trainer(algorithm, self._cores, diagnostics)
        # The last share's graphs hold its examples in cycles.
        gc.collect()

    def norms(self, weights: np.ndarray, rate: float, cohort: Cohort) -> np.ndarray:
        norms, self._kept = self._trainer.norms(Work(weights, rate, self._share.renumbered(cohort)))
        return norms

    def totals(
        self, weights: np.ndarray, rate: float, cohort: Cohort, released: Released, reuse: bool
    ) -> Totals:
        kept, self._kept = self._kept if reuse else None, None
        return self._trainer.totals(
            Work(weights, rate, self._share.renumbered(cohort)), released, kept
        )


class RayTrainer:
    def __init__(
        self,
        actors: ActorPool,
        sharding: Sharding,
        task: Workload,
        algorithm: Algorithm,
        diagnostics: bool,
    ) -> None:
        self._actors, self._sharding, self._task = actors, sharding, task
        self._rules = algorithm, diagnostics
        self._held: dict[Worker, tuple[int, int]] = {}

    def norms(self, work: Work) -> tuple[np.ndarray, list[Worker]]:
        """The updates stay with the workers, and serve only while those stay the same."""
        norms = self._from_each(work, lambda actor, *part: actor.norms.remote(*part))
        return np.concatenate(norms), list(self._actors.workers)

    def totals(self, work: Work, released: Released, kept: list[Worker] | None = None) -> Totals:
        def ask(actor: Any, *part: Any) -> Any:
            return actor.totals.remote(*part, released, kept == self._actors.workers)

        first, *others = self._from_each(work, ask)
        return first.plus(others)

    def _from_each(self, work: Work, ask: Callable[..., Any]) -> list[Any]:
        """After a loss all answers are dropped, so that every client counts exactly once."""
        weights, workers = self._actors.ray.put(work.weights), self._actors.workers
        while True:
            if self._gather(self._send_shares()) is None:
                continue
            pending = {
                worker: ask(worker.actor, weights, work.learning_rate, cohort)
                for worker, cohort in zip(
                    workers, self._sharding.split(work.cohort, len(workers)), strict=True
                )
            }
            if (answers := self._gather(pending)) is not None:
                for worker in workers:
                    worker.restarts = 0
                return answers

    def _send_shares(self) -> dict[Worker, Any]:
        """Sends each worker its share, unless it holds that one already."""
        pending, workers = {}, self._actors.workers
        for turn, worker in enumerate(workers):
            if self._held.get(worker) != (place := (turn, len(workers))):
                share = Shard.of(self._task, self._sharding.clients(*place))
                pending[worker] = worker.actor.hold.remote(Payload.of((share, *self._rules)))
                self._held[worker] = place
        return pending

    def _gather(self, pending: dict[Worker, Any]) -> list[Any] | None:
        """Returns every worker's answer, or None if any was lost."""
        answers = []
        for worker, answer in pending.items():
            try:
                answers.append(self._actors.result(answer))
            except WorkerLostError:
                self._actors.replace(worker)
        return answers if len(answers) == len(pending) else None


@contextlib.contextmanager
def on_ray(
    address: str, workers: int | None, task: Workload, algorithm: Algorithm, diagnostics: bool
) -> Iterator[RayTrainer]:
    sharding = Sharding(task.partition)
    with actors_at(
        address, ShardTrainer, min(workers or sharding.most_shares, sharding.most_shares)
    ) as actors:
        yield RayTrainer(actors, sharding, task, algorithm, diagnostics)
