"""A model joined to the examples that it learns from."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.learning.models import ModelChoice, all_layers, model_builder
from tff_clientdp.learning.runtime import Cores, graph
from tff_clientdp.learning.scatter import Scattering
from tff_clientdp.learning.vectors import Shape, flatten, unflatten

_BATCH = 500

# Studies train many models on the same data, which pays for its features once.
_scattered: weakref.WeakKeyDictionary[FederatedData, dict] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Task:
    """What a client needs in order to train.

    Attributes:
        outputs: What the model returns: logits, probabilities, or values for regression.
        shapes: Those of the trainable weights.
        frozen: The other weights. Every client starts from these, and none can change them.
    """

    build: Callable[[], tf.keras.Model]
    features: np.ndarray
    labels: np.ndarray
    outputs: str
    shapes: tuple[Shape, ...]
    frozen: tuple[np.ndarray, ...]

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

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Returns each example's loss: cross-entropy, or squared error for regression."""
        if self.outputs == "values":
            return tf.square(outputs[..., 0] - labels)
        if self.outputs == "probabilities":
            outputs = tf.math.log(outputs + 1e-30)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)


def prepare(
    data: FederatedData, choice: ModelChoice, cores: Cores
) -> tuple[Task, tf.Tensor, np.ndarray]:
    """Returns the task, freshly drawn weights, and the test examples as the model takes them."""
    model = choice.model
    if model in ("cnn", "scatter") and data.features.ndim != 4:
        raise InputError(f"The {model} model needs images. For this data, use linear or mlp.")
    features, test_features = data.features, data.test_features
    if model == "scatter":
        features, test_features = _scatter(data, Scattering(choice.coarse_features), cores)
    width = len(data.classes) if data.classes else 1
    build = model_builder(choice, features.shape[1:], width)
    instance, sample = _try_out(build, test_features[:16])
    refuse_leaky_layers(instance)
    twin, _ = _try_out(build, test_features[:1])
    if set(map(id, instance.weights)) & set(map(id, twin.weights)):
        # Clients train side by side, and would then see each other's steps.
        raise InputError(
            "The model function returns the same weights at every call. Build all the layers "
            "inside it; tf.keras.models.clone_model and set_weights copy an existing model."
        )
    _check_fit(instance, sample, width)
    sums_to_one = (sample >= 0).all() and np.allclose(sample.sum(axis=1), 1, atol=1e-4)
    task = Task(
        build,
        features,
        data.labels,
        outputs="values" if not data.classes else "probabilities" if sums_to_one else "logits",
        shapes=tuple(tuple(weight.shape) for weight in instance.trainable_weights),
        frozen=tuple(weight.numpy() for weight in instance.non_trainable_weights),
    )
    return task, flatten(instance.trainable_weights), test_features


def in_batches(
    function: Callable[[np.ndarray], tf.Tensor], examples: np.ndarray, cores: Cores
) -> np.ndarray:
    """Applies `function` to `examples`, a batch at a time on each core."""
    starts = range(0, len(examples), _BATCH)
    outputs = cores.map(lambda start: function(examples[start : start + _BATCH]).numpy(), starts)
    return np.concatenate(list(outputs))


def compiled(function: Callable[[tf.Tensor], tf.Tensor], examples: np.ndarray) -> Callable:
    """Returns `function` as a graph for batches of any size."""
    return graph(function, tf.TensorSpec((None, *examples.shape[1:])), users_code=True)


def refuse_leaky_layers(model: tf.keras.Model) -> None:
    """Refuses layers that remember clients' data outside the clipped, noised weights."""
    for layer in all_layers(model):
        if isinstance(layer, tf.keras.layers.BatchNormalization) and layer.trainable:
            remedy = "Use GroupNormalization or LayerNormalization, or set trainable=False."
        elif isinstance(layer, tf.keras.layers.RNN) and layer.stateful:
            remedy = "Set stateful=False."
        else:
            continue
        raise InputError(
            f"Layer {layer.name!r} ({type(layer).__name__}) keeps state from clients' examples "
            f"that is neither clipped nor noised. {remedy}"
        )


def _scatter(
    data: FederatedData, frontend: Scattering, cores: Cores
) -> tuple[np.ndarray, np.ndarray]:
    known = _scattered.setdefault(data, {})
    if frontend.coarse not in known:
        transform = compiled(frontend, data.features)
        known[frontend.coarse] = (
            in_batches(transform, data.features, cores),
            in_batches(transform, data.test_features, cores),
        )
    return known[frontend.coarse]


def _try_out(
    build: Callable[[], tf.keras.Model], examples: np.ndarray
) -> tuple[tf.keras.Model, np.ndarray]:
    try:
        model = build()
    except Exception as error:
        raise InputError(f"The model function failed: {error!r}") from error
    if not isinstance(model, tf.keras.Model):
        raise InputError(f"The model function must return a Keras model, not {model!r}.")
    try:
        return model, model(tf.constant(examples), training=False).numpy()
    except Exception as error:
        raise InputError(
            f"The model must take examples of shape {examples.shape[1:]} and return one tensor. "
            f"It failed with: {error}"
        ) from error


def _check_fit(model: tf.keras.Model, sample: np.ndarray, width: int) -> None:
    if sample.shape[1:] != (width,):
        raise InputError(
            f"The model's output has shape {sample.shape[1:]}, but this data needs ({width},): "
            f"one value for each class, or one for regression. End it with Dense({width})."
        )
    if not model.trainable_weights:
        raise InputError("The model has no trainable weights.")
    for weight in model.trainable_weights:
        if tf.as_dtype(weight.dtype) != tf.float32:
            raise InputError(f"The model's weight {weight.name} must be float32.")
