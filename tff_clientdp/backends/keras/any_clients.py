"""Local training for any Keras model."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_clientdp.backends.keras.isolation import ClientStream, rewriting, step_key
from tff_clientdp.backends.keras.lean_layers import einsum_as_product, forget_gradients, make_lean
from tff_clientdp.backends.keras.task import Task
from tff_clientdp.backends.keras.updates import Formed, TouchedRows, Updates
from tff_clientdp.backends.protocol import Algorithm
from tff_clientdp.runtime import unflatten


class KerasClients:
    """Trains clients in a copy of the model, so each thread needs its own.

    Of a large table, such as an embedding, only the rows that a client reads are stepped, kept
    and put back.
    """

    def __init__(
        self,
        task: Task,
        algorithm: Algorithm,
        gatherers: Sequence[Callable[[tf.Tensor], Any]],
    ) -> None:
        self._task, self._algorithm = task, algorithm
        self._gatherers = gatherers
        self._model = task.new_model()
        make_lean(self._model)
        self._variables, self._tables = self._model.trainable_weights, task.traits.tables
        self._stream, self._moving = ClientStream(self._model), task.moving(self._model)
        # Keras then converts any `if` on a tensor in the user's layers.
        self._batch_loss = tf.autograph.to_graph(Task.batch_loss, recursive=False)

    def updates(
        self,
        weights: tf.Tensor,
        rate: tf.Tensor,
        rows: tf.Tensor,
        sizes: tf.Tensor,
        keys: tf.Tensor,
        one_step: bool,
    ) -> Updates:
        """Trains one client after another. Side by side, some operations would mix them."""
        first = unflatten(weights, self._task.shapes)
        for number in range(len(first)) if one_step else self._tables:
            self._variables[number].assign(first[number])
        update_of: Any = self._only_step if one_step else functools.partial(self._update, first)

        def train(client: tf.Tensor, found: Any) -> tuple[tf.Tensor, Any]:
            update = update_of(rate, rows[client, : sizes[client]], keys[client], client)
            return client + 1, tf.nest.map_structure(lambda a, u: a.write(client, u), found, update)

        count = tf.size(sizes)
        blank = [
            (_array(tf.int32), _array(tf.int32), _array(tf.float32, shape[1]))
            if number in self._tables
            else _array(tf.float32, math.prod(shape))
            for number, shape in enumerate(self._task.shapes)
        ]
        _, found = tf.while_loop(lambda n, _: n < count, train, (0, blank), parallel_iterations=1)
        layers: list[Formed | TouchedRows] = [
            TouchedRows._make([*parts, tf.shape(weight)[0]])
            if isinstance(parts, tuple)
            else Formed(parts)
            for parts, weight in zip(
                tf.nest.map_structure(lambda array: array.concat(), found), first, strict=True
            )
        ]
        return Updates.of(layers, count)

    def _only_step(
        self, rate: tf.Tensor, rows: tf.Tensor, key: tf.Tensor, client: Any
    ) -> list[Any]:
        """Does as `_update` for a client of one step, who needs no weights of its own."""
        if self._task.traits.is_random:
            self._stream.start(step_key(key, tf.constant(0)))
        update = self._steps(rows, rate)
        for number in self._tables:
            places, groups = tf.unique(tf.cast(update[number].indices, tf.int32))
            values = tf.math.unsorted_segment_sum(update[number].values, groups, tf.size(places))
            update[number] = tf.fill(tf.shape(places), client), places, values
        return [u if n in self._tables else tf.reshape(u, [1, -1]) for n, u in enumerate(update)]

    def _update(
        self, first: list[tf.Tensor], rate: tf.Tensor, rows: tf.Tensor, key: tf.Tensor, client: Any
    ) -> list[Any]:
        """Returns how far each weight fell, as the parts of `Formed` or of `TouchedRows`."""
        # Resetting every weight leaves nothing of the last client in the model.
        for number, variable in enumerate(self._variables):
            if number not in self._tables:
                variable.assign(first[number])
        if self._task.traits.writes_variables:
            self._task.restore_frozen(self._model)
        if self._moving.size:
            self._moving.assign(first[-1])
        batch_size = self._algorithm.batch_size
        batches = (tf.size(rows) + batch_size - 1) // batch_size
        steps = self._algorithm.local_epochs * batches
        steps = tf.minimum(steps, self._algorithm.max_steps or steps)

        def descend(step: tf.Tensor, read: list[tf.TensorArray], state: Any) -> tuple[Any, ...]:
            start = step % batches * batch_size
            state, now = self._step(
                rows[start : start + batch_size], rate, step_key(key, step), state
            )
            read = [array.write(step, at) for array, at in zip(read, now, strict=True)]
            return step + 1, read, state

        optimizer = self._algorithm.client_optimizer
        shapes = self._task.shapes[: len(self._variables)]
        state = () if optimizer.is_plain else optimizer.initial_state(shapes)
        start = 0, [_array(tf.int32) for _ in self._tables], state
        _, read, _ = tf.while_loop(lambda n, *_: n < steps, descend, start, parallel_iterations=1)
        update = {}
        for number, array in zip(self._tables, read, strict=True):
            table, places = _resource(self._variables[number]), tf.unique(array.concat()).y
            before = tf.gather(first[number], places)
            update[number] = (
                tf.fill(tf.shape(places), client),
                places,
                before - tf.gather(table, places),
            )
            table.scatter_update(tf.IndexedSlices(before, places))
        deltas = [
            update.get(number) or tf.reshape(first[number] - variable, [1, -1])
            for number, variable in enumerate(self._variables)
        ]
        return [*deltas, self._moving.moved_from(first[-1])[None]] if self._moving.size else deltas

    def _step(self, batch: tf.Tensor, rate: tf.Tensor, key: tf.Tensor, state: Any) -> Any:
        """Returns the optimiser's next state, and the rows of each table that it read."""
        if self._task.traits.is_random:
            self._stream.start(key)
        steps = self._steps(batch, 1.0 if state else rate)
        if state:
            state, steps = self._algorithm.client_optimizer.deltas(state, steps, rate)
        for number, (variable, step) in enumerate(zip(self._variables, steps, strict=True)):
            if number in self._tables:
                _resource(variable).scatter_sub(step)
            else:
                variable.assign_sub(step)
            if variable.constraint is not None:
                variable.assign(variable.constraint(tf.convert_to_tensor(variable)))
        return state, [tf.cast(steps[number].indices, tf.int32) for number in self._tables]

    def _steps(self, rows: tf.Tensor, rate: tf.Tensor) -> list[Any]:
        """Returns how far one batch lowers each weight, as slices for a table."""
        batch = [gather(rows) for gather in self._gatherers]
        with tf.GradientTape() as tape, self._stream.capturing(einsum_as_product):
            scaled_loss = rate * self._batch_loss(self._task, self._model, *batch)
        # The tape knows each einsum as it was written, so its gradient has further ones.
        with rewriting(einsum_as_product):
            steps = tape.gradient(scaled_loss, self._variables, unconnected_gradients="zero")
        forget_gradients()
        if not self._algorithm.client_optimizer.is_plain:
            return steps
        return [s if n in self._tables else tf.convert_to_tensor(s) for n, s in enumerate(steps)]


def _array(dtype: tf.DType, *width: int) -> tf.TensorArray:
    shape = [None, *width]
    return tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False, element_shape=shape)


def _resource(variable: Any) -> tf.Variable:
    """Keras 3 wraps TensorFlow's variables."""
    return variable if isinstance(variable, tf.Variable) else variable.value
