"""Starts an engine by name, importing TFF or Ray only if it is asked for."""

import contextlib
from collections.abc import Iterator

from tff_clientdp.errors import InputError
from tff_clientdp.learning.algorithm import Engine, Algorithm
from tff_clientdp.learning.fast.local_pool import LocalPool
from tff_clientdp.learning.fast.fast_engine import FastEngine
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.task import Task


@contextlib.contextmanager
def open_engine(
    name: str,
    task: Task,
    algorithm: Algorithm,
    cores: Cores,
    *,
    diagnostics: bool = False,
    ray: str | None = None,
    workers: int | None = None,
) -> Iterator[Engine]:
    sums = 2 if diagnostics else 1
    if name == "tff":
        if diagnostics or ray:
            raise InputError("diagnostics, and a cohort split over Ray, need the fast engine.")
        from tff_clientdp.learning.tff.tff_engine import TffEngine
        from tff_clientdp.learning.tff.worker import tff_worker

        with tff_worker():
            yield TffEngine(task, algorithm)
    elif ray:
        from tff_clientdp.learning.fast.ray_pool import ray_pool

        with ray_pool(ray, workers, task, algorithm, sums) as pool:
            yield FastEngine(pool, algorithm, task.size, cores, diagnostics)
    else:
        local = LocalPool(task, algorithm, cores, sums)
        yield FastEngine(local, algorithm, task.size, cores, diagnostics)
