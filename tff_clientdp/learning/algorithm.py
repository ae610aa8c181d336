"""How clients and server learn, and the state that the server keeps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tff_clientdp.learning.mechanism import Mechanism, MechanismState
from tff_clientdp.learning.optimizer import ClientOptimizer, OptimizerState, ServerOptimizer


class State(NamedTuple):
    """A tree of NumPy arrays. It is the same on every engine, so a run can change engines."""

    weights: np.ndarray
    optimizer: OptimizerState
    mechanism: MechanismState


@dataclass(frozen=True)
class Algorithm:
    """A client takes the same batches each epoch."""

    mechanism: Mechanism
    server: ServerOptimizer
    batch_size: int
    local_epochs: int
    client_learning_rate: float
    client_learning_rate_decay: float = 1.0
    client_optimizer: ClientOptimizer = field(default_factory=ClientOptimizer)
    max_steps: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether clients run plain SGD through all their epochs, as the shortcuts assume."""
        return self.client_optimizer.is_plain and not (self.max_steps and self.local_epochs > 1)

    def learning_rate_at(self, state: State) -> float:
        rounds_done = int(state.mechanism.rounds_done)
        return self.client_learning_rate * self.client_learning_rate_decay**rounds_done

    def initial_state(self, weights: np.ndarray) -> State:
        state = State(
            weights, self.server.initial_state(len(weights)), self.mechanism.first_state()
        )
        return tf.nest.map_structure(np.asarray, state)
