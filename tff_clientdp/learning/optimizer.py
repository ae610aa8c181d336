"""The server's optimiser, on the weights as one vector. Its rules are those of TFF's."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

_ADAM_SQUARE_DECAY = 0.999
_ADAM_EPSILON = 1e-7


class OptimizerState(NamedTuple):
    steps: tf.Tensor
    velocity: tf.Tensor
    squares: tf.Tensor


@dataclass(frozen=True)
class ServerOptimizer:
    """SGD with momentum, or Adam with `momentum` as its β₁."""

    name: str = "sgd"
    learning_rate: float = 1.0
    momentum: float = 0.0

    def initial_state(self, size: int) -> OptimizerState:
        squares = tf.zeros([size if self.name == "adam" else 0])
        return OptimizerState(tf.zeros([], tf.int64), tf.zeros([size]), squares)

    def step(
        self, state: OptimizerState, weights: tf.Tensor, update: tf.Tensor
    ) -> tuple[OptimizerState, tf.Tensor]:
        steps = state.steps + 1
        if self.name == "sgd":
            velocity = self.momentum * state.velocity + update
            next_weights = weights - self.learning_rate * velocity
            return OptimizerState(steps, velocity, state.squares), next_weights
        velocity = state.velocity + (update - state.velocity) * (1 - self.momentum)
        squares = state.squares + (tf.square(update) - state.squares) * (1 - _ADAM_SQUARE_DECAY)
        time = tf.cast(steps, tf.float32)
        correction = tf.sqrt(1 - _ADAM_SQUARE_DECAY**time) / (1 - self.momentum**time)
        direction = velocity / (tf.sqrt(squares) + _ADAM_EPSILON)
        next_weights = weights - self.learning_rate * correction * direction
        return OptimizerState(steps, velocity, squares), next_weights
