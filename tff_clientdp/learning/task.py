"""A model joined to the examples that it learns from."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.errors import InputError
from tff_clientdp.learning.isolation import TracedStep, refuse_leaky_layers
from tff_clientdp.learning.models import BUILT_IN, ModelChoice, model_builder
from tff_clientdp.learning.runtime import Cores, graph
from tff_clientdp.learning.scatter import Scattering
from tff_clientdp.learning.vectors import Shape, flatten, unflatten

_BATCH = 256

# Studies train many models on the same data, which pays for its features once.
_scattered: weakref.WeakKeyDictionary[FederatedData, dict] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Task:
    """What a client needs in order to train.

    Attributes:
        outputs: What the model returns: logits, probabilities, or values for regression.
        shapes: Those of the trainable weights.
        frozen: The other weights. Every client starts from these, and none can change them.
        is_random: Whether training draws random numbers, as dropout does.
    """

    build: Callable[[], tf.keras.Model]
    features: np.ndarray
    labels: np.ndarray
    partition: Partition
    outputs: str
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

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Returns each example's loss: cross-entropy, or squared error for regression."""
        if self.outputs == "values":
            return tf.square(outputs[..., 0] - labels)
        if self.outputs == "probabilities":
            outputs = tf.math.log(outputs + 1e-30)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)

    def batch_loss(
        self, model: tf.keras.Model, features: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        losses = self.losses(labels, model(features, training=True))
        return tf.add_n([tf.reduce_mean(losses), *model.losses])


def prepare(
    data: FederatedData, choice: ModelChoice, cores: Cores, isolated: bool = True
) -> tuple[Task, tf.Tensor, np.ndarray]:
    """Returns the task, freshly drawn weights, and the test examples as the model takes them.

    Args:
        isolated: Whether to refuse a model that lets one client change another's update.
    """
    model = choice.model
    if model in ("cnn", "scatter") and data.features.ndim != 4:
        raise InputError(f"The {model} model needs images. For this data, use linear or mlp.")
    features, test_features, partition = data.features, data.test_features, data.partition
    if model == "scatter":
        features, test_features, partition = _scatter(data, choice.coarse_features, cores)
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
        partition,
        outputs="values" if not data.classes else "probabilities" if sums_to_one else "logits",
        shapes=tuple(tuple(weight.shape) for weight in instance.trainable_weights),
        frozen=tuple(weight.numpy() for weight in instance.non_trainable_weights),
    )
    if not (isinstance(model, str) and model in BUILT_IN):

        def loss(copy: tf.keras.Model) -> tf.Tensor:
            return task.batch_loss(copy, tf.constant(test_features[:16]), data.test_labels[:16])

        step = TracedStep(instance, loss)
        if isolated:
            step.refuse_shared_state()
            step.refuse_unlike(TracedStep(twin, loss))
        task = replace(task, is_random=step.is_random)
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


def _scatter(
    data: FederatedData, coarse: bool, cores: Cores
) -> tuple[np.ndarray, np.ndarray, Partition]:
    """Returns the images' features. A client with an image that overflows them is emptied."""
    known = _scattered.setdefault(data, {})
    if coarse not in known:
        transform = compiled(Scattering(coarse), data.features)

        def padded(images: np.ndarray) -> tf.Tensor:
            # In batches of one shape, an image's rounding doesn't depend on the others' number.
            whole = np.resize(images, (_BATCH, *images.shape[1:]))
            return transform(whole)[: len(images)]

        features, tests = (
            in_batches(padded, x, cores) for x in (data.features, data.test_features)
        )
        broken = ~np.isfinite(features.sum(axis=1))
        features[broken] = 0
        known[coarse] = features, np.nan_to_num(tests), _without_holders(data.partition, broken)
    return known[coarse]


def _without_holders(partition: Partition, rows: np.ndarray) -> Partition:
    """Empties each client that holds one of the flagged rows."""
    before = np.cumsum(np.insert(rows[partition.order], 0, False))
    holds = before[partition.starts + partition.lengths] > before[partition.starts]
    return replace(partition, lengths=np.where(holds.any(1, keepdims=True), 0, partition.lengths))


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
