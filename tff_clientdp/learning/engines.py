"""Starts an engine by name, importing TFF or Ray only if it is asked for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import tensorflow as tf

from tff_clientdp.errors import InputError
from tff_clientdp.learning.algorithm import Algorithm, State
from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.learning.fast.fast_engine import FastEngine
from tff_clientdp.learning.fast.local_pool import pool_on_this_machine
from tff_clientdp.learning.mechanism import Release
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.task import Task


class Engine(Protocol):
    def step(
        self, state: State, cohort: Cohort, draws: Callable[[], tf.Tensor]
    ) -> tuple[State, Release]:
        """Runs one round, and returns the next state and what was released, as NumPy values."""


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
    if name == "tff":
        if diagnostics or ray:
            raise InputError("diagnostics, and a cohort split over Ray, need the fast engine.")
        from tff_clientdp.learning.tff.tff_engine import TffEngine
        from tff_clientdp.learning.tff.worker import tff_worker

        with tff_worker(workers):
            yield TffEngine(task, algorithm)
    elif ray:
        from tff_clientdp.learning.fast.ray_pool import ray_pool

        with ray_pool(ray, workers, task, algorithm, diagnostics) as pool:
            yield FastEngine(pool, algorithm)
    else:
        yield FastEngine(pool_on_this_machine(task, algorithm, cores, diagnostics), algorithm)
