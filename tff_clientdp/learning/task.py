"""A model joined to the examples that it learns from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_clientdp.data.fields import unpacked
from tff_clientdp.data.population import Partition
from tff_clientdp.data.sparse_rows import Features, SparseRows
from tff_clientdp.learning.objective import Objective
from tff_clientdp.learning.vectors import Shape, unflatten

# Sparse rows are made dense all at once up to this size, and beyond it a batch at a time.
_MOST_DENSE_VALUES = 2**26


class Traits(NamedTuple):
    """What tracing a training step showed. The defaults are those of the built-in models.

    Attributes:
        is_random: Whether it draws random numbers, as dropout does.
        writes_variables: Whether it assigns to any, as a counter does.
        tables: The numbers of the large trainable weights of which it reads only some rows.
    """

    is_random: bool = False
    writes_variables: bool = False
    tables: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Task:
    """What a client needs in order to train.

    Attributes:
        shapes: Those of the trainable weights.
        frozen: The other weights. Every client starts from these, and none can change them.
        trial: Some unprotected examples. A model may keep what it first sees, so it sees these.
        is_linear: Whether the model is no more than a kernel and a bias.
        sums_losses: Whether a step follows the sum of its batch's losses, and not their mean.
    """

    build: Callable[[], tf.keras.Model]
    features: Features
    labels: np.ndarray
    partition: Partition
    objective: Objective
    shapes: tuple[Shape, ...]
    frozen: tuple[np.ndarray, ...]
    trial: np.ndarray
    traits: Traits = field(default_factory=Traits)
    is_linear: bool = False
    sums_losses: bool = False

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def is_plain(self) -> bool:
        """Whether each example is one array with one label and one loss, as shortcuts assume."""
        return self.objective.is_plain and self.labels.ndim == 1 and not self.trial.dtype.names

    def new_model(self) -> tf.keras.Model:
        model = self.build()
        model(as_tensors(self.trial), training=False)
        self.restore_frozen(model)
        return model

    def restore_frozen(self, model: tf.keras.Model) -> None:
        for variable, value in zip(model.non_trainable_weights, self.frozen, strict=True):
            variable.assign(value)

    def assign(self, model: tf.keras.Model, weights: tf.Tensor) -> None:
        values = unflatten(weights, self.shapes)
        for variable, value in zip(model.trainable_weights, values, strict=True):
            variable.assign(value)

    def batch_loss(self, model: tf.keras.Model, features: Any, labels: Any) -> tf.Tensor:
        loss = self.objective.batch_loss(labels, model(features, training=True), self.sums_losses)
        return tf.add_n([loss, *model.losses])


def as_tensors(examples: Features) -> Any:
    return tf.nest.map_structure(tf.constant, unpacked(examples[:]))


def spec_of(examples: Features) -> Any:
    """Describes a batch of any size."""
    parts = unpacked(examples[:0])
    return tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), parts)


def gatherer(examples: Features) -> Callable[[tf.Tensor], Any]:
    """Returns a function for graphs, from row numbers to dense features or labels."""
    if not isinstance(examples, SparseRows) or math.prod(examples.shape) <= _MOST_DENSE_VALUES:
        tensors = as_tensors(examples)
        return lambda rows: tf.nest.map_structure(lambda part: tf.gather(part, rows), tensors)

    def gather(rows: tf.Tensor) -> tf.Tensor:
        dense = tf.numpy_function(examples.__getitem__, [rows], tf.float32, stateful=False)
        return tf.ensure_shape(dense, [*rows.shape, examples.shape[1]])

    return gather
