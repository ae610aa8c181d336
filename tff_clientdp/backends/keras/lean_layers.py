"""Cheaper ways to compute what Keras's recurrent, normalising and attention layers do.

On a CPU their own spend much on transposing, and on starting small products. Here only the
recurrence is left inside the loop over time, and XLA compiles it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.framework import ops

from tff_clientdp.backends.keras.layers import all_layers, is_usual
from tff_clientdp.backends.keras.task import is_keras_activation
from tff_clientdp.backends.keras.updates import as_matrix


def make_lean(model: tf.keras.Model) -> None:
    """Changes how the model's plain recurrent and normalising layers compute, but not what."""
    for layer in all_layers(model):
        if suits(layer):
            lean = functools.partial(_recur, layer, layer.call)
        elif _normalises_last_axis(layer):
            lean = functools.partial(_normalise, layer)
        else:
            continue
        vars(layer)["call"] = tf.autograph.experimental.do_not_convert(lean)


def _normalises_last_axis(layer: Any) -> bool:
    if type(layer) is not tf.keras.layers.LayerNormalization or not layer.built:
        return False
    # Keras 2 counts its axes from the front once it is built, and only then fuses the last ones.
    is_last = tf.nest.flatten(layer.axis) == [-1] or getattr(layer, "_fused", False)
    is_known = is_usual(layer, free=f"{_OUTSIDE}|axis|epsilon")
    return is_last and is_known and len(layer.gamma.shape) == 1


def _normalise(layer: Any, inputs: tf.Tensor, **_: Any) -> tf.Tensor:
    centred = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
    variance = tf.reduce_mean(centred * centred, -1, keepdims=True)
    return centred * tf.math.rsqrt(variance + layer.epsilon) * layer.gamma + layer.beta


def einsum_as_product(kind: str, inputs: Sequence[tf.Tensor], output: tf.Tensor) -> Any:
    """A `Rewrite`."""
    if kind != "Einsum" or len(inputs) != 2:
        return None
    *given, wanted = output.op.get_attr("equation").decode().replace("->", ",").split(",")
    letters = "".join([*given, wanted])
    # No ellipsis, no diagonal, and no axis that is summed on its own.
    if "." in letters or any(len(set(axes)) < len(axes) for axes in given):
        return None
    if any(letters.count(axis) < 2 for axis in letters) or not all([*given, wanted]):
        return None
    return _product(list(zip(given, inputs, strict=True)), wanted)


def _product(operands: list[tuple[str, tf.Tensor]], wanted: str) -> tf.Tensor:
    """Every tensor keeps its last axis last, so that moving the others copies whole rows."""
    if wanted[-1] not in operands[1][0]:
        operands.reverse()
    (left, _), (right, _) = operands
    shared = [axis for axis in wanted if axis in left and axis in right]
    summed = [axis for axis in left if axis not in wanted]
    lengths: dict[str, Any] = {}
    matrices, order, flips = [], list(shared), []
    for axes, tensor in operands:
        own = {a: tensor.shape[n] or tf.shape(tensor)[n] for n, a in enumerate(axes)}
        free = [axis for axis in wanted if axis in axes and axis not in shared]
        flips.append(axes[-1] in summed)
        groups = [free, summed] if flips[-1] else [summed, free]
        moved = _moved(tensor, axes, [*shared, *groups[0], *groups[1]])
        sizes = [math.prod(own[axis] for axis in group) for group in groups]
        matrices.append(tf.reshape(moved, [*(own[axis] for axis in shared), *sizes]))
        lengths, order = lengths | {axis: own[axis] for axis in free}, order + free
    product = tf.matmul(*matrices, transpose_a=not flips[0], transpose_b=flips[1])
    shape = [*tf.unstack(tf.shape(product)[: len(shared)], len(shared)), *lengths.values()]
    return _moved(tf.reshape(product, shape), order, wanted)


def _moved(tensor: tf.Tensor, axes: Sequence[str], order: Sequence[str]) -> tf.Tensor:
    return tensor if [*axes] == [*order] else tf.transpose(tensor, [*map(axes.index, order)])


layers = tf.keras.layers

States = list[tf.Tensor]
# From the products of the input and of the last output, and the last states, to the next states.
Cell = Callable[[tf.Tensor, tf.Tensor, States], States]

# XLA compiles once for each shape, so a batch is filled up to 8, 16, 32, … rows.
_BATCHES = 8 * 2 ** np.arange(24, dtype=np.int32)

# The options that are followed here, or that act outside a layer's `call`.
_OUTSIDE = "trainable|.*_regularizer|.*_constraint"
_FREE = f"{_OUTSIDE}|.*activation|.*_bias|return_.*|go_backwards|zero_output_for_mask|unroll|seed"
_registered: list[str] = []


def forget_gradients() -> None:
    """TensorFlow keeps each custom gradient for good, and with it the graph and its examples.

    Call it once a step's gradients have been traced.
    """
    while _registered:
        ops._gradient_registry._registry.pop(_registered.pop(), None)


def suits(layer: Any) -> bool:
    if type(layer) not in _CELLS:
        return False
    activations = layer.activation, getattr(layer, "recurrent_activation", layer.activation)
    return all(map(is_keras_activation, activations)) and is_usual(layer, layer.units, free=_FREE)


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


def _recur(layer: Any, keras_call: Callable[..., Any], inputs: Any, *more: Any, **how: Any) -> Any:
    mask, cell = how.get("mask"), layer.cell
    is_plain = not more and isinstance(inputs, tf.Tensor) and how.get("initial_state") is None
    if not is_plain or inputs.shape[1] is None or not isinstance(mask, tf.Tensor | None):
        return keras_call(inputs, *more, **how)
    gate = getattr(cell, "recurrent_activation", None)
    recurrence = _recurrence(_CELLS[type(layer)], gate, cell.activation, layer.return_sequences)
    live = None if mask is None else tf.cast(mask, tf.bool)[..., tf.newaxis]
    if layer.go_backwards:
        inputs, live = (x if x is None else tf.reverse(x, [1]) for x in (inputs, live))
    bias = cell.bias if cell.use_bias else tf.zeros([cell.kernel.shape[1]])
    states = recurrence(inputs, live, [cell.kernel, cell.recurrent_kernel, bias])
    outputs = states[0]
    if layer.return_sequences:
        states = [each[:, -1] for each in states] if layer.return_state else []
    if live is not None and layer.zero_output_for_mask:
        outputs = tf.where(live if layer.return_sequences else live[:, -1], outputs, 0)
    return [outputs, *states] if layer.return_state else outputs


class _Recurrence:
    """Runs a cell forwards and backwards through time. No row of a batch meets another."""

    def __init__(self, cell: Cell, states: int, returns_sequences: bool) -> None:
        self._cell, self._states, self._returns_sequences = cell, states, returns_sequences
        self._forwards, self._backwards = (
            tf.function(half, jit_compile=True, autograph=False)
            for half in (self._run_forwards, self._run_backwards)
        )

    def __call__(self, inputs: tf.Tensor, live: Any, weights: list[Any]) -> States:
        """Returns each state, at every time step or at the last. The first is the output."""
        rows = tf.shape(inputs)[0]
        filled = tf.reduce_min(tf.where(rows <= _BATCHES, _BATCHES, _BATCHES[-1]))
        filling = (filled - rows) * tf.constant([[0, 1], [0, 0], [0, 0]])
        inputs, live = (
            x if x is None else tf.ensure_shape(tf.pad(x, filling), [None, *x.shape[1:]])
            for x in (inputs, live)
        )

        @tf.custom_gradient
        def run(*given: tf.Tensor) -> tuple[Any, Any]:
            states, kept = self._forwards(live, *map(tf.stop_gradient, given))
            return states, lambda *grads: self._backwards(live, *given, kept, grads)

        states = run(inputs, *map(tf.convert_to_tensor, weights))
        if not tf.executing_eagerly():
            _registered.append(states[0].op.get_attr("_gradient_op_type").decode())
        # The gradient of `each[:rows]` would be copied one value at a time.
        return [tf.split(each, [rows, filled - rows])[0] for each in states]

    def _step(self, given: tf.Tensor, carried: tf.Tensor, states: States, live: Any) -> States:
        moved = self._cell(given, carried, states)
        return moved if live is None else list(map(tf.where, itertools.repeat(live), moved, states))

    def _run_forwards(self, live: Any, inputs: Any, kernel: Any, recurrent: Any, bias: Any) -> Any:
        live, inputs = _swapped((live, inputs))
        length, width = inputs.shape[0], kernel.shape[1]
        # A GRU has a second bias, for its recurrent product.
        own_bias, *second = tf.unstack(as_matrix(bias))
        given = tf.reshape(as_matrix(inputs) @ kernel + own_bias, [length, -1, width])

        def step(time: tf.Tensor, states: States) -> tuple[States, list[tf.Tensor]]:
            now, carried = _unfused([_at(time, given), sum(second, states[0] @ recurrent)])
            return self._step(now, carried, states, _at(time, live)), [carried, *states]

        blank = [tf.zeros([tf.shape(given)[1], recurrent.shape[0]])] * self._states
        states, (carried, *before) = _scan(step, length, blank, 1 + self._states)
        if self._returns_sequences:
            pairs = zip(before, states, strict=True)
            states = _swapped([tf.concat([each[1:], last[None]], 0) for each, last in pairs])
        return states, (given, carried, before)

    def _run_backwards(
        self, live: Any, inputs: Any, kernel: Any, recurrent: Any, bias: Any, kept: Any, grads: Any
    ) -> list[tf.Tensor]:
        live, inputs = _swapped((live, inputs))
        before, transposed = kept[2], tf.transpose(recurrent)
        at_end = [tf.zeros_like(each[0]) for each in before] if self._returns_sequences else grads
        by_time = _swapped(grads) if self._returns_sequences else None

        def step(time: tf.Tensor, later: States) -> tuple[States, list[tf.Tensor]]:
            now = _unfused(_at(time, kept))
            with tf.GradientTape() as tape:
                tape.watch(now)
                states = self._step(now[0], now[1], now[2], _at(time, live))
            total = list(map(tf.add, later, _at(time, by_time))) if by_time else later
            *of_products, (of_output, *of_others) = _unfused(
                tape.gradient(states, now, total, unconnected_gradients="zero")
            )
            return [of_output + of_products[1] @ transposed, *of_others], of_products

        _, found = _scan(step, inputs.shape[0], list(at_end), 2, reverse=True)
        of_given, of_carried = map(as_matrix, found)
        of_biases = [tf.reduce_sum(each, 0) for each in (of_given, of_carried)]
        return [
            _swapped(tf.reshape(tf.matmul(of_given, kernel, transpose_b=True), tf.shape(inputs))),
            tf.matmul(as_matrix(inputs), of_given, transpose_a=True),
            tf.matmul(as_matrix(before[0]), of_carried, transpose_a=True),
            tf.stack(of_biases) if bias.shape.rank == 2 else of_biases[0],
        ]


@functools.lru_cache(16)
def _recurrence(cell: Any, gate: Any, activate: Any, returns_sequences: bool) -> _Recurrence:
    """Threads and runs share these, and so what XLA has compiled of them."""
    states = 2 if cell is _lstm else 1
    return _Recurrence(functools.partial(cell, gate, activate), states, returns_sequences)


def _scan(
    step: Callable[..., Any], length: int, first: States, kept: int, reverse: bool = False
) -> tuple[States, list[tf.Tensor]]:
    """Returns the last states, and each of the `kept` tensors that a step gives beside them."""

    def body(count: tf.Tensor, states: States, arrays: list[tf.TensorArray]) -> Any:
        states, values = step(time := length - 1 - count if reverse else count, states)
        return count + 1, states, [a.write(time, v) for a, v in zip(arrays, values, strict=True)]

    start = 0, first, [tf.TensorArray(tf.float32, length) for _ in range(kept)]
    _, last, arrays = tf.while_loop(lambda count, *_: count < length, body, start)
    return last, [array.stack() for array in arrays]


def _unfused(tensors: Any) -> Any:
    """Fused with a slice at a time step, the gates would be computed one value at a time."""
    return tf.nest.pack_sequence_as(tensors, xla.optimization_barrier(*tf.nest.flatten(tensors)))


def _swapped(sequences: Any) -> Any:
    """Puts time before the batch, or back after it."""
    return tf.nest.map_structure(
        lambda x: x if x is None else tf.transpose(x, [1, 0, 2]), sequences
    )


def _at(time: tf.Tensor, sequences: Any) -> Any:
    # For a slice, XLA would first pad the whole sequence.
    return tf.nest.map_structure(lambda x: x if x is None else tf.gather(x, time), sequences)
