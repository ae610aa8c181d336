"""Starts an engine by name, importing TFF or Ray only if it is asked for."""

import contextlib
from collections.abc import Iterator

from tff_clientdp.errors import InputError
from tff_clientdp.learning.engine import Engine, Training
from tff_clientdp.learning.fast.cohort_trainer import CohortTrainer
from tff_clientdp.learning.fast.engine import FastEngine
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.task import Task


@contextlib.contextmanager
def open_engine(
    name: str,
    task: Task,
    training: Training,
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
        from tff_clientdp.learning.federated.engine import TffEngine
        from tff_clientdp.learning.federated.worker import tff_worker

        with tff_worker():
            yield TffEngine(task, training)
    elif ray:
        from tff_clientdp.learning.fast.ray_trainer import ray_trainer

        with ray_trainer(ray, workers, task, training, sums) as trainer:
            yield FastEngine(trainer, training, task.size, cores, diagnostics)
    else:
        local = CohortTrainer(task, training, cores, sums)
        yield FastEngine(local, training, task.size, cores, diagnostics)
