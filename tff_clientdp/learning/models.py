"""The Keras networks of the built-in models, and users' model functions from files."""

import contextlib
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tff_clientdp.errors import InputError
from tff_clientdp.learning.vectors import Shape
from tff_clientdp.user_code import from_file

layers = tf.keras.layers

ModelFunction = Callable[..., tf.keras.Model]
# The server holds some 60 bytes for each, between the noise, the optimiser and the checkpoint.
MAX_WEIGHTS = 100_000_000


class Network(NamedTuple):
    """How to build a model, and what is known of it beforehand.

    Attributes:
        function: Takes no argument, as in TFF, or `(input_shape, outputs)`.
        is_dense: Whether a built-in model has only layers that need no tracing to be trusted.
        fixed_features: Builds a layer without weights, which each image passes once, ahead of it.
    """

    function: ModelFunction
    is_built_in: bool = True
    is_linear: bool = False
    is_dense: bool = True
    fixed_features: Callable[[], tf.keras.layers.Layer] | None = None

    def builder(self, input_shape: Any, outputs: Any) -> Callable[[], tf.keras.Model]:
        parameters = inspect.signature(self.function).parameters.values()
        if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
            return functools.partial(self.function, input_shape, outputs)
        return self.function


def users_function(model: str | ModelFunction) -> ModelFunction:
    return from_file(model, "model", "function") if isinstance(model, str) else model


def dense(
    input_shape: Shape, outputs: int, hidden: tuple[int, ...] = (), use_bias: bool = True
) -> tf.keras.Model:
    widths = [math.prod(input_shape), *hidden, outputs]
    check_size(sum(map(math.prod, itertools.pairwise(widths))))
    body = [layers.Dense(width, activation="relu") for width in hidden]
    first = "glorot_uniform" if hidden else "zeros"
    head = layers.Dense(outputs, use_bias=use_bias, kernel_initializer=first)
    return tf.keras.Sequential([tf.keras.Input(input_shape), layers.Flatten(), *body, head])


def stored_plain_cnn(input_shape: Shape, outputs: int) -> tf.keras.Model:
    """Only a stored run has this network, whose checkpoint holds its weights alone."""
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


def cnn(input_shape: Shape, outputs: int) -> tf.keras.Model:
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


def check_size(weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise InputError(
            f"The model has {weights:,} weights to train, and the limit is {MAX_WEIGHTS:,}. Make "
            "its layers smaller, or freeze some."
        )


def all_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    # `Model.layers` doesn't look inside custom layers, and Keras has no public way to.
    return list(model._flatten_layers())


def restart_names() -> None:
    """Keeps the next model's names, such as `dense_7`, from showing how many came before it."""
    getattr(tf.keras.backend, "reset_uids", tf.keras.backend.clear_session)()


@contextlib.contextmanager
def names_kept() -> Iterator[None]:
    """Keeps the copies that an engine builds, as the clients' sizes need, out of later names.

    Keras 3 counts in each thread apart, and so needs nothing.
    """
    counts: dict = getattr(
        sys.modules.get("keras.src.backend"), "get_default_graph_uid_map", dict
    )()
    before = dict(counts)
    try:
        yield
    finally:
        counts.clear()
        counts.update(before)
