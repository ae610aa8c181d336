"""The built-in models, and users' model functions from files."""

import functools
import inspect
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from tff_clientdp.errors import InputError
from tff_clientdp.learning.vectors import Shape

layers = tf.keras.layers

ModelFunction = Callable[..., tf.keras.Model]
BUILT_IN = ("linear", "mlp", "cnn", "scatter")


class ModelChoice(NamedTuple):
    """A built-in model's name, FILE.py:FUNCTION or a function, and the built-in models' options."""

    model: str | ModelFunction
    hidden: tuple[int, ...] = ()
    coarse_features: bool = False


def linear(input_shape: Shape, outputs: int, use_bias: bool = True) -> tf.keras.Model:
    head = layers.Dense(outputs, use_bias=use_bias, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), layers.Flatten(), head])


def mlp(input_shape: Shape, outputs: int, hidden: tuple[int, ...]) -> tf.keras.Model:
    body = [layers.Dense(width, activation="relu") for width in hidden]
    return tf.keras.Sequential(
        [tf.keras.Input(input_shape), layers.Flatten(), *body, layers.Dense(outputs)]
    )


def cnn(input_shape: Shape, outputs: int) -> tf.keras.Model:
    return tf.keras.Sequential(
        [
            tf.keras.Input(input_shape),
            layers.Conv2D(16, 5, strides=2, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            layers.Flatten(),
            layers.Dense(32, activation="relu"),
            layers.Dense(outputs),
        ]
    )


def model_builder(
    choice: ModelChoice, input_shape: Shape, outputs: int
) -> Callable[[], tf.keras.Model]:
    """Returns a function that builds the model anew. For scatter, that is the trained head.

    A user's function takes no argument, as in TFF, or `(input_shape, outputs)`.
    """
    built_in: dict[str, ModelFunction] = {
        "linear": linear,
        "mlp": functools.partial(mlp, hidden=choice.hidden),
        "cnn": cnn,
        "scatter": functools.partial(linear, use_bias=False),
    }
    model = choice.model
    function = (built_in.get(model) or _from_file(model)) if isinstance(model, str) else model
    parameters = inspect.signature(function).parameters.values()
    if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
        return functools.partial(function, input_shape, outputs)
    return function


def all_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    # `Model.layers` doesn't look inside custom layers, and Keras has no public way to.
    return list(model._flatten_layers())


def architecture(model: tf.keras.Model) -> list[str]:
    """Describes each layer in a line that is the same in every process and Keras version."""
    return [
        _describe(layer)
        for layer in all_layers(model)
        if not isinstance(layer, tf.keras.Model | layers.InputLayer)
    ] + [f"weights of shapes {[tuple(weight.shape) for weight in model.trainable_weights]}"]


def _describe(layer: tf.keras.layers.Layer) -> str:
    names = ("units", "filters", "kernel_size", "pool_size", "strides", "activation", "rate")
    values = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    plain = {name: getattr(value, "__name__", value) for name, value in values.items()}
    shown = [f"{n}={v}" for n, v in plain.items() if isinstance(v, str | int | float | tuple)]
    return f"{type(layer).__name__}({', '.join(shown)})"


def _from_file(reference: str) -> ModelFunction:
    path, _, name = reference.rpartition(":")
    if not Path(path).is_file():
        raise InputError(f"The model file {path} doesn't exist.")
    try:
        namespace = runpy.run_path(path, run_name=Path(path).stem)
    except Exception as error:
        raise InputError(f"The model file {path} failed to run: {error!r}") from error
    if not callable(namespace.get(name)):
        functions = [key for key, value in namespace.items() if inspect.isfunction(value)]
        raise InputError(f"{path} has no function {name!r}. It has: {', '.join(functions)}.")
    return namespace[name]
