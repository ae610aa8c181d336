"""A model's tensors as one vector, and back."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

Shape = tuple[int, ...]


def flatten(tensors: Iterable[tf.Tensor], dtype: tf.DType = tf.float32) -> tf.Tensor:
    return tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], axis=0)


def unflatten(vector: tf.Tensor, shapes: Sequence[Shape]) -> list[tf.Tensor]:
    parts = tf.split(vector, [math.prod(shape) for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def digest(arrays: Iterable[np.ndarray]) -> str:
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.ravel(array).data)
    return total.hexdigest()[:16]
