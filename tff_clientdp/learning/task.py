"""A model joined to the examples that it learns from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tff_clientdp.data.population import Partition
from tff_clientdp.learning.objective import Objective
from tff_clientdp.learning.vectors import Shape, unflatten


@dataclass(frozen=True, eq=False)
class Task:
    """What a client needs in order to train.

    Attributes:
        shapes: Those of the trainable weights.
        frozen: The other weights. Every client starts from these, and none can change them.
        is_random: Whether training draws random numbers, as dropout does.
    """

    build: Callable[[], tf.keras.Model]
    features: np.ndarray
    labels: np.ndarray
    partition: Partition
    objective: Objective
    shapes: tuple[Shape, ...]
    frozen: tuple[np.ndarray, ...]
    is_random: bool = False

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def new_model(self) -> tf.keras.Model:
        model = self.build()
        if not model.built:
            model(self.features[:1])
        self.restore_frozen(model)
        return model

    def restore_frozen(self, model: tf.keras.Model) -> None:
        for variable, value in zip(model.non_trainable_weights, self.frozen, strict=True):
            variable.assign(value)

    def assign(self, model: tf.keras.Model, weights: tf.Tensor) -> None:
        values = unflatten(weights, self.shapes)
        for variable, value in zip(model.trainable_weights, values, strict=True):
            variable.assign(value)

    def batch_loss(
        self, model: tf.keras.Model, features: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        losses = self.objective.losses(labels, model(features, training=True))
        return tf.add_n([tf.reduce_mean(losses), *model.losses])
