"""Trains a linear model by one step a client, without ever making a table's rows dense."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tff_clientdp.data.population import WHOLE_CLIENT
from tff_clientdp.data.sparse_rows import RowSums, SparseRows, spans
from tff_clientdp.learning.algorithm import Algorithm
from tff_clientdp.learning.fast.chunks import PACK
from tff_clientdp.learning.fast.pool import Totals, Work
from tff_clientdp.learning.runtime import Cores, graph
from tff_clientdp.learning.task import Task
from tff_clientdp.privacy.clipping.rule import Released

Result = TypeVar("Result")


class LinearPool:
    def __init__(self, task: Task, algorithm: Algorithm, cores: Cores, diagnostics: bool) -> None:
        self._task, self._cores, self._diagnostics = task, cores, diagnostics
        self._rows, self._outputs = SparseRows.of(task.features), task.shapes[-1][0]
        mechanism = algorithm.mechanism
        self._statistics = mechanism.statistics
        released = [tf.TensorSpec(v.shape, v.dtype) for v in mechanism.initial_state.released]
        norms = tf.TensorSpec([None, mechanism.layers], tf.float64)
        self._weigh = graph(lambda *given: mechanism.weigh(*given), Released(*released), norms)
        labels = tf.TensorSpec([None], task.labels.dtype)
        self._slopes = graph(self._loss_slopes, labels, tf.TensorSpec([None, self._outputs]))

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
            slopes = self._slopes(tf.constant(labels), tf.constant(outputs)).numpy()[: len(rows)]
            shares: Any = 1 if self._task.sums_losses else 1 / np.repeat(sizes, sizes)[:, None]
            return use(RowSums(rows, work.learning_rate * shares * slopes.astype(float), sizes))

        return self._cores.map(train, spans(work.cohort.sizes, self._rows, self._outputs))

    def _loss_slopes(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            losses = self._task.objective.losses(labels, outputs)
        return tape.gradient(losses, outputs)
