"""Splits a cohort over Ray workers. They return clipped sums; the noise stays with the driver."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tff_clientdp.cluster.crew import Crew, Worker, WorkerLostError, crew_at
from tff_clientdp.cluster.parcel import Parcel
from tff_clientdp.learning.algorithm import Algorithm
from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.learning.fast.local_pool import pool_on_this_machine
from tff_clientdp.learning.fast.pool import Totals, Work
from tff_clientdp.learning.fast.shares import Deal, Share
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.task import Task
from tff_clientdp.privacy.clipping.rule import Released


class _Trainer:
    """Trains one share's clients. It holds nothing that the driver can't send again."""

    def __init__(self) -> None:
        self._cores = Cores(1)
        self._kept: Any = None

    def hold(self, parcel: Parcel) -> None:
        self._share, algorithm, diagnostics = parcel.open()
        self._pool = pool_on_this_machine(self._share.task, algorithm, self._cores, diagnostics)
        # The last share's graphs hold its examples in cycles.
        gc.collect()

    def norms(self, weights: np.ndarray, rate: float, cohort: Cohort) -> np.ndarray:
        norms, self._kept = self._pool.norms(Work(weights, rate, self._share.renumbered(cohort)))
        return norms

    def totals(
        self, weights: np.ndarray, rate: float, cohort: Cohort, released: Released, reuse: bool
    ) -> Totals:
        kept, self._kept = self._kept if reuse else None, None
        return self._pool.totals(
            Work(weights, rate, self._share.renumbered(cohort)), released, kept
        )


class RayPool:
    def __init__(
        self, crew: Crew, deal: Deal, task: Task, algorithm: Algorithm, diagnostics: bool
    ) -> None:
        self._crew, self._deal, self._task = crew, deal, task
        self._rules = algorithm, diagnostics
        self._held: dict[Worker, tuple[int, int]] = {}

    def norms(self, work: Work) -> tuple[np.ndarray, list[Worker]]:
        """The updates stay with the workers, and serve only while those stay the same."""
        norms = self._from_each(work, lambda actor, *part: actor.norms.remote(*part))
        return np.concatenate(norms), list(self._crew.workers)

    def totals(self, work: Work, released: Released, kept: list[Worker] | None = None) -> Totals:
        def ask(actor: Any, *part: Any) -> Any:
            return actor.totals.remote(*part, released, kept == self._crew.workers)

        first, *others = self._from_each(work, ask)
        return first.plus(others)

    def _from_each(self, work: Work, ask: Callable[..., Any]) -> list[Any]:
        """After a loss all answers are dropped, so that every client counts exactly once."""
        weights, workers = self._crew.ray.put(work.weights), self._crew.workers
        while True:
            if self._gather(self._send_shares()) is None:
                continue
            pending = {
                worker: ask(worker.actor, weights, work.learning_rate, cohort)
                for worker, cohort in zip(
                    workers, self._deal.split(work.cohort, len(workers)), strict=True
                )
            }
            if (answers := self._gather(pending)) is not None:
                for worker in workers:
                    worker.restarts = 0
                return answers

    def _send_shares(self) -> dict[Worker, Any]:
        """Sends each worker its share, unless it holds that one already."""
        pending, workers = {}, self._crew.workers
        for turn, worker in enumerate(workers):
            if self._held.get(worker) != (place := (turn, len(workers))):
                share = Share.of(self._task, self._deal.clients(*place))
                pending[worker] = worker.actor.hold.remote(Parcel.of((share, *self._rules)))
                self._held[worker] = place
        return pending

    def _gather(self, pending: dict[Worker, Any]) -> list[Any] | None:
        """Returns every worker's answer, or None if any was lost."""
        answers = []
        for worker, answer in pending.items():
            try:
                answers.append(self._crew.result(answer))
            except WorkerLostError:
                self._crew.replace(worker)
        return answers if len(answers) == len(pending) else None


@contextlib.contextmanager
def ray_pool(
    address: str, workers: int | None, task: Task, algorithm: Algorithm, diagnostics: bool
) -> Iterator[RayPool]:
    deal = Deal(task.partition)
    with crew_at(address, _Trainer, min(workers or deal.most_shares, deal.most_shares)) as crew:
        yield RayPool(crew, deal, task, algorithm, diagnostics)
