"""Recognises a model that is no more than a stack of Dense layers."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf


class DenseLayer(NamedTuple):
    use_bias: bool
    activation: Callable[[tf.Tensor], tf.Tensor]


def dense_layers(model: tf.keras.Model) -> list[DenseLayer] | None:
    """Returns the model's layers if it is no more than a stack of Dense ones, else None."""
    if type(model) is not tf.keras.Sequential or model.non_trainable_weights:
        return None
    layers = list(model.layers)
    if type(layers[0]) is tf.keras.layers.Flatten and layers[0].data_format == "channels_last":
        layers.pop(0)
    elif len(model.input_shape) != 2:
        return None
    if len(set(map(id, layers))) == len(layers) and all(map(_is_plain_dense, layers)):
        return [DenseLayer(layer.use_bias, layer.activation) for layer in layers]
    return None


def _is_plain_dense(layer: tf.keras.layers.Layer) -> bool:
    return (
        type(layer) is tf.keras.layers.Dense
        and layer.compute_dtype == "float32"
        and not (layer.kernel_regularizer or layer.bias_regularizer or layer.activity_regularizer)
        and is_keras_activation(layer.activation)
    )


def is_keras_activation(function: Callable[[tf.Tensor], tf.Tensor]) -> bool:
    """A user's own might mix examples, and so, in a batch of clients, mix clients."""
    return getattr(tf.keras.activations, getattr(function, "__name__", ""), None) is function
