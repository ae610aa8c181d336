"""Trains a cohort on this machine, a chunk of clients at a time on each core."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_clientdp.learning.algorithm import Cohort, Algorithm
from tff_clientdp.learning.fast.dense_clients import DenseClients, dense_layers
from tff_clientdp.learning.fast.keras_clients import KerasClient
from tff_clientdp.learning.fast.updates import Updates
from tff_clientdp.learning.runtime import Cores, graph, require_full_precision
from tff_clientdp.learning.task import Task

# Median clipping keeps this much of a round's updates, and trains the other clients twice.
MAX_KEPT_BYTES = 2**31

# Chunks depend on the cohort alone, so the number of cores can't change a result.
_CHUNK_ROWS = 1500
_CHUNK_CLIENTS = 12
_CHUNK_VALUES = 2**22
_SMALL_CLIENT = 128
# Vector instructions round the values left over at an array's end in another way. With clients
# in whole packs there are none, so nobody's rounding depends on who else is in the chunk.
_PACK = 8

_CHUNK_SPECS = (
    tf.TensorSpec([None]),
    tf.TensorSpec([]),
    tf.TensorSpec([None, None], tf.int32),
    tf.TensorSpec([None], tf.int32),
    tf.TensorSpec([None, 2], tf.int64),
)


class Work(NamedTuple):
    """What the server hands out in a round."""

    weights: np.ndarray | tf.Tensor
    learning_rate: float
    cohort: Cohort


class Sums(NamedTuple):
    """A sum of the updates for each clip norm asked for, and the norms in no set order."""

    clipped: np.ndarray
    norms: np.ndarray


class _Method(NamedTuple):
    padded_size: int | None  # for clients that train together; None for one at a time
    factored: bool


class _Chunk(NamedTuple):
    rows: np.ndarray  # client × example, padded with the client's own last row
    sizes: np.ndarray  # 0 for the places that fill up a pack
    keys: np.ndarray
    method: _Method

    def tensors(self) -> list[tf.Tensor]:
        return [tf.constant(part) for part in (self.rows, self.sizes, self.keys)]


class _Graphs:
    """One way of training a chunk, traced only in the forms that a run comes to need."""

    def __init__(self, train: Callable[..., Updates], sums: int) -> None:
        self._train, self._clip_norms = train, tf.TensorSpec([sums], tf.float64)

    @functools.cached_property
    def train(self) -> Any:
        return graph(lambda *chunk: self._train(*chunk), *_CHUNK_SPECS)

    @functools.cached_property
    def sum(self) -> Any:
        def spec(part: tf.Tensor | None) -> tf.TensorSpec | None:
            return None if part is None else tf.TensorSpec(part.shape, part.dtype)

        return graph(_sum, Updates(*map(spec, self.train.structured_outputs)), self._clip_norms)

    @functools.cached_property
    def train_and_sum(self) -> Any:
        def both(clip_norms: tf.Tensor, *chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return _sum(self._train(*chunk), clip_norms)

        return graph(both, self._clip_norms, *_CHUNK_SPECS)


class LocalPool:
    def __init__(self, task: Task, algorithm: Algorithm, cores: Cores, sums: int = 1) -> None:
        require_full_precision()
        self._task, self._cores, self._sums = task, cores, sums
        self._batch_size = algorithm.batch_size
        parts = task, algorithm, tf.constant(task.features), tf.constant(task.labels)
        layers = dense_layers(task.new_model())
        self._dense = DenseClients(*parts, layers) if layers else None
        self._new_keras_client = functools.partial(KerasClient, *parts)
        # The sequential executor keeps a chunk in one core's cache. It serves only CPUs, and it
        # deadlocks on the nested functions that any other model may hold.
        sequential = layers and not tf.config.get_visible_devices("GPU")
        self._executor = "SINGLE_THREADED_EXECUTOR" if sequential else "DEFAULT"
        self._graphs: dict[object, _Graphs] = {}
        self._tracing = threading.Lock()
        self._kept: dict[int, Updates] = {}

    def norms(self, work: Work) -> np.ndarray:
        """Returns the updates' norms. `sums` must follow, with the same work."""
        train = functools.partial(self._train, tf.constant(work.weights), work.learning_rate)
        chunks, held = list(self._chunks(work.cohort)), 0
        norms = [np.zeros(np.sum(work.cohort.sizes == 0))]
        for index, updates in enumerate(self._cores.map(train, chunks)):
            norms.append(updates.norms.numpy()[chunks[index].sizes > 0])
            held += updates.bytes()
            if held <= MAX_KEPT_BYTES:
                self._kept[index] = updates
        return np.concatenate(norms)

    def sums(self, work: Work, clip_norms: list[float]) -> Sums:
        shared = tf.constant(work.weights), tf.constant(work.learning_rate, tf.float32)
        bounds = tf.constant(clip_norms, tf.float64)

        def sum_chunk(numbered: tuple[int, _Chunk]) -> tuple[np.ndarray, np.ndarray]:
            index, chunk = numbered
            graphs = self._graphs_for(chunk.method)
            with tf.experimental.function_executor_type(self._executor):
                if (kept := self._kept.pop(index, None)) is not None:
                    clipped, norms = graphs.sum(kept, bounds)
                else:
                    clipped, norms = graphs.train_and_sum(bounds, *shared, *chunk.tensors())
            return clipped.numpy(), norms.numpy()[chunk.sizes > 0]

        total = np.zeros([self._sums, self._task.size], np.float32)
        norms = [np.zeros(np.sum(work.cohort.sizes == 0))]
        for clipped, some in self._cores.map(sum_chunk, enumerate(self._chunks(work.cohort))):
            total += clipped
            norms.append(some)
        return Sums(total, np.concatenate(norms))

    def _train(self, weights: tf.Tensor, learning_rate: float, chunk: _Chunk) -> Updates:
        rate = tf.constant(learning_rate, tf.float32)
        with tf.experimental.function_executor_type(self._executor):
            return self._graphs_for(chunk.method).train(weights, rate, *chunk.tensors())

    def _chunks(self, cohort: Cohort) -> Iterator[_Chunk]:
        """Groups the clients with rows by method, largest first, so that cores finish together."""
        starts = np.cumsum(cohort.sizes) - cohort.sizes
        distinct = np.unique(cohort.sizes[cohort.sizes > 0])
        for method, group in itertools.groupby(distinct[::-1].tolist(), self._method):
            waiting = np.flatnonzero(np.isin(cohort.sizes, list(group)))
            waiting = waiting[np.argsort(-cohort.sizes[waiting], kind="stable")]
            while len(waiting):
                clients, waiting = np.split(waiting, [self._chunk_clients(method, len(waiting))])
                count = len(clients)
                clients = np.resize(clients, count + (-count % _PACK if method.padded_size else 0))
                sizes = cohort.sizes[clients].astype(np.int32)
                columns = np.arange(method.padded_size or sizes[0])
                rows = cohort.rows[starts[clients, None] + np.minimum(columns, sizes[:, None] - 1)]
                sizes[count:] = 0
                yield _Chunk(rows.astype(np.int32), sizes, cohort.keys[clients], method)

    def _method(self, size: int) -> _Method:
        """Methods differ in their rounding, so no other client may have a say in this one's."""
        if self._dense is None:
            return _Method(None, False)
        unit = self._batch_size if size >= self._batch_size else 1
        padded = unit * 2 ** math.ceil(math.log2(size / unit))
        together = _Method(padded, self._dense.factoring_pays(padded))
        if size <= _SMALL_CLIENT and self._room_for(together) >= _PACK:
            return together
        return _Method(None, self._dense.factoring_pays(size))

    def _room_for(self, method: _Method) -> int:
        values = self._task.size
        if method.padded_size and method.factored:
            inputs, units = self._task.shapes[0]
            values += method.padded_size * (inputs + units) - inputs * units
        return _CHUNK_VALUES // values

    def _chunk_clients(self, method: _Method, waiting: int) -> int:
        if method.padded_size:
            wanted = min(_CHUNK_ROWS // method.padded_size, self._room_for(method))
            return max(1, round(wanted / _PACK)) * _PACK
        # Slow chunks shrink towards the round's end, so that no core waits long for another.
        return max(1, min(_CHUNK_CLIENTS, waiting // 4, self._room_for(method)))

    def _graphs_for(self, method: _Method) -> _Graphs:
        together = method.padded_size is not None
        key = (together, method.factored) if self._dense else threading.get_ident()
        with self._tracing:
            if key not in self._graphs:
                self._graphs[key] = _Graphs(
                    self._chunk_trainer(together, method.factored), self._sums
                )
            return self._graphs[key]

    def _chunk_trainer(self, together: bool, factored: bool) -> Callable[..., Updates]:
        if self._dense is None:
            return _one_by_one(self._new_keras_client().update)
        if together:
            return functools.partial(self._dense.updates, factored=factored)
        return _one_by_one(functools.partial(self._dense.update, factored=factored))


def _sum(updates: Updates, clip_norms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.stack([updates.clipped_sum(bound) for bound in tf.unstack(clip_norms)]), updates.norms


def _one_by_one(update: Callable[..., tf.Tensor]) -> Callable[..., Updates]:
    def train(
        weights: tf.Tensor, rate: tf.Tensor, rows: tf.Tensor, sizes: tf.Tensor, keys: tf.Tensor
    ) -> Updates:
        formed = tf.map_fn(
            lambda client: update(weights, rate, rows[client, : sizes[client]], keys[client]),
            tf.range(tf.size(sizes)),
            fn_output_signature=tf.float32,
            parallel_iterations=1,
        )
        return Updates.from_vectors(formed)

    return train
