"""Builds a model on trial, and refuses one that doesn't fit its data."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.tables.table import not_private, warn
from tff_clientdp.errors import InputError
from tff_clientdp.learning import fingerprint
from tff_clientdp.learning.models import check_size

_LARGE_FEATURES = 20


def twin_of(
    build: Callable[[], tf.keras.Model], model: tf.keras.Model, examples: tf.Tensor
) -> tf.keras.Model:
    twin, _ = try_out(build, examples)
    if set(map(id, model.weights)) & set(map(id, twin.weights)):
        # Clients train side by side, and would then see each other's steps.
        raise InputError(
            "The model function returns the same weights at every call. Build all the layers "
            "inside it; tf.keras.models.clone_model and set_weights copy an existing model."
        )
    return twin


def try_out(build: Callable[[], tf.keras.Model], examples: tf.Tensor) -> tuple[tf.keras.Model, Any]:
    try:
        model = build()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model function failed: {error!r}") from error
    if not isinstance(model, tf.keras.Model):
        raise InputError(f"The model function must return a Keras model, not {model!r}.")
    try:
        return model, tf.nest.map_structure(np.asarray, model(examples, training=False))
    except Exception as error:
        shapes = tf.nest.map_structure(lambda part: str(tuple(part.shape[1:])), examples)
        # A sweep keeps our messages, and this one's text may quote the test data.
        warnings.warn(f"The model failed with: {error}", stacklevel=2)
        raise InputError(
            f"The model must take examples of shape {shapes} and return "
            f"tensors. It raised {type(error).__name__}, whose text was shown as a warning."
        ) from error


def warn_of_large_features(data: FederatedData) -> None:
    with not_private():
        if not (data.encoding or data.vocabulary) and data.features[:1000].std() > _LARGE_FEATURES:
            warn(
                f"The features are as large as {np.abs(data.features).max():g}, but the built-in "
                "models are tuned for ones near 1. Scale them: divide bytes by 255."
            )


def check_inputs(model: tf.keras.Model, examples: Any) -> None:
    """Keras would cast the examples, or drop some of them, with no error."""
    declared, given = getattr(model, "inputs", None) or [], tf.nest.flatten(examples)
    if declared and len(declared) < len(given):
        raise InputError(f"The model takes {len(declared)} inputs, but the data has {len(given)}.")
    exact = sum(tf.as_dtype(each.dtype) in (tf.int32, tf.int64, tf.float64) for each in declared)
    if declared and exact < sum(each.dtype == tf.int64 for each in given):
        raise InputError(
            "The features are integers that float32 would round. Declare their Input with "
            'dtype="int64".'
        )


def probed(model: tf.keras.Model, examples: Any) -> Any:
    """Returns the outputs under large weights of both signs. Only probabilities stay in [0, 1]."""
    found, first = [], model.get_weights()
    for scale in (30, -30):
        for weight in model.trainable_weights:
            weight.assign(
                scale
                * fingerprint.probe_weights(math.prod(weight.shape) + 1)[1:].reshape(weight.shape)
            )
        found.append(model(examples, training=False))
    model.set_weights(first)
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *found)


def check_weights(model: tf.keras.Model) -> None:
    if not model.trainable_weights:
        raise InputError("The model has no trainable weights.")
    for weight in model.trainable_weights:
        if tf.as_dtype(weight.dtype) != tf.float32:
            raise InputError(f"The model's weight {weight.name} must be float32.")
    check_size(sum(int(np.prod(weight.shape)) for weight in model.trainable_weights))


def check_loss(trial_loss: Callable[[], tf.Tensor]) -> None:
    try:
        trial_loss()
    except Exception as error:
        warnings.warn(f"The loss failed with: {error}", stacklevel=2)
        raise InputError(
            "The model's compiled loss fails on these labels; its error was shown as a warning. "
            "Compile with a loss that takes them as they are, or pass --loss standard."
        ) from error
