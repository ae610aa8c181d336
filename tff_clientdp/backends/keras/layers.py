"""The layers of the built-in networks and of an audit's probe, and ways to inspect any layers."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.jsonable import as_json, of_json
from tff_clientdp.tables.curves import Curves

_PRIME = 2**31 - 1

_ALWAYS_FREE = "batch_input_shape|.*_initializer"


@tf.keras.utils.register_keras_serializable("tff_clientdp")
class RecentTokens(tf.keras.layers.Layer):
    """Joins each token to the three before it. That gives their order, with nothing to learn."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        padded, length = tf.pad(inputs, [[0, 0], [3, 0], [0, 0]]), inputs.shape[1]
        return tf.concat([padded[:, start : start + length] for start in range(4)], -1)


@tf.keras.utils.register_keras_serializable("tff_clientdp")
class HashedContext(tf.keras.layers.Layer):
    """Gives each place one of `rows` numbers, from its last `length` tokens."""

    def __init__(self, length: int, rows: int, **options: Any) -> None:
        super().__init__(**options)
        self.length, self.rows = length, rows

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(tf.cast(inputs, tf.int64), [[0, 0], [self.length - 1, 0]])
        code = tf.zeros_like(inputs, tf.int64)
        for start in range(self.length):
            code = (
                code * code + padded[:, start : start + inputs.shape[1]] + 48271 * code
            ) % _PRIME
        return tf.cast(code % self.rows, tf.int32)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"length": self.length, "rows": self.rows}


@tf.keras.utils.register_keras_serializable("tff_clientdp")
class Standardised(tf.keras.layers.Layer):
    """Gives each example a mean of 0 and a variance of 1, without Keras 2's fused kernel."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        axes = list(range(1, len(inputs.shape)))
        centred = inputs - tf.reduce_mean(inputs, axes, keepdims=True)
        return centred * tf.math.rsqrt(
            tf.reduce_mean(centred * centred, axes, keepdims=True) + 1e-3
        )


@tf.keras.utils.register_keras_serializable("tff_clientdp")
class WithCurves(tf.keras.layers.Layer):
    """Appends a table's curves to its encoded rows. It takes them as JSON values."""

    def __init__(self, curves: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.curves = of_json(Curves, curves)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        curves = self.curves
        ramps = {name: each.astype(np.float32) for name, each in curves.as_ramps().items()}
        whitened = inputs[:, curves.start : curves.start + len(ramps["slopes"])]
        climbed = tf.clip_by_value(tf.matmul(whitened, ramps["slopes"]) + ramps["offsets"], 0, 1)
        functions = tf.matmul(climbed, ramps["rises"]) + ramps["first"]
        left, right = (tf.gather(functions, side, axis=1) for side in (curves.left, curves.right))
        return tf.concat([inputs, left * right * curves.scales], 1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"curves": as_json(self.curves)}


def with_probe(
    build: Callable[[], tf.keras.Model],
    shape: tuple[int, ...],
    basis: np.ndarray,
    blocks: int,
    output: int,
) -> Callable[[], tf.keras.Model]:
    def model() -> tf.keras.Model:
        inputs = tf.keras.Input([math.prod(shape) + 1])
        outputs = build()(tf.keras.layers.Reshape(shape)(inputs[:, :-1]))
        return tf.keras.Model(inputs, _Probe(basis, blocks, output)([outputs, inputs[:, -1]]))

    return model


class _Probe(tf.keras.layers.Layer):
    """Passes real examples' outputs on. A canary's are constant, but slope along its direction."""

    def __init__(self, basis: np.ndarray, blocks: int, output: int) -> None:
        super().__init__()
        self._basis, self._favoured = basis, output
        shape = (blocks, len(basis))
        self._forwards = self.add_weight(name="forwards", shape=shape, initializer="zeros")
        self._backwards = self.add_weight(name="backwards", shape=shape, initializer="zeros")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        outputs, marks = inputs
        canary, width = tf.cast(tf.maximum(marks, 0), tf.int32), outputs.shape[-1]
        block, row = canary // len(self._basis), canary % len(self._basis)
        weights = tf.gather(self._backwards, block) - tf.gather(self._forwards, block)
        reach = tf.reduce_sum(weights * tf.gather(self._basis, row), axis=1)
        reach, marks = (
            tf.reshape(x, [-1] + [1] * (len(outputs.shape) - 1)) for x in (reach, marks)
        )
        planted = 1 / width + (reach - tf.stop_gradient(reach)) * tf.one_hot(self._favoured, width)
        return tf.where(marks < 0, outputs, planted)


def all_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    # `Model.layers` doesn't look inside custom layers, and Keras has no public way to.
    return list(model._flatten_layers())


def frozen_weights(model: tf.keras.Model) -> list[Any]:
    """Keras 2 lists a lookup layer's vocabulary among these too, though it is no variable."""
    return [weight for weight in model.non_trainable_weights if hasattr(weight, "assign")]


def is_usual(layer: Any, *arguments: Any, free: str) -> bool:
    """Whether a layer has Keras's defaults in every option but for those that `free` matches.

    A shortcut then needs no list of what it can't do, and refuses any later Keras's new option.
    """
    usual = type(layer)(*arguments, name=layer.name).get_config()
    changed = [name for name, value in layer.get_config().items() if value != usual.get(name)]
    is_own = "call" not in vars(layer) and layer.compute_dtype == "float32"
    return is_own and all(re.fullmatch(f"{_ALWAYS_FREE}|{free}", name) for name in changed)
