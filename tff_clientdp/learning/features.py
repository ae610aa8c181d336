"""Runs a fixed function over examples: a model's outputs, or its fixed features."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.data.fields import unpacked
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.data.sparse_rows import Features, SparseRows
from tff_clientdp.learning.dense_stack import dense_layers
from tff_clientdp.learning.runtime import Cores, graph
from tff_clientdp.learning.task import as_tensors, spec_of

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


def outputs_of(model: tf.keras.Model, examples: Features) -> Any:
    if not isinstance(examples, SparseRows):
        return model.predict(unpacked(examples), batch_size=_BATCH, verbose=0)
    layers = dense_layers(model) or []
    if len(layers) == 1 and layers[0] == (True, tf.keras.activations.linear):
        kernel, bias = model.get_weights()
        return examples.times(kernel) + bias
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
        sides = [np.reshape(x, (*x.shape[:3], -1)) for x in (data.features, data.test_features)]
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
