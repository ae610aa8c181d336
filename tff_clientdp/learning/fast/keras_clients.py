"""Local training for any Keras model."""

from collections.abc import Callable

import tensorflow as tf

from tff_clientdp.learning.algorithm import Algorithm
from tff_clientdp.learning.randomness import ClientStream, step_key
from tff_clientdp.learning.runtime import graph
from tff_clientdp.learning.task import Task
from tff_clientdp.learning.vectors import unflatten


class KerasClient:
    """Trains one client at a time in a copy of the model, so each thread needs its own."""

    def __init__(
        self,
        task: Task,
        algorithm: Algorithm,
        features_at: Callable[[tf.Tensor], tf.Tensor],
        labels: tf.Tensor,
    ) -> None:
        self._task, self._algorithm = task, algorithm
        self._features_at, self._labels = features_at, labels
        self._model = task.new_model()
        self._stream = ClientStream(self._model)
        specs = tf.TensorSpec([None], tf.int32), tf.TensorSpec([]), tf.TensorSpec([2], tf.int64)
        self._descend = graph(self._sgd_step, *specs, users_code=True)

    def update(
        self, weights: tf.Tensor, learning_rate: tf.Tensor, rows: tf.Tensor, key: tf.Tensor
    ) -> list[tf.Tensor]:
        # Resetting every weight leaves nothing of the last client in the model.
        self._task.assign(self._model, weights)
        self._task.restore_frozen(self._model)
        batch_size = self._algorithm.batch_size
        batches = (tf.size(rows) + batch_size - 1) // batch_size
        total_steps = self._algorithm.local_epochs * batches

        def descend(step: tf.Tensor) -> list[tf.Tensor]:
            start = step % batches * batch_size
            self._descend(rows[start : start + batch_size], learning_rate, step_key(key, step))
            return [step + 1]

        tf.while_loop(lambda step: step < total_steps, descend, [0], parallel_iterations=1)
        first = unflatten(weights, self._task.shapes)
        return list(map(tf.subtract, first, self._model.trainable_weights))

    def _sgd_step(self, batch: tf.Tensor, learning_rate: tf.Tensor, key: tf.Tensor) -> None:
        self._stream.start(key)
        examples = self._features_at(batch), tf.gather(self._labels, batch)
        with tf.GradientTape() as tape, self._stream.capturing():
            scaled_loss = learning_rate * self._task.batch_loss(self._model, *examples)
        variables = self._model.trainable_weights
        for variable, step in zip(variables, tape.gradient(scaled_loss, variables), strict=True):
            if step is not None:
                variable.assign_sub(tf.convert_to_tensor(step))
