"""Trains a cohort on this machine, a chunk of clients at a time on each core.

The ways to train differ in their rounding, so a client's way follows from its own size alone.
Chunks follow from the cohort alone, so the number of cores can't change a result.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tff_clientdp.backends.keras.any_clients import KerasClients
from tff_clientdp.backends.keras.dense_clients import DenseClients
from tff_clientdp.backends.keras.task import Task, dense_layers, gatherer
from tff_clientdp.backends.keras.updates import Updates
from tff_clientdp.backends.protocol import Algorithm, Cohort, Totals, Work
from tff_clientdp.data.population import WHOLE_CLIENT
from tff_clientdp.privacy.clipping import Released
from tff_clientdp.privacy.mechanisms.gaussian import RoundSums, norm
from tff_clientdp.runtime import Cores, graph, on_one_core, require_full_precision
from tff_clientdp.tables.sparse_rows import RowSums, SparseRows, as_rows, spans

_CHUNK_ROWS = 3000
_LEAST_ROWS, _MOST_ROWS = 50, 6000
_WEIGHTS_A_ROW = 300
_CHUNK_VALUES = 2**22
_SMALL_CLIENT = 128
# Vector instructions round the values left over at an array's end in another way. With clients
# in whole packs there are none, so nobody's rounding depends on who else is in the chunk.
PACK = 8


class Method(NamedTuple):
    padded_size: int | None  # for clients that train together; None for one at a time
    factored: bool
    one_step: bool = False


class Chunk(NamedTuple):
    method: Method
    rows: np.ndarray  # client × example, padded with the client's own last row
    sizes: np.ndarray  # 0 for the places that fill up a pack
    keys: np.ndarray


@dataclass(frozen=True)
class Chunking:
    task: Task
    algorithm: Algorithm
    dense: DenseClients | None

    def chunks(self, cohort: Cohort) -> Iterator[Chunk]:
        """Groups the clients with rows by method, largest first, so that cores finish together."""
        starts = np.cumsum(cohort.sizes) - cohort.sizes
        distinct = np.unique(cohort.sizes[cohort.sizes > 0])
        for method, group in itertools.groupby(distinct[::-1].tolist(), self._method):
            waiting = np.flatnonzero(np.isin(cohort.sizes, list(group)))
            waiting = waiting[np.argsort(-cohort.sizes[waiting], kind="stable")]
            left = cohort.sizes[waiting].sum()
            together = method.padded_size and self._together(method, len(waiting))
            while len(waiting):
                count = together or self._in_turn(method, cohort.sizes[waiting[:_MOST_ROWS]], left)
                clients, waiting = waiting[:count], waiting[count:]
                count, left = len(clients), left - cohort.sizes[clients].sum()
                clients = np.resize(clients, count + (-count % PACK if method.padded_size else 0))
                sizes = cohort.sizes[clients].astype(np.int32)
                columns = np.arange(method.padded_size or sizes[0])
                rows = cohort.rows[starts[clients, None] + np.minimum(columns, sizes[:, None] - 1)]
                sizes[count:] = 0
                yield Chunk(method, rows.astype(np.int32), sizes, cohort.keys[clients])

    def _method(self, size: int) -> Method:
        batch_size, traits = self.algorithm.batch_size, self.task.traits
        if self.dense is None:
            is_one_step = size <= batch_size and self.algorithm.local_epochs == 1
            is_pure = not (traits.writes_variables or traits.has_constraints)
            return Method(None, False, is_one_step and self.algorithm.is_plain and is_pure)
        unit = batch_size if size >= batch_size else 1
        padded = unit * 2 ** math.ceil(math.log2(size / unit))
        together = Method(padded, self.dense.factoring_pays(padded))
        if size <= _SMALL_CLIENT and self._room_for(together) >= PACK:
            return together
        return Method(None, self.dense.factoring_pays(size))

    def _room_for(self, method: Method) -> int:
        values = self.task.size - sum(
            math.prod(self.task.shapes[n]) for n in self.task.traits.tables
        )
        if method.padded_size and method.factored:
            inputs, units = self.task.shapes[0]
            values += method.padded_size * (inputs + units) - inputs * units
        elif method.padded_size:
            values += min(method.padded_size, self.algorithm.batch_size) * self.task.shapes[0][0]
        return _CHUNK_VALUES // max(values, 1)

    def _together(self, method: Method, clients: int) -> int:
        """Returns whole packs, about as many in each chunk."""
        wanted = max(min(_CHUNK_ROWS // (method.padded_size or 1), self._room_for(method)), PACK)
        return math.ceil(clients / max(round(clients / wanted), 1) / PACK) * PACK

    def _in_turn(self, method: Method, next_sizes: np.ndarray, rows_left: int) -> int:
        # Slow chunks shrink towards the round's end, so that no core waits long for another.
        rows = np.clip(rows_left // 3, _LEAST_ROWS, _MOST_ROWS)
        # Each chunk's sum is as large as the model, however few rows of a table were read.
        rows = max(
            rows, min(self.task.size // _WEIGHTS_A_ROW, _MOST_ROWS) * bool(self.task.traits.tables)
        )
        return max(1, min(np.sum(np.cumsum(next_sizes) <= rows), self._room_for(method)))


# A rule that reads the norms first keeps this much of the updates, and trains the rest twice.
MAX_KEPT_BYTES = 2**31


class KerasTrainer:
    def __init__(
        self, task: Task, algorithm: Algorithm, cores: Cores, diagnostics: bool = False
    ) -> None:
        require_full_precision()
        if not algorithm.client_optimizer.is_plain:
            # Momentum moves rows that a step doesn't read.
            task = replace(task, traits=task.traits._replace(tables=()))
        self._task, self._mechanism = task, algorithm.mechanism
        self._cores, self._diagnostics = cores, diagnostics
        parts = task, algorithm, tuple(map(gatherer, (task.features, task.labels, task.weights)))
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
            by_layer = updates.norms[:, : self._mechanism.rule_layers]
            norms.append(np.linalg.norm(by_layer, axis=1)[chunks[index].sizes > 0])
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
            own = RoundSums(update, statistics[client])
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
                self._graphs[step, kind] = on_one_core(
                    lambda *given: step(train, *given),
                    *specs,
                    wants_onednn=self._task.traits.wants_onednn,
                )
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


Result = TypeVar("Result")


class LinearTrainer:
    def __init__(self, task: Task, algorithm: Algorithm, cores: Cores, diagnostics: bool) -> None:
        self._task, self._cores, self._diagnostics = task, cores, diagnostics
        self._rows, self._outputs = as_rows(task.features), task.shapes[-1][0]
        mechanism = algorithm.mechanism
        self._statistics = mechanism.statistics
        released = [tf.TensorSpec(v.shape, v.dtype) for v in mechanism.initial_state.released]
        norms = tf.TensorSpec([None, mechanism.layers], tf.float64)
        self._weigh = graph(lambda *given: mechanism.weigh(*given), Released(*released), norms)
        labels = tf.TensorSpec([None], task.labels.dtype)
        self._grads = graph(self._loss_grads, labels, tf.TensorSpec([None, self._outputs]))

    @staticmethod
    def suits(task: Task, algorithm: Algorithm) -> bool:
        is_one_step = algorithm.batch_size >= WHOLE_CLIENT and algorithm.local_epochs == 1
        is_table = isinstance(task.features, SparseRows) or task.sums_losses
        is_plain = task.is_plain and algorithm.is_plain and not algorithm.mechanism.modulus
        return task.is_linear and is_plain and is_one_step and is_table

    def norms(self, work: Work) -> tuple[np.ndarray, None]:
        found = self._each_group(work, lambda updates: np.linalg.norm(updates.norms(), axis=1))
        return np.concatenate([np.zeros(0), *found]), None

    def totals(self, work: Work, released: Released, kept: Any = None) -> Totals:
        released = Released(*map(tf.constant, released))

        def add_up(updates: RowSums) -> Totals:
            norms = updates.norms()
            scales, statistics = map(np.asarray, self._weigh(released, tf.constant(norms)))
            asked = [scales, np.ones_like(scales)][: 1 + self._diagnostics]
            sums = np.array([updates.scaled_sum(each) for each in asked])
            return Totals(sums, statistics.sum(axis=0), np.linalg.norm(norms, axis=1))

        updates = np.zeros([1 + self._diagnostics, self._task.size])
        nobody = Totals(updates, np.zeros(self._statistics), np.zeros(0))
        return nobody.plus(self._each_group(work, add_up))

    def _each_group(self, work: Work, use: Callable[[RowSums], Result]) -> Iterator[Result]:
        kernel, bias = np.split(work.weights, [-self._outputs])
        outputs_of = self._rows.multiplier(kernel.reshape(-1, self._outputs))

        def train(span: tuple[slice, slice]) -> Result:
            sizes, numbers = work.cohort.sizes[span[0]], work.cohort.rows[span[1]]
            rows, padding = self._rows.subset(numbers), (0, -len(numbers) % PACK)
            labels = np.pad(self._task.labels[numbers], padding)
            outputs = np.pad(outputs_of(rows) + bias, [padding, (0, 0)])
            grads = self._grads(tf.constant(labels), tf.constant(outputs)).numpy()[: len(rows)]
            shares: Any = 1 if self._task.sums_losses else 1 / np.repeat(sizes, sizes)[:, None]
            if self._task.weights is not None:
                shares = shares * self._task.weights[numbers, None]
            return use(RowSums(rows, work.learning_rate * shares * grads.astype(float), sizes))

        return self._cores.map(train, spans(work.cohort.sizes, self._rows, self._outputs))

    def _loss_grads(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            losses = self._task.objective.losses(labels, outputs)
        return tape.gradient(losses, outputs)
