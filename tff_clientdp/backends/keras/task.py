"""A Keras model joined to its examples, and ways to run it over them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_clientdp.backends.keras.layers import WithCurves, frozen_weights, is_usual
from tff_clientdp.backends.keras.normalisation import MovingStatistics
from tff_clientdp.backends.keras.objective import Objective
from tff_clientdp.backends.linear_model import LinearModel
from tff_clientdp.backends.protocol import Algorithm, Trainer, Workload, image_shape
from tff_clientdp.data.arrays import unpacked
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.runtime import Cores, graph, unflatten
from tff_clientdp.tables.curves import Curves
from tff_clientdp.tables.sparse_rows import Features, SparseRows


class DenseLayer(NamedTuple):
    use_bias: bool
    activation: Callable[[tf.Tensor], tf.Tensor]


def dense_layers(model: tf.keras.Model) -> list[DenseLayer] | None:
    """Returns the layers of a model that has been called, if it is only a stack of Dense ones."""
    if type(model) is not tf.keras.Sequential or "call" in vars(model):
        return None
    if model.non_trainable_weights or model.losses:
        return None
    layers = list(model.layers)
    if type(layers[0]) is tf.keras.layers.Flatten and is_usual(layers[0], free=""):
        layers.pop(0)
    elif len(model.input_shape) != 2:
        return None
    if len(set(map(id, layers))) == len(layers) and all(map(_is_plain_dense, layers)):
        return [DenseLayer(layer.use_bias, layer.activation) for layer in layers]
    return None


def _is_plain_dense(layer: tf.keras.layers.Layer) -> bool:
    return (
        type(layer) is tf.keras.layers.Dense
        and is_keras_activation(layer.activation)
        and is_usual(layer, layer.units, free="activation|use_bias")
    )


def is_keras_activation(function: Callable[[tf.Tensor], tf.Tensor]) -> bool:
    """A user's own might mix examples, and so, in a batch of clients, mix clients."""
    return getattr(tf.keras.activations, getattr(function, "__name__", ""), None) is function


# Sparse rows are made dense all at once up to this size, and beyond it a batch at a time.
_MOST_DENSE_VALUES = 2**26


class Traits(NamedTuple):
    """What tracing a training step showed. The defaults are those of the built-in models.

    Attributes:
        is_random: Whether it draws random numbers, as dropout does.
        writes_variables: Whether it assigns to any, as a counter does.
        has_constraints: Whether a weight has one, which is applied after each step.
        wants_onednn: Whether it convolves or attends, which oneDNN's kernels do much faster.
        tables: The numbers of the large trainable weights of which it reads only some rows.
    """

    is_random: bool = False
    writes_variables: bool = False
    has_constraints: bool = False
    wants_onednn: bool = False
    tables: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Task(Workload):
    """A Keras model joined to the examples that it learns from.

    Attributes:
        trial: Some unprotected examples. A model may keep what it first sees, so it sees these.
        is_linear: Whether the model is no more than a kernel and a bias.
        sums_losses: Whether a step follows the sum of its batch's losses, and not their mean.
        normalising: The batch normalisations whose moving statistics are the last of `shapes`.
        pace: For those, the cohort's size and the most momentum that they keep.
    """

    build: Callable[[], tf.keras.Model]
    objective: Objective
    trial: np.ndarray
    traits: Traits = field(default_factory=Traits)
    is_linear: bool = False
    sums_losses: bool = False
    normalising: tuple[int, ...] = ()
    pace: tuple[float, float] = (1.0, 1.0)

    runs_on_tff = True

    @property
    def is_plain(self) -> bool:
        """Whether each example is one array with one label and one loss, as shortcuts assume."""
        is_flat = self.labels.ndim == 1 and (self.weights is None or self.weights.ndim == 1)
        return self.objective.is_plain and is_flat and self.trial.dtype == np.float32

    def trainer(self, algorithm: Algorithm, cores: Cores, diagnostics: bool) -> Trainer:
        from tff_clientdp.backends.keras.trainers import KerasTrainer, LinearTrainer

        kind = LinearTrainer if LinearTrainer.suits(self, algorithm) else KerasTrainer
        return kind(self, algorithm, cores, diagnostics)

    def new_model(self) -> tf.keras.Model:
        model = self.build()
        model(as_tensors(self.trial), training=False)
        self.restore_frozen(model)
        self.moving(model).keep_pace(*self.pace)
        return model

    def moving(self, model: tf.keras.Model) -> MovingStatistics:
        return MovingStatistics(model, self.normalising)

    def restore_frozen(self, model: tf.keras.Model) -> None:
        moving = set(map(id, self.moving(model).variables))
        for variable, value in zip(frozen_weights(model), self.frozen, strict=True):
            if id(variable) not in moving:
                variable.assign(value)

    def assign(self, model: tf.keras.Model, weights: tf.Tensor) -> None:
        values = unflatten(weights, self.shapes)
        if self.normalising:
            self.moving(model).assign(values.pop())
        for variable, value in zip(model.trainable_weights, values, strict=True):
            variable.assign(value)

    def batch_loss(
        self, model: tf.keras.Model, features: Any, labels: Any, weights: Any = None
    ) -> tf.Tensor:
        outputs = model(features, training=True)
        return self.objective.batch_loss(labels, outputs, weights, self.sums_losses) + penalty(
            model
        )


def penalty(model: tf.keras.Model) -> tf.Tensor:
    """Returns what the regularisers and `add_loss` add to the loss of the model's last call."""
    here = tf.compat.v1.get_default_graph()
    # Inside TFF, Keras also lists the terms of earlier calls, which are in other graphs.
    terms = [term for term in model.losses if getattr(term, "graph", here) is here]
    return tf.add_n([tf.zeros([]), *(tf.cast(tf.reduce_sum(x), tf.float32) for x in terms)])


def as_tensors(examples: Features) -> Any:
    return tf.nest.map_structure(tf.constant, unpacked(examples[:]))


def spec_of(examples: Features) -> Any:
    """Describes a batch of any size."""
    parts = unpacked(examples[:0])
    return tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), parts)


def gatherer(examples: Features | None) -> Callable[[tf.Tensor], Any]:
    """Returns a function for graphs, from row numbers to dense features, labels or weights."""
    if examples is None:
        return lambda rows: None
    if not isinstance(examples, SparseRows) or math.prod(examples.shape) <= _MOST_DENSE_VALUES:
        tensors = as_tensors(examples)
        return lambda rows: tf.nest.map_structure(lambda part: tf.gather(part, rows), tensors)

    def gather(rows: tf.Tensor) -> tf.Tensor:
        dense = tf.numpy_function(examples.__getitem__, [rows], tf.float32, stateful=False)
        return tf.ensure_shape(dense, [*rows.shape, examples.shape[1]])

    return gather


_BATCH = 256
_BATCH_VALUES = 2**26

# Studies train many models on the same data, which pays for its features once.
_transformed: weakref.WeakKeyDictionary[FederatedData, dict] = weakref.WeakKeyDictionary()


def in_batches(function: Callable[..., Any], cores: Cores, *examples: Features) -> Any:
    """Applies `function` to `examples`, a batch at a time on each core."""
    size = batch_size(examples[0])

    def apply(start: int) -> Any:
        return function(*(as_tensors(each[start : start + size]) for each in examples))

    found = cores.map(apply, range(0, len(examples[0]), size))
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *found)


def without_curves(model: tf.keras.Model) -> tuple[Curves | None, tf.keras.Model]:
    """Returns any curves that a model starts with, and the model that follows them."""
    if type(model) is tf.keras.Sequential and type(model.layers[0]) is WithCurves:
        first, *rest = model.layers
        if len(rest) == 1 and isinstance(rest[0], tf.keras.Model):
            return first.curves, rest[0]
    return None, model


def outputs_of(model: tf.keras.Model, examples: Features, is_table: bool = False) -> Any:
    """A linear model on a table's rows needs no graph, and no dense copy of them."""
    curves, head = without_curves(model)
    layers = dense_layers(head) if is_table else None
    if layers == [(True, tf.keras.activations.linear)]:
        return LinearModel(curves, *head.get_weights()).outputs(examples)
    if not isinstance(examples, SparseRows):
        return model.predict(as_tensors(examples), batch_size=_BATCH, verbose=0)
    with Cores() as cores:
        return in_batches(compiled(lambda x: model(x, training=False), examples), cores, examples)


def batch_size(examples: Features) -> int:
    return min(_BATCH, max(1, _BATCH_VALUES // math.prod(examples.shape[1:])))


def compiled(function: Callable[..., Any], *examples: Features) -> Callable[..., Any]:
    """Returns `function` as a graph for batches of any size."""
    return graph(function, *map(spec_of, examples), users_code=True)


def fixed_features(
    data: FederatedData, layer: tf.keras.layers.Layer, cores: Cores
) -> tuple[np.ndarray, np.ndarray, Partition]:
    """Returns the images' features. A client with an image that overflows them is emptied."""
    known, key = _transformed.setdefault(data, {}), repr(layer.get_config() | {"name": type(layer)})
    if key not in known:
        shape = image_shape(data.features.shape[1:]) or ()
        sides = [np.reshape(x, (len(x), *shape)) for x in (data.features, data.test_features)]
        transform, size = compiled(layer, sides[0]), batch_size(sides[0])

        def padded(images: tf.Tensor) -> tf.Tensor:
            # In batches of one shape, an image's rounding doesn't depend on the others' number.
            whole = np.resize(images, (size, *images.shape[1:]))
            return transform(whole)[: len(images)]

        features, tests = (in_batches(padded, cores, side) for side in sides)
        broken = ~np.isfinite(features.sum(axis=1))
        features[broken] = 0
        known[key] = features, np.nan_to_num(tests), _without_holders(data.partition, broken)
    return known[key]


def _without_holders(partition: Partition, rows: np.ndarray) -> Partition:
    """Empties each client that holds one of the flagged rows."""
    before = np.cumsum(np.insert(rows[partition.order], 0, False))
    holds = before[partition.starts + partition.lengths] > before[partition.starts]
    return replace(partition, lengths=np.where(holds.any(1, keepdims=True), 0, partition.lengths))
