"""Tells one model from another, so that a stored run goes on only with its own."""

import numpy as np
import tensorflow as tf

from tff_clientdp.learning.isolation import TracedStep
from tff_clientdp.learning.models import all_layers
from tff_clientdp.learning.vectors import digest

layers = tf.keras.layers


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


def given_weights(model: tf.keras.Model, twin: tf.keras.Model) -> dict[str, str]:
    """Returns a digest of each weight that isn't random, as two builds agree on it."""
    # An unseeded initialiser that the builds share repeats its draw, but only in this process.
    shared = set(_unseeded_initialisers(all_layers(twin)))
    drawn = {
        id(weight)
        for layer in all_layers(model)
        if shared.intersection(_unseeded_initialisers([layer]))
        for weight in layer.weights
    }
    return {
        f"{role} weight {index + 1}, of shape {tuple(ours.shape)}": digest([ours.numpy()])
        for role, pairs in {
            "trainable": zip(model.trainable_weights, twin.trainable_weights, strict=False),
            "frozen": zip(model.non_trainable_weights, twin.non_trainable_weights, strict=False),
        }.items()
        for index, (ours, theirs) in enumerate(pairs)
        if id(ours) not in drawn and np.array_equal(ours.numpy(), theirs.numpy())
    }


def probe_weights(size: int) -> np.ndarray:
    return (0.1 * np.sin(np.arange(size) ** 2.0 % 1009)).astype(np.float32)


def responses(model: tf.keras.Model, examples: tf.Tensor, step: TracedStep) -> dict[str, list]:
    """Returns what the model computes, which shows an edit that its layers' names don't."""
    outputs = model(examples, training=False)
    found = {
        "outputs": np.concatenate([np.ravel(each)[:64] for each in tf.nest.flatten(outputs)]),
        "penalties": [sum(map(float, model.losses))],
        # Each version of Keras has random layers draw in its own way.
        f"losses in training, on TensorFlow {tf.__version__}": [step.loss()],
    }
    return {name: np.nan_to_num(np.array(values, float)).tolist() for name, values in found.items()}


def _unseeded_initialisers(some: list[tf.keras.layers.Layer]) -> list[int]:
    return [
        id(part)
        for layer in some
        for part in vars(layer).values()
        if isinstance(part, tf.keras.initializers.Initializer) and hasattr(part, "seed")
        if getattr(part, "_init_seed", part.seed) is None
    ]
