"""Batch normalisation's moving statistics, which are released inside each round's clipped sum.

They follow the trainable weights in the model's vector: all the means, and then all the variances.
A client trains on its own batches' statistics, and sends how far those moved the moving ones.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.backends.keras.layers import all_layers
from tff_clientdp.runtime import digest, flatten, unflatten

# Keras's own ε, which keeps a unit that never varies from dividing by zero.
_FLOOR = 1e-3
# How far the statistics drift in a round, and how far they start off, in their own deviations.
_DRIFT, _FIRST_GAP = 0.05, 0.5


def normalising_layers(model: tf.keras.Model) -> list[Any]:
    return [x for x in all_layers(model) if isinstance(x, tf.keras.layers.BatchNormalization)]


def moving_in_training(model: tf.keras.Model, examples: Any) -> tuple[int, ...]:
    """Returns the numbers of the layers that aren't frozen, or called with training=False."""
    layers = normalising_layers(model)
    before = [layer.get_weights() for layer in layers]
    if layers:
        # Examples with just the statistics that a layer starts from would hide its step.
        for layer in layers:
            layer.moving_mean.assign_add(tf.fill(layer.moving_mean.shape, np.float32(np.pi)))
        shifted = [digest(layer.get_weights()) for layer in layers]
        model(examples, training=True)
    moving = [n for n, layer in enumerate(layers) if digest(layer.get_weights()) != shifted[n]]
    for layer, weights in zip(layers, before, strict=True):
        layer.set_weights(weights)
    return tuple(moving)


class MovingStatistics:
    """Those of one copy of a model."""

    def __init__(self, model: tf.keras.Model, numbers: tuple[int, ...]) -> None:
        found = normalising_layers(model) if numbers else []
        self._layers = layers = [found[number] for number in numbers]
        self.variables = [x.moving_mean for x in layers] + [x.moving_variance for x in layers]
        self._shapes = [tuple(variable.shape) for variable in self.variables]
        self.size = sum(int(np.prod(shape)) for shape in self._shapes)

    def keep_pace(self, cohort: float, most_momentum: float) -> None:
        """The server averages the cohort's steps, so each stands for that many of Keras's."""
        for layer in self._layers:
            layer.momentum = min(layer.momentum**cohort, most_momentum)

    def assign(self, values: tf.Tensor) -> None:
        for variable, value in zip(self.variables, unflatten(values, self._shapes), strict=True):
            variable.assign(value)

    def moved_from(self, first: tf.Tensor) -> tf.Tensor:
        """Returns the change, in units that are alike for all features."""
        return (flatten(self.variables) - first) / units_of(first)


def after_round(first: np.ndarray, moves: np.ndarray, noise: float, rounds: int) -> np.ndarray:
    """Returns the next statistics, from the released mean of the moves and its noise's deviation.

    The noisier that is, the shorter the step, so that the errors of several rounds cancel.
    """
    if noise:
        gain = min(max(_DRIFT / noise, 2 / (rounds + 1)), _FIRST_GAP / noise, 1)
        moves = gain * moves
    means, variances = np.split(first + moves * units_of(first).numpy(), 2)
    # A noised variance stays above zero.
    least = np.split(first, 2)[1] * (0.5 if noise else 0)
    return np.append(means, np.maximum(variances, least)).astype(np.float32)


def units_of(statistics: tf.Tensor) -> tf.Tensor:
    variances = tf.split(statistics, 2)[1] + _FLOOR
    return tf.concat([tf.sqrt(variances), variances], 0)
