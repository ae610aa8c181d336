"""Adds two tensors to a model that only the examples of an audit's canaries reach.

An example's last feature is its canary's number, or −1 for a real one.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf


def probed(
    build: Callable[[], tf.keras.Model], shape: tuple[int, ...], basis: np.ndarray, blocks: int
) -> Callable[[], tf.keras.Model]:
    def model() -> tf.keras.Model:
        inputs = tf.keras.Input([math.prod(shape) + 1])
        outputs = build()(tf.keras.layers.Reshape(shape)(inputs[:, :-1]))
        return tf.keras.Model(inputs, _Probe(basis, blocks)([outputs, inputs[:, -1]]))

    return model


class _Probe(tf.keras.layers.Layer):
    """Passes real examples' outputs on. A canary's are constant, but slope along its direction."""

    def __init__(self, basis: np.ndarray, blocks: int) -> None:
        super().__init__()
        self._basis = basis
        shape = (blocks, len(basis))
        self._forwards = self.add_weight(name="forwards", shape=shape, initializer="zeros")
        self._backwards = self.add_weight(name="backwards", shape=shape, initializer="zeros")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        outputs, marks = inputs
        canary, width = tf.cast(tf.maximum(marks, 0), tf.int32), outputs.shape[-1]
        block, row = canary // len(self._basis), canary % len(self._basis)
        weights = tf.gather(self._backwards, block) - tf.gather(self._forwards, block)
        reach = tf.reduce_sum(weights * tf.gather(self._basis, row), axis=1, keepdims=True)
        planted = 1 / width + (reach - tf.stop_gradient(reach)) * tf.one_hot(0, width)
        return tf.where(marks[:, tf.newaxis] < 0, outputs, planted)
