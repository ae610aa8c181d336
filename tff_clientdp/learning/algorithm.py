"""What an engine is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import tensorflow as tf

from tff_clientdp.data.population import Partition
from tff_clientdp.learning.mechanism import Mechanism, MechanismState, Noise
from tff_clientdp.learning.optimizer import OptimizerState, ServerOptimizer


@dataclass(frozen=True)
class Algorithm:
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
    """One round's clients.

    Attributes:
        rows: Their rows in training order, one client after another.
        keys: Two random int64 values a client, from which its own draws follow.
    """

    rows: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, partition: Partition, clients: np.ndarray, rng: np.random.Generator) -> Cohort:
        keys = rng.integers(2**62, size=(len(clients), 2))
        return cls(partition.rows(clients), partition.sizes(clients), keys)

    def __len__(self) -> int:
        return len(self.sizes)

    def shuffled(self, batch_size: int, draws: np.ndarray | None = None) -> Cohort:
        """Orders each client's rows by its key, or by a uniform draw for each row."""
        owners = np.repeat(np.arange(len(self)), self.sizes)
        if draws is None:
            places = np.arange(len(owners)) - (np.cumsum(self.sizes) - self.sizes)[owners]
            draws = pd.util.hash_array(self.keys[owners, 0] + places) / 2.0**64
        # Within one batch, the order would change nothing but the rounding.
        draws = np.where(self.sizes[owners] > batch_size, draws, 0)
        # Whole numbers, so that a client's place in the cohort rounds none of its draws.
        order = np.argsort((owners << 33) + (draws * 2**32).astype(np.int64), kind="stable")
        return Cohort(self.rows[order], self.sizes, self.keys)

    def take(self, wanted: np.ndarray) -> Cohort:
        rows = self.rows[np.repeat(wanted, self.sizes)]
        return Cohort(rows, self.sizes[wanted], self.keys[wanted])

    def rows_by_client(self) -> list[np.ndarray]:
        return np.split(self.rows, np.cumsum(self.sizes))[:-1]


class Engine(Protocol):
    def step(
        self, state: State, cohort: Cohort, noise: Callable[[], Noise]
    ) -> tuple[State, dict[str, float]]:
        """Runs one round, and returns the next state and the round's measurements."""
