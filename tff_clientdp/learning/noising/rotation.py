"""A fixed random rotation, which spreads any vector evenly over its coordinates."""

import math

import numpy as np
import tensorflow as tf

_MOST_SIDE = 48


class Rotation:
    """Random signs, then a Hartley transform along each axis of a nearly cubic array.

    It needs far less padding than a Hadamard transform, and runs as a few matrix products.

    Attributes:
        size: That of a rotated vector.
    """

    def __init__(self, length: int) -> None:
        self._length, self._sides = length, list[int]()
        for axes in range(max(math.ceil(math.log(length, _MOST_SIDE)), 1), 0, -1):
            self._sides.append(math.ceil((length / math.prod(self._sides)) ** (1 / axes)))
        self.size = math.prod(self._sides)

    def turn(self, vector: tf.Tensor) -> tf.Tensor:
        return self._transformed(self._flipped(tf.pad(vector, [[0, self.size - self._length]])))

    def turn_back(self, vector: tf.Tensor) -> tf.Tensor:
        return self._flipped(self._transformed(vector))[: self._length]

    def _flipped(self, vector: tf.Tensor) -> tf.Tensor:
        heads = tf.random.stateless_uniform([self.size], [0, 0], alg="philox") < 0.5
        return tf.where(heads, vector, -vector)

    def _transformed(self, vector: tf.Tensor) -> tf.Tensor:
        """It is its own inverse. Each product also moves the last axis to the front."""
        for side in reversed(self._sides):
            angles = 2 * np.pi / side * np.outer(np.arange(side), np.arange(side))
            hartley = (np.cos(angles) + np.sin(angles)) / math.sqrt(side)
            vector = tf.matmul(hartley, tf.reshape(vector, [-1, side]), transpose_b=True)
        return tf.reshape(vector, [self.size])
