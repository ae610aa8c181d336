"""Splits a cohort over Ray workers. They return clipped sums; the noise stays with the driver."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_clientdp.cluster import connected
from tff_clientdp.learning.algorithm import Algorithm
from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.learning.fast.local_pool import pool_on_this_machine
from tff_clientdp.learning.fast.pool import Totals, Work
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.task import Task
from tff_clientdp.privacy.clipping.rule import Released

_RETRIES = 3


class _Worker:
    """Holds nothing that a restart can't rebuild, so Ray may kill and rerun it at any time."""

    def __init__(self, task: Task, algorithm: Algorithm, diagnostics: bool) -> None:
        self._pool = pool_on_this_machine(task, algorithm, Cores(1), diagnostics)

    def norms(self, weights: np.ndarray, rate: float, cohort: Cohort) -> tuple[np.ndarray, Any]:
        return self._pool.norms(Work(weights, rate, cohort))

    def totals(
        self, weights: np.ndarray, rate: float, cohort: Cohort, released: Released, kept: Any
    ) -> Totals:
        return self._pool.totals(Work(weights, rate, cohort), released, kept)


class RayPool:
    def __init__(self, ray: Any, workers: list[Any]) -> None:
        self._ray, self._workers = ray, workers

    def norms(self, work: Work) -> tuple[np.ndarray, Any]:
        """The kept updates stay on the workers' nodes."""
        pending = [w.norms.options(num_returns=2).remote(*share) for w, share in self._shares(work)]
        norms, kept = zip(*pending, strict=True)
        return np.concatenate(self._ray.get(list(norms))), kept

    def totals(self, work: Work, released: Released, kept: Any = None) -> Totals:
        pending = [
            worker.totals.remote(*share, released, kept and kept[turn])
            for turn, (worker, share) in enumerate(self._shares(work))
        ]
        first, *others = self._ray.get(pending)
        return first.plus(others)

    def _shares(self, work: Work) -> Iterator[tuple[Any, tuple[Any, float, Cohort]]]:
        """Deals the clients out by size, so that the workers get about as much to do."""
        weights, cohort = self._ray.put(work.weights), work.cohort
        turns = np.argsort(np.argsort(-cohort.sizes, kind="stable")) % len(self._workers)
        for turn, worker in enumerate(self._workers):
            yield worker, (weights, work.learning_rate, cohort.take(turns == turn))


@contextlib.contextmanager
def ray_pool(
    address: str, workers: int | None, task: Task, algorithm: Algorithm, diagnostics: bool
) -> Iterator[RayPool]:
    with connected(address) as ray:
        cpus = max(1, int(ray.cluster_resources().get("CPU", 0)))
        # A worker beyond the cluster's cores would never start.
        count = min(workers or cpus, cpus)
        actor = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=_RETRIES)(_Worker)
        shared_task = ray.put(task)
        actors = [actor.remote(shared_task, algorithm, diagnostics) for _ in range(count)]
        try:
            yield RayPool(ray, actors)
        finally:
            for worker in actors:
                ray.kill(worker)
