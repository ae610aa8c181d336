"""Splits a cohort over Ray workers. They return clipped sums; the noise stays with the driver."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_clientdp.cluster import connected
from tff_clientdp.learning.algorithm import Cohort, Algorithm
from tff_clientdp.learning.fast.local_pool import LocalPool, Sums, Work
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.task import Task

_RETRIES = 3


class _Worker:
    """Holds nothing that a restart can't rebuild, so Ray may kill and rerun it at any time."""

    def __init__(self, task: Task, algorithm: Algorithm, sums: int) -> None:
        self._pool = LocalPool(task, algorithm, Cores(1), sums)

    def norms(self, weights: np.ndarray, learning_rate: float, cohort: Cohort) -> np.ndarray:
        return self._pool.norms(Work(weights, learning_rate, cohort))

    def sums(
        self, weights: np.ndarray, learning_rate: float, cohort: Cohort, clip_norms: list[float]
    ) -> Sums:
        return self._pool.sums(Work(weights, learning_rate, cohort), clip_norms)


class RayPool:
    def __init__(self, ray: Any, workers: list[Any]) -> None:
        self._ray, self.workers = ray, workers

    def norms(self, work: Work) -> np.ndarray:
        pending = [worker.norms.remote(*share) for worker, share in self._shares(work)]
        return np.concatenate(self._ray.get(pending))

    def sums(self, work: Work, clip_norms: list[float]) -> Sums:
        pending = [worker.sums.remote(*share, clip_norms) for worker, share in self._shares(work)]
        clipped, norms = zip(*self._ray.get(pending), strict=True)
        return Sums(sum(clipped), np.concatenate(norms))

    def _shares(self, work: Work) -> Iterator[tuple[Any, tuple[Any, float, Cohort]]]:
        """Deals the clients out by size, so that the workers get about as much to do."""
        weights, cohort = self._ray.put(np.asarray(work.weights)), work.cohort
        turns = np.argsort(np.argsort(-cohort.sizes, kind="stable")) % len(self.workers)
        for turn, worker in enumerate(self.workers):
            yield worker, (weights, work.learning_rate, cohort.take(turns == turn))


@contextlib.contextmanager
def ray_pool(
    address: str, workers: int | None, task: Task, algorithm: Algorithm, sums: int
) -> Iterator[RayPool]:
    with connected(address) as ray:
        cpus = max(1, int(ray.cluster_resources().get("CPU", 0)))
        # A worker beyond the cluster's cores would never start.
        count = min(workers or cpus, cpus)
        actor = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=_RETRIES)(_Worker)
        shared_task = ray.put(task)
        actors = [actor.remote(shared_task, algorithm, sums) for _ in range(count)]
        try:
            yield RayPool(ray, actors)
        finally:
            for worker in actors:
                ray.kill(worker)
