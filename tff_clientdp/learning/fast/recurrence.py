"""Keras's GRU, LSTM and SimpleRNN, with only the recurrence left inside the loop over time.

Keras multiplies six matrices at each time step, and TensorFlow spends longer on starting such small
products than on them. Here the inputs' product and both kernels' gradients are one product each
for the whole sequence, and XLA compiles the loops that remain.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.learning.dense_stack import is_keras_activation
from tff_clientdp.learning.fast.updates import as_matrix

layers = tf.keras.layers

States = list[tf.Tensor]
# From the products of the input and of the last output, and the last states, to the next states.
Cell = Callable[[tf.Tensor, tf.Tensor, States], States]

# XLA compiles once for each shape, so a batch is filled up to 8, 16, 32, … rows.
_BATCHES = 8 * 2 ** np.arange(24, dtype=np.int32)


def suits(layer: Any) -> bool:
    if type(layer) not in _CELLS:
        return False
    is_odd = layer.dropout or layer.recurrent_dropout or getattr(layer, "time_major", False)
    activations = layer.activation, getattr(layer, "recurrent_activation", layer.activation)
    is_usual = layer.compute_dtype == "float32" and getattr(layer, "reset_after", True)
    return is_usual and not is_odd and all(map(is_keras_activation, activations))


def _gru(gate: Any, activate: Any, given: tf.Tensor, carried: tf.Tensor, states: States) -> States:
    (x_keep, x_reset, x_new), (keep, reset, new) = (tf.split(s, 3, 1) for s in (given, carried))
    candidate = activate(x_new + gate(x_reset + reset) * new)
    return [candidate + gate(x_keep + keep) * (states[0] - candidate)]


def _lstm(gate: Any, activate: Any, given: tf.Tensor, carried: tf.Tensor, states: States) -> States:
    admit, keep, new, show = tf.split(given + carried, 4, 1)
    memory = gate(keep) * states[1] + gate(admit) * activate(new)
    return [gate(show) * activate(memory), memory]


def _simple(_: Any, activate: Any, given: tf.Tensor, carried: tf.Tensor, states: States) -> States:
    return [activate(given + carried)]


_CELLS = {layers.GRU: _gru, layers.LSTM: _lstm, layers.SimpleRNN: _simple}


def call(layer: Any, keras_call: Callable[..., Any], inputs: Any, *more: Any, **how: Any) -> Any:
    mask = how.get("mask")
    is_usual = not more and isinstance(inputs, tf.Tensor) and how.get("initial_state") is None
    if not is_usual or inputs.shape[1] is None or not isinstance(mask, tf.Tensor | None):
        return keras_call(inputs, *more, **how)
    cell, length = layer.cell, inputs.shape[1]
    width = cell.kernel.shape[1]
    biases = tf.reshape(cell.bias if cell.use_bias else tf.zeros([width]), [-1, width])
    # Time comes first from here on.
    inputs = _swapped(inputs)
    live = None if mask is None else tf.transpose(tf.cast(mask, tf.bool))[..., tf.newaxis]
    if layer.go_backwards:
        inputs, live = (x if x is None else tf.reverse(x, [0]) for x in (inputs, live))
    given = tf.reshape(as_matrix(inputs) @ cell.kernel + biases[0], [length, -1, width])
    gate = getattr(cell, "recurrent_activation", None)
    loops = _loops(_CELLS[type(layer)], gate, cell.activation)
    bias = biases[1] if biases.shape[0] == 2 else tf.zeros([width])
    history = loops(given, tf.convert_to_tensor(cell.recurrent_kernel), bias, live)
    outputs = history[0]
    if live is not None and layer.zero_output_for_mask:
        outputs = tf.where(live, outputs, 0)
    outputs = _swapped(outputs) if layer.return_sequences else outputs[-1]
    return [outputs, *(each[-1] for each in history)] if layer.return_state else outputs


class _Loops:
    """Runs a cell forwards and backwards through time. No row of a batch meets another."""

    def __init__(self, cell: Cell, states: int) -> None:
        self._cell, self._states = cell, states
        self._forwards, self._backwards = (
            tf.function(loop, jit_compile=True, autograph=False)
            for loop in (self._run_forwards, self._run_backwards)
        )

    def __call__(self, given: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, live: Any) -> States:
        """Returns each state after each time step. The first state is the output."""
        rows = tf.shape(given)[1]
        filled = tf.reduce_min(tf.where(rows <= _BATCHES, _BATCHES, _BATCHES[-1]))
        filling = (filled - rows) * tf.constant([[0, 0], [0, 1], [0, 0]])
        given, live = (
            x if x is None else tf.ensure_shape(tf.pad(x, filling), [x.shape[0], None, x.shape[2]])
            for x in (given, live)
        )

        @tf.custom_gradient
        def run(given: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[Any, Any]:
            carried, before, after = self._forwards(
                *map(tf.stop_gradient, (given, kernel, bias)), live
            )

            def gradients(*slopes: tf.Tensor) -> tuple[tf.Tensor, ...]:
                of_given, of_carried = self._backwards(given, kernel, live, carried, before, slopes)
                flat = as_matrix(of_carried)
                of_kernel = tf.matmul(as_matrix(before[0]), flat, transpose_a=True)
                return of_given, of_kernel, tf.reduce_sum(flat, 0)

            return after, gradients

        return [each[:, :rows] for each in run(given, kernel, bias)]

    def _step(self, given: tf.Tensor, carried: tf.Tensor, states: States, live: Any) -> States:
        moved = self._cell(given, carried, states)
        return (
            moved
            if live is None
            else [tf.where(live, *pair) for pair in zip(moved, states, strict=True)]
        )

    def _run_forwards(self, given: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, live: Any) -> Any:
        def step(last: Any, time: tf.Tensor) -> tuple[tf.Tensor, States]:
            carried = last[1][0] @ kernel + bias
            return carried, self._step(given[time], carried, last[1], _at(live, time))

        blank = [tf.zeros([tf.shape(given)[1], kernel.shape[0]])] * self._states
        carried, after = tf.scan(step, tf.range(given.shape[0]), (given[0], blank))
        return carried, [tf.pad(each[:-1], [[1, 0], [0, 0], [0, 0]]) for each in after], after

    def _run_backwards(
        self, given: tf.Tensor, kernel: tf.Tensor, live: Any, carried: Any, before: Any, slopes: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        transposed = tf.transpose(kernel)

        def step(later: Any, time: tf.Tensor) -> Any:
            inputs = given[time], carried[time], [each[time] for each in before]
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                states = self._step(*inputs, _at(live, time))
            total = [slope[time] + each for slope, each in zip(slopes, later[2], strict=True)]
            of_given, of_carried, (of_output, *of_others) = tape.gradient(
                states, inputs, total, unconnected_gradients="zero"
            )
            return of_given, of_carried, [of_output + of_carried @ transposed, *of_others]

        last = given[0], carried[0], [tf.zeros_like(each[0]) for each in before]
        return tf.scan(step, tf.range(given.shape[0]), last, reverse=True)[:2]


@functools.lru_cache(16)
def _loops(cell: Any, gate: Any, activate: Any) -> _Loops:
    """Threads and runs share the loops, and so what XLA has compiled of them."""
    return _Loops(functools.partial(cell, gate, activate), 2 if cell is _lstm else 1)


def _swapped(sequences: tf.Tensor) -> tf.Tensor:
    """Swaps the first two axes. oneDNN's transposition takes longer to start than this to run."""
    first, second = (sequences.shape[axis] or tf.shape(sequences)[axis] for axis in (0, 1))
    rows = tf.range(second)[:, tf.newaxis] + second * tf.range(first)
    swapped = tf.gather(as_matrix(sequences), rows)
    return tf.ensure_shape(swapped, [sequences.shape[axis] for axis in (1, 0, 2)])


def _at(live: tf.Tensor | None, time: tf.Tensor) -> tf.Tensor | None:
    return None if live is None else live[time]
