"""Local training for a plain stack of Dense layers, with the weights as tensors.

The same code trains one client, or many at once along a leading axis.

SGD only ever moves the first kernel by `inputsᵀ · coefficients`, one row of coefficients for each
of the client's examples. With few examples it is cheaper to train those coefficients through the
examples' Gram matrix than to touch the kernel at every step. We call that the factored form.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_clientdp.backends.keras.task import DenseLayer, Task
from tff_clientdp.backends.keras.updates import Updates, as_matrix
from tff_clientdp.backends.protocol import Algorithm
from tff_clientdp.runtime import unflatten

# Reading and writing a weight takes about as long as this many multiply-adds.
_MEMORY_COST = 50
# The factored form holds all of a client's features at once.
_MOST_INPUTS = 2**26


class DenseClients:
    """Trains clients without variables, so one instance serves every thread."""

    def __init__(
        self,
        task: Task,
        algorithm: Algorithm,
        gatherers: Sequence[Callable[[tf.Tensor], Any]],
        layers: list[DenseLayer],
    ) -> None:
        self._task, self._algorithm, self._layers = task, algorithm, layers
        self._features_at, self._labels_at, self._weights_at = gatherers

    def factoring_pays(self, examples: int) -> bool:
        inputs, units = self._task.shapes[0]
        epochs = self._algorithm.local_epochs
        steps = epochs * -(-examples // self._algorithm.batch_size)
        direct = inputs * units * (2 * epochs * examples + _MEMORY_COST * steps)
        factored = examples * (examples * (inputs + epochs * units) + 2 * inputs * units)
        return examples <= min(inputs, _MOST_INPUTS // inputs) and factored < direct

    def update(
        self,
        weights: tf.Tensor,
        learning_rate: tf.Tensor,
        rows: tf.Tensor,
        key: tf.Tensor,
        factored: bool,
    ) -> list[tf.Tensor]:
        """Returns one client's update. No dense layer draws from its `key`."""
        changes, inputs, _ = self._train(weights, learning_rate, rows, tf.size(rows), factored)
        if factored:
            changes[0] = tf.matmul(inputs, changes[0], transpose_a=True)
        return list(map(tf.reshape, changes, self._task.shapes))

    def updates(
        self,
        weights: tf.Tensor,
        learning_rate: tf.Tensor,
        rows: tf.Tensor,
        sizes: tf.Tensor,
        keys: tf.Tensor,
        factored: bool,
    ) -> Updates:
        """Returns the updates of many clients, whose rows are padded to one length."""
        changes, inputs, gram = self._train(weights, learning_rate, rows, sizes, factored)
        if factored:
            return Updates.from_factors(inputs, gram, changes[0], changes[1:])
        return Updates.from_layers(changes)

    def _train(
        self,
        weights: tf.Tensor,
        learning_rate: tf.Tensor,
        rows: tf.Tensor,
        sizes: tf.Tensor,
        factored: bool,
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns how far each weight fell. If factored, the first is given as coefficients."""
        examples = tf.shape(rows)[-1]
        batch_size = tf.clip_by_value(examples, 1, self._algorithm.batch_size)
        first = self._per_client(unflatten(weights, self._task.shapes), sizes, factored)
        labels = self._labels_at(rows)
        shares = _batch_shares(sizes, examples, batch_size)
        shares = learning_rate * (tf.sign(shares) if self._task.sums_losses else shares)
        if self._task.weights is not None:
            shares *= self._weights_at(rows)
        inputs = gram = sums = None
        if factored:
            inputs = self._inputs(rows)
            gram = tf.matmul(inputs, inputs, transpose_b=True)
            shape = tf.concat([tf.shape(rows), [first[0].shape[-1]]], axis=0)
            sums = tf.reshape(as_matrix(inputs) @ first[0], shape)
            first[0] = tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True)

        def descend(step: tf.Tensor, current: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            start = step % batches * batch_size
            batch = slice(start, start + batch_size)
            if factored:
                seen = slice(0, step * batch_size)  # in the first epoch, the rest is still zero
                moves = _rows(gram, batch)[..., seen] @ _rows(current[0], seen)
                first_sums = _rows(sums, batch) - moves
            else:
                batch_inputs = self._inputs(rows[..., batch])
                first_sums = batch_inputs @ current[0]
            grad, *steps = self._steps(
                first_sums, current[1:], labels[..., batch], shares[..., batch]
            )
            if factored:
                moved = _add_rows(current[0], start, grad)
            else:
                moved = current[0] - tf.matmul(batch_inputs, grad, transpose_a=True)
            return step + 1, [moved, *map(tf.subtract, current[1:], steps)]

        batches = (examples + batch_size - 1) // batch_size
        total_steps = self._algorithm.local_epochs * batches
        _, last = tf.while_loop(lambda step, _: step < total_steps, descend, (0, first))
        changes = list(map(tf.subtract, first[1:], last[1:]))
        return [last[0] if factored else first[0] - last[0], *changes], inputs, gram

    def _inputs(self, rows: tf.Tensor) -> tf.Tensor:
        shape = [*tf.unstack(tf.shape(rows), rows.shape.rank), self._task.shapes[0][0]]
        return tf.reshape(self._features_at(rows), shape)

    def _per_client(
        self, weights: list[tf.Tensor], sizes: tf.Tensor, factored: bool
    ) -> list[tf.Tensor]:
        """Gives each client its own copy of the weights that it will change, all as matrices."""
        matrices = [as_matrix(weight) for weight in weights]
        if sizes.shape.rank == 0:
            return matrices
        shared = matrices[:1] if factored else []
        copies = [tf.size(sizes), 1, 1]
        return shared + [tf.tile(matrix[tf.newaxis], copies) for matrix in matrices[len(shared) :]]

    def _steps(
        self, first_sums: tf.Tensor, weights: list[tf.Tensor], labels: tf.Tensor, shares: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns the SGD steps for the first kernel's outputs and for all later weights."""
        sources, biases = [first_sums, *weights], []
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs, places = first_sums, iter(range(1, len(sources)))
            for depth, layer in enumerate(self._layers):
                outputs = outputs @ sources[next(places)] if depth else outputs
                if layer.use_bias:
                    outputs += sources[place := next(places)]
                    if outputs.shape.rank == 3:
                        sources[place] = outputs
                        biases.append(place)
                outputs = layer.activation(outputs)
            losses = self._task.objective.losses(labels, outputs)
        steps = tape.gradient(losses, sources, output_gradients=shares)
        return [_summed(step) if place in biases else step for place, step in enumerate(steps)]


def _summed(grads: tf.Tensor) -> tf.Tensor:
    """Gives a pack's bias steps by a product, since `reduce_sum` rounds by a client's place.

    As a `tf.custom_gradient`, it would keep each run's graph and examples in memory for good.
    """
    return tf.ones_like(grads[:, tf.newaxis, :, 0]) @ grads


def _batch_shares(sizes: tf.Tensor, examples: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
    """Returns each example's share of its batch's mean loss, and zero for padding."""
    positions, sizes = tf.range(examples), sizes[..., tf.newaxis]
    batch_lengths = tf.minimum(sizes - positions // batch_size * batch_size, batch_size)
    return tf.where(positions < sizes, 1 / tf.cast(batch_lengths, tf.float32), 0.0)


def _rows(matrix: tf.Tensor, rows: slice) -> tf.Tensor:
    return matrix[..., rows, :]


def _add_rows(matrix: tf.Tensor, start: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    stop = start + tf.shape(rows)[-2]
    if matrix.shape.rank == 2:
        # A scatter would copy the matrix at every step. `Empty` made it, so nothing shares it.
        return tf.raw_ops.InplaceAdd(x=matrix, i=tf.range(start, stop), v=rows)
    return matrix + tf.pad(rows, [[0, 0], [start, tf.shape(matrix)[1] - stop], [0, 0]])
