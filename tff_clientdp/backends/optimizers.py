"""The server's optimiser, with TFF's rules, and the clients', with Keras's rules and constants."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from tff_clientdp.runtime import tf

_EPSILON = 1e-7
_SQUARE_DECAY = {"adam": 0.999, "rmsprop": 0.9}
_FIRST_SQUARES = {"adagrad": 0.1}


@dataclass(frozen=True)
class ClientOptimizer:
    """`proximal_weight` is FedProx's μ: the loss gains μ/2 times the squared distance travelled."""

    name: str = "sgd"
    momentum: float = 0.0
    proximal_weight: float = 0.0

    @property
    def is_plain(self) -> bool:
        return self.name in ("sgd", "nesterov") and not (self.momentum or self.proximal_weight)

    def initial_state(self, shapes: Any) -> Any:
        """Returns the steps taken, and each weight's velocity, squares and distance travelled."""
        first = 0.0, _FIRST_SQUARES.get(self.name, 0.0), 0.0
        return tf.zeros([]), tuple(tuple(tf.fill(shape, v) for v in first) for shape in shapes)

    def deltas(self, state: Any, grads: Any, rate: tf.Tensor) -> tuple[Any, list[tf.Tensor]]:
        """Returns the next state, and how far each weight falls."""
        time, slots, deltas = state[0] + 1, [], []
        for (velocity, squares, travelled), grad in zip(state[1], grads, strict=True):
            dense = tf.convert_to_tensor(grad) - self.proximal_weight * travelled
            squared = tf.square(dense)
            is_keras_3 = hasattr(tf.keras, "ops")
            if isinstance(grad, tf.IndexedSlices) and is_keras_3 and not self.proximal_weight:
                # It squares each use of an embedding's row, where Keras 2 squares their sum.
                uses = tf.IndexedSlices(tf.square(grad.values), grad.indices, grad.dense_shape)
                squared = tf.convert_to_tensor(uses)
            velocity, squares, direction = self._direction(time, velocity, squares, dense, squared)
            deltas.append(rate * direction)
            slots.append((velocity, squares, travelled + deltas[-1]))
        return (time, tuple(slots)), deltas

    def _direction(
        self, time: Any, velocity: Any, squares: Any, grad: Any, squared: Any
    ) -> tuple[Any, ...]:
        momentum, decay = self.momentum, _SQUARE_DECAY.get(self.name, 1)
        if self.name == "adam":
            velocity = velocity + (grad - velocity) * (1 - momentum)
            squares = squares + (squared - squares) * (1 - decay)
            correction = tf.sqrt(1 - decay**time) / (1 - momentum**time)
            return velocity, squares, correction * velocity / (tf.sqrt(squares) + _EPSILON)
        if self.name in ("rmsprop", "adagrad"):
            squares = decay * squares + (1 - decay or 1) * squared
            grad = grad * tf.math.rsqrt(squares + _EPSILON)
        velocity = momentum * velocity + grad
        return (
            velocity,
            squares,
            momentum * velocity + grad if self.name == "nesterov" else velocity,
        )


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
