"""The built-in models, and users' model functions from files."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tff_clientdp.errors import InputError
from tff_clientdp.learning import language_models
from tff_clientdp.learning.vectors import Shape
from tff_clientdp.user_code import from_file

layers = tf.keras.layers

ModelFunction = Callable[..., tf.keras.Model]
LANGUAGE_MODELS = ("ngram", "rnn", "transformer")
# The server holds some 60 bytes for each, between the noise, the optimiser and the checkpoint.
MAX_WEIGHTS = 100_000_000


class ModelChoice(NamedTuple):
    """A built-in model's name, FILE.py:FUNCTION or a function, and the built-in models' options."""

    model: str | ModelFunction
    hidden: tuple[int, ...] = ()
    coarse_features: bool = False
    sums_losses: bool = False
    normalised_cnn: bool = False
    takes_compiled_loss: bool = False

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.model, str) and ".py:" not in self.model


def linear(input_shape: Shape, outputs: int, use_bias: bool = True) -> tf.keras.Model:
    head = layers.Dense(outputs, use_bias=use_bias, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), layers.Flatten(), head])


def mlp(input_shape: Shape, outputs: int, hidden: tuple[int, ...]) -> tf.keras.Model:
    widths = [math.prod(input_shape), *hidden, outputs]
    check_size(sum(map(math.prod, itertools.pairwise(widths))))
    body = [layers.Dense(width, activation="relu") for width in hidden]
    return tf.keras.Sequential(
        [tf.keras.Input(input_shape), layers.Flatten(), *body, layers.Dense(outputs)]
    )


def cnn(input_shape: Shape, outputs: int) -> tf.keras.Model:
    return tf.keras.Sequential(
        [
            *image_input(input_shape),
            layers.Conv2D(16, 5, strides=2, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            layers.Flatten(),
            layers.Dense(32, activation="relu"),
            layers.Dense(outputs),
        ]
    )


def normalised_cnn(input_shape: Shape, outputs: int) -> tf.keras.Model:
    """Few weights to noise, and activations that the noise can't blow up."""
    return tf.keras.Sequential(
        [
            *image_input(input_shape),
            layers.Conv2D(16, 5, strides=2, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            Standardised(),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            layers.Flatten(),
            Standardised(),
            layers.Dense(outputs, kernel_initializer="zeros"),
        ]
    )


@tf.keras.utils.register_keras_serializable("tff_clientdp")
class Standardised(tf.keras.layers.Layer):
    """Gives each example a mean of 0 and a variance of 1, without Keras 2's fused kernel."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        axes = list(range(1, len(inputs.shape)))
        centred = inputs - tf.reduce_mean(inputs, axes, keepdims=True)
        return centred * tf.math.rsqrt(
            tf.reduce_mean(centred * centred, axes, keepdims=True) + 1e-3
        )


def image_input(shape: Shape) -> list[Any]:
    return [tf.keras.Input(shape), *([layers.Reshape((*shape, 1))] if len(shape) == 2 else [])]


def model_builder(
    choice: ModelChoice, input_shape: Any, outputs: Any
) -> Callable[[], tf.keras.Model]:
    """Returns a function that builds the model anew. For scatter, that is the trained head.

    A user's function takes no argument, as in TFF, or `(input_shape, outputs)`.
    """
    built_in: dict[str, ModelFunction] = {
        "linear": linear,
        "mlp": functools.partial(mlp, hidden=choice.hidden),
        "cnn": normalised_cnn if choice.normalised_cnn else cnn,
        "ngram": language_models.ngram,
        "rnn": functools.partial(language_models.rnn, hidden=choice.hidden),
        "transformer": functools.partial(language_models.transformer, hidden=choice.hidden),
        "scatter": functools.partial(linear, use_bias=False),
    }
    model = choice.model
    function = (
        (built_in.get(model) or from_file(model, "model", "function"))
        if isinstance(model, str)
        else model
    )
    parameters = inspect.signature(function).parameters.values()
    if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
        return functools.partial(function, input_shape, outputs)
    return function


def check_size(weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise InputError(
            f"The model has {weights:,} weights to train, and the limit is {MAX_WEIGHTS:,}. Make "
            "its layers smaller, or freeze some."
        )


def all_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    # `Model.layers` doesn't look inside custom layers, and Keras has no public way to.
    return list(model._flatten_layers())
