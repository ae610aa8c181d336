"""Ray workers of one core each, spread over the nodes, and replaced while their node lives."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tff_clientdp.cluster.connection import checked_nodes, connected, pinned
from tff_clientdp.errors import InputError

_MOST_RESTARTS = 3


class WorkerLostError(Exception):
    """A worker's process or node is gone, so its work may succeed elsewhere."""


@dataclass(eq=False)
class Worker:
    """`restarts` counts the deaths in this place since work last succeeded there."""

    actor: Any
    node: str
    restarts: int = 0


class ActorPool:
    def __init__(self, ray: Any, kind: type, nodes: list[str]) -> None:
        self.ray, self._kind = ray, ray.remote(num_cpus=1)(kind)
        self.workers = [self._start(node) for node in nodes]

    def result(self, pending: Any) -> Any:
        """Waits for a worker's answer, and raises what it raised."""
        errors = self.ray.exceptions
        try:
            return self.ray.get(pending)
        except errors.RayTaskError as error:
            raise error.cause from error
        except errors.RayError as error:
            raise WorkerLostError(str(error)) from error

    def replace(self, lost: Worker) -> None:
        """Starts another worker in the same place, or else goes on with one fewer."""
        self.ray.kill(lost.actor)
        place = self.workers.index(lost)
        is_alive = any(node["Alive"] and node["NodeID"] == lost.node for node in self.ray.nodes())
        if is_alive and lost.restarts < _MOST_RESTARTS:
            self.workers[place] = self._start(lost.node, lost.restarts + 1)
        else:
            del self.workers[place]
        if not self.workers:
            raise InputError(
                "Every Ray worker was lost: their nodes are gone, or they keep dying, as for lack "
                "of memory. What was saved is intact; mend that, and run the same command to go on."
            )

    def _start(self, node: str, restarts: int = 0) -> Worker:
        return Worker(self._kind.options(**pinned(self.ray, node)).remote(), node, restarts)


@contextlib.contextmanager
def actors_at(address: str, kind: type, most: int) -> Iterator[ActorPool]:
    """Yields up to `most` actors of class `kind`. One beyond the cores would never start."""
    with connected(address) as ray:
        cores = sorted(
            (core, turn, node["NodeID"])
            for turn, node in enumerate(checked_nodes(ray))
            for core in range(int(node["Resources"]["CPU"]))
        )
        actors = ActorPool(ray, kind, [node for *_, node in cores[:most]])
        try:
            yield actors
        finally:
            for worker in actors.workers:
                ray.kill(worker.actor)
