"""What an engine is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tff_clientdp.data.population import Partition
from tff_clientdp.learning.mechanism import Mechanism, MechanismState
from tff_clientdp.learning.optimizer import OptimizerState, ServerOptimizer


@dataclass(frozen=True)
class Training:
    """How clients and server learn. A client runs plain SGD, on the same batches each epoch."""

    mechanism: Mechanism
    server: ServerOptimizer
    batch_size: int
    local_epochs: int
    client_learning_rate: float
    client_learning_rate_decay: float = 1.0

    def learning_rate_at(self, state: State) -> float:
        rounds_done = int(state.mechanism.rounds_done)
        return self.client_learning_rate * self.client_learning_rate_decay**rounds_done

    def initial_state(self, weights: tf.Tensor, key: np.ndarray) -> State:
        return State(
            weights,
            self.server.initial_state(len(weights)),
            self.mechanism.initial_state(tf.constant(key, tf.int64)),
        )


class State(NamedTuple):
    """The server's state. It is the same on every engine, so a run can change engines."""

    weights: tf.Tensor
    optimizer: OptimizerState
    mechanism: MechanismState


@dataclass(frozen=True, eq=False)
class Cohort:
    """One round's clients: their rows in training order, one client after another."""

    rows: np.ndarray
    sizes: np.ndarray

    @classmethod
    def shuffled(
        cls, partition: Partition, clients: np.ndarray, rng: np.random.Generator
    ) -> Cohort:
        rows, sizes = partition.rows(clients), partition.sizes(clients)
        # Each client's keys lie in an interval of their own, so one sort shuffles them all.
        keys = np.repeat(2.0 * np.arange(len(sizes)), sizes) + rng.random(len(rows))
        return cls(rows[np.argsort(keys)], sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def rows_by_client(self) -> list[np.ndarray]:
        return np.split(self.rows, np.cumsum(self.sizes))[:-1]


class Engine(Protocol):
    def step(self, state: State, cohort: Cohort) -> tuple[State, dict[str, float]]:
        """Runs one round, and returns the next state and the round's measurements."""
