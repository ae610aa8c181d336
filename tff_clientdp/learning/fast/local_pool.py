"""Trains a cohort on this machine, a chunk of clients at a time on each core."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.learning.algorithm import Algorithm
from tff_clientdp.learning.dense_stack import dense_layers
from tff_clientdp.learning.fast.chunks import Chunk, Chunking, Method
from tff_clientdp.learning.fast.dense_clients import DenseClients
from tff_clientdp.learning.fast.executors import on_one_core
from tff_clientdp.learning.fast.keras_clients import KerasClients
from tff_clientdp.learning.fast.linear_pool import LinearPool
from tff_clientdp.learning.fast.pool import Pool, Totals, Work
from tff_clientdp.learning.fast.updates import Updates
from tff_clientdp.learning.mechanism import Sums, norm
from tff_clientdp.learning.runtime import Cores, require_full_precision
from tff_clientdp.learning.task import Task, gatherer
from tff_clientdp.privacy.clipping.rule import Released

# A rule that reads the norms first keeps this much of the updates, and trains the rest twice.
MAX_KEPT_BYTES = 2**31


def pool_on_this_machine(task: Task, algorithm: Algorithm, cores: Cores, diagnostics: bool) -> Pool:
    kind = LinearPool if LinearPool.suits(task, algorithm) else LocalPool
    return kind(task, algorithm, cores, diagnostics)


class LocalPool:
    def __init__(
        self, task: Task, algorithm: Algorithm, cores: Cores, diagnostics: bool = False
    ) -> None:
        require_full_precision()
        if not algorithm.client_optimizer.is_plain:
            # Momentum moves rows that a step doesn't read.
            task = replace(task, traits=task.traits._replace(tables=()))
        self._task, self._mechanism = task, algorithm.mechanism
        self._cores, self._diagnostics = cores, diagnostics
        parts = task, algorithm, gatherer(task.features), gatherer(task.labels)
        layers = dense_layers(task.new_model()) if task.is_plain and algorithm.is_plain else None
        self._dense = DenseClients(*parts, layers) if layers else None
        self._new_keras_clients = functools.partial(KerasClients, *parts)
        self._chunks = Chunking(task, algorithm, self._dense).chunks
        self._trainers: dict[object, Callable[..., Updates]] = {}
        self._graphs: dict[object, Callable[..., Any]] = {}
        self._tracing = threading.Lock()

    def norms(self, work: Work) -> tuple[np.ndarray, dict[int, Updates]]:
        chunks, shared = list(self._chunks(work.cohort)), _shared(work)
        norms, kept, held = [np.zeros(np.sum(work.cohort.sizes == 0))], {}, 0
        trained = self._cores.map(lambda c: self._run(_train, c.method, *shared, *c[1:]), chunks)
        for index, updates in enumerate(trained):
            norms.append(np.linalg.norm(updates.norms, axis=1)[chunks[index].sizes > 0])
            held += updates.bytes()
            if held <= MAX_KEPT_BYTES:
                kept[index] = updates
        return np.concatenate(norms), kept

    def totals(
        self, work: Work, released: Released, kept: dict[int, Updates] | None = None
    ) -> Totals:
        shared, released = _shared(work), Released(*map(tf.constant, released))

        def add_up(numbered: tuple[int, Chunk]) -> Totals:
            index, (method, *chunk) = numbered
            if kept and index in kept:
                found = self._run(self._add_kept, method, released, kept[index])
            else:
                found = self._run(self._train_and_add, method, released, *shared, *chunk)
            (updates, statistics, norms), real = map(np.asarray, found), chunk[1] > 0
            return Totals(updates, statistics[real].sum(axis=0), norms[real])

        chunks = enumerate(self._chunks(work.cohort))
        return self._of_empty_clients(work, released).plus(self._cores.map(add_up, chunks))

    def _of_empty_clients(self, work: Work, released: Released) -> Totals:
        count, mechanism = np.sum(work.cohort.sizes == 0), self._mechanism
        statistics = np.zeros(mechanism.statistics)
        if count and not mechanism.clipping.bounds_updates:
            _, each = mechanism.weigh(released, tf.zeros([mechanism.layers], tf.float64))
            statistics += count * each.numpy()
        updates = np.zeros([1 + self._diagnostics, self._task.size], np.float32)
        if mechanism.modulus:
            updates = np.zeros([1, mechanism.draw_size], np.int64)
        return Totals(updates, statistics, np.zeros(count))

    def _train_and_add(self, train: Callable[..., Updates], released: Released, *chunk: Any) -> Any:
        return self._add_kept(train, released, train(*chunk))

    def _add_kept(self, _: object, released: Released, updates: Updates) -> Any:
        scales, statistics = self._mechanism.weigh(released, updates.norms)
        if self._mechanism.modulus:
            messages = self._add_messages(released, updates, scales, statistics)
            return messages[tf.newaxis], statistics, norm(updates.norms)
        sums = [updates.scaled_sum(scales)]
        if self._diagnostics:
            sums.append(updates.scaled_sum(tf.ones_like(scales)))
        return tf.stack(sums), statistics, norm(updates.norms)

    def _add_messages(
        self, released: Released, updates: Updates, scales: tf.Tensor, statistics: tf.Tensor
    ) -> tf.Tensor:
        """Each client rounds its own update, so each has to be formed."""

        def add(total: tf.Tensor, client: tf.Tensor) -> tf.Tensor:
            update = tf.ensure_shape(updates.scaled(client, scales), [self._task.size])
            own = Sums(update, statistics[client])
            return total + self._mechanism.message(released, own).updates

        moving = tf.cast(tf.where(norm(updates.norms) > 0)[:, 0], tf.int32)
        nothing = tf.zeros([self._mechanism.draw_size], tf.int64)
        return tf.foldl(add, moving, nothing, parallel_iterations=1)

    def _run(self, step: Callable[..., Any], method: Method, *values: Any) -> Any:
        """Runs `step` with the method's trainer, traced only in the forms that a run needs."""
        together = method.padded_size is not None
        # A Keras model holds its client's weights in variables, so each thread has its own.
        kind = together, *method[1:], None if self._dense else threading.get_ident()
        with self._tracing:
            if kind not in self._trainers:
                self._trainers[kind] = self._trainer(together, *method[1:])
            if (step, kind) not in self._graphs:
                tensors = tf.nest.map_structure(tf.convert_to_tensor, values)
                train, specs = self._trainers[kind], map(_spec, tensors)
                self._graphs[step, kind] = on_one_core(lambda *given: step(train, *given), *specs)
        return self._graphs[step, kind](*values)

    def _trainer(self, together: bool, factored: bool, one_step: bool) -> Callable[..., Updates]:
        if self._dense is None:
            return functools.partial(self._new_keras_clients().updates, one_step=one_step)
        if together:
            return functools.partial(self._dense.updates, factored=factored)
        return self._one_by_one(functools.partial(self._dense.update, factored=factored))

    def _one_by_one(self, update: Callable[..., list[tf.Tensor]]) -> Callable[..., Updates]:
        def train(
            weights: tf.Tensor, rate: tf.Tensor, rows: tf.Tensor, sizes: tf.Tensor, keys: tf.Tensor
        ) -> Updates:
            formed = tf.map_fn(
                lambda client: update(weights, rate, rows[client, : sizes[client]], keys[client]),
                tf.range(tf.size(sizes)),
                fn_output_signature=[tf.TensorSpec(shape) for shape in self._task.shapes],
                parallel_iterations=1,
            )
            return Updates.from_layers(formed)

        return train


def _train(train: Callable[..., Updates], *chunk: tf.Tensor) -> Updates:
    return train(*chunk)


def _shared(work: Work) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.constant(work.weights), tf.constant(work.learning_rate, tf.float32)


def _spec(value: Any) -> Any:
    """Leaves open the axes that count clients or examples."""
    if isinstance(value, Updates):
        return value.spec()
    if isinstance(value, tf.Tensor) and value.dtype.is_integer:
        return tf.TensorSpec([None] * value.ndim, value.dtype)
    return tf.nest.map_structure(tf.TensorSpec.from_tensor, value)
