"""Runs the server's model over the examples that give the scores."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.backends.keras.isolation import ClientStream
from tff_clientdp.backends.keras.objective import masked
from tff_clientdp.backends.keras.task import (
    Task,
    as_tensors,
    batch_size,
    compiled,
    in_batches,
    spec_of,
)
from tff_clientdp.data.baseline import ByClient
from tff_clientdp.runtime import Cores, graph
from tff_clientdp.tables.sparse_rows import Features, SparseRows, subset

Guesses = dict[str, np.ndarray]


class Scoring:
    """Returns values for each example, in the order of `examples`.

    Args:
        twin: A spare build of the model, which keeps the state of the compiled metrics.
        features: Those of which `examples.rows` are some, as the model takes them.
        apart: Whether the clients are protected. Each then passes through the model alone, from a
            fresh state, and one on whose examples it fails gets NaN.
    """

    def __init__(
        self,
        model: tf.keras.Model,
        twin: tf.keras.Model,
        task: Task,
        examples: ByClient,
        features: Features,
        apart: bool,
        cores: Cores,
    ) -> None:
        self._model, self._twin, self._task, self._objective = model, twin, task, task.objective
        self._examples, self._apart, self._cores = examples, apart, cores
        is_whole = np.array_equal(examples.rows, np.arange(len(features)))
        self._features = features if is_whole else subset(features, examples.rows)

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """Each output's last axis."""
        outputs = tf.nest.flatten(self._forward(as_tensors(self._task.trial)))
        return {
            name: each.shape[-1] for name, each in zip(self._objective.heads, outputs, strict=True)
        }

    def output_size(self, weights: np.ndarray) -> float:
        """Returns the outputs' mean size on a few public examples."""
        if self._task.is_linear and self._task.trial.ndim == 2:
            kernel, bias = np.split(weights, [-self._task.shapes[1][0]])
            outputs = [self._task.trial.astype(float) @ kernel.reshape(self._task.shapes[0]) + bias]
        else:
            self._task.assign(self._model, weights)
            outputs = tf.nest.flatten(self._forward(as_tensors(self._task.trial)))
        return sum(float(np.abs(each).mean(dtype=float)) for each in outputs)

    def outputs(self, weights: np.ndarray) -> np.ndarray:
        if self._task.is_linear and (self._apart or isinstance(self._features, SparseRows)):
            # A sparse product takes each row on its own.
            kernel, bias = np.split(weights, [-self._task.shapes[1][0]])
            return SparseRows.of(self._features).times(kernel.reshape(self._task.shapes[0])) + bias
        self._task.assign(self._model, weights)
        return self._over_examples(lambda features, _: self._forward(features))

    def metric_sums(
        self, weights: np.ndarray | None, guesses: Guesses | None
    ) -> dict[str, np.ndarray]:
        """Returns the sums named OUTPUT/SCORE, and the units as OUTPUT/count.

        They are those of the model at `weights`, or else of the constant `guesses`.
        """
        return self._over_examples(functools.partial(self._tally, *self._chosen(weights, guesses)))

    def own_scores(
        self, weights: np.ndarray | None, guesses: Guesses | None
    ) -> dict[str, np.ndarray]:
        """Returns the compiled loss and metrics, of all public examples or of each client."""
        step = functools.partial(self._own_step, *self._chosen(weights, guesses))
        trial = (
            as_tensors(self._task.trial),
            as_tensors(
                np.zeros_like(
                    self._task.labels, shape=(len(self._task.trial), *self._task.labels.shape[1:])
                )
            ),
        )
        found = {name: np.full(len(self._features), np.nan) for name in step(True, *trial)}
        for group in self._groups():
            losses = []
            with contextlib.suppress(tf.errors.OpError if self._apart else ()):
                for rows in self._batches(group):
                    scores = step(rows.start == group.start, *self._tensors(rows))
                    losses.append(float(scores["loss"]) * (rows.stop - rows.start))
                for name, value in scores.items():
                    found[name][group] = np.mean(value)
                found["loss"][group] = sum(losses) / (group.stop - group.start)
        return found

    def _chosen(self, weights: np.ndarray | None, guesses: Guesses | None) -> tuple[tf.Tensor, Any]:
        if weights is not None:
            self._task.assign(self._model, weights)
        own = self._objective.own
        mean, scale = own.target_scale if own else (0, 1)
        constants = [
            tf.constant(
                mean + scale * (guesses or {}).get(name, np.full(width, np.nan)), tf.float32
            )
            for name, width in self.widths.items()
        ]
        return tf.constant(weights is None), constants

    def _over_examples(self, function: Callable[..., Any]) -> Any:
        if not self._apart:
            return in_batches(function, self._cores, self._features, self._examples.labels)
        count, labels = len(self._features), self._task.labels
        sample = function(
            as_tensors(self._task.trial[:1]),
            as_tensors(np.zeros_like(labels, shape=(1, *labels.shape[1:]))),
        )
        found = tf.nest.map_structure(
            lambda x: np.full((count, *x.shape[1:]), np.nan, np.float32), sample
        )
        for rows in (rows for group in self._groups() for rows in self._batches(group)):
            with contextlib.suppress(tf.errors.OpError):
                values = function(*self._tensors(rows))
                for whole, part in zip(*map(tf.nest.flatten, (found, values)), strict=True):
                    whole[rows] = part
        return found

    def _groups(self) -> list[slice]:
        sizes = self._examples.index.sizes if self._apart else np.array([len(self._features)])
        return list(map(slice, (sizes.cumsum() - sizes).tolist(), sizes.cumsum().tolist()))

    def _batches(self, group: slice) -> Iterator[slice]:
        size = batch_size(self._features)
        return (slice(n, min(n + size, group.stop)) for n in range(group.start, group.stop, size))

    def _tensors(self, rows: slice) -> tuple[Any, Any]:
        return as_tensors(self._features[rows]), as_tensors(self._examples.labels[rows])

    @functools.cached_property
    def _stream(self) -> ClientStream:
        return ClientStream(self._model)

    def _predict(self, features: Any) -> Any:
        if not self._apart:
            return self._model(features, training=False)
        # Whatever the model draws or writes, nothing of it reaches the next client.
        self._stream.start(tf.zeros([2], tf.int64))
        with self._stream.capturing():
            outputs = self._model(features, training=False)
        if self._task.traits.writes_variables:
            self._task.restore_frozen(self._model)
        return outputs

    @functools.cached_property
    def _forward(self) -> Callable[..., Any]:
        _ = self._stream  # Its variable is made outside the graph.
        return compiled(self._predict, self._task.trial)

    @functools.cached_property
    def _specs(self) -> tuple[Any, ...]:
        constants = [tf.TensorSpec([width], tf.float32) for width in self.widths.values()]
        examples = map(spec_of, (self._task.trial, self._task.labels))
        return tf.TensorSpec([], tf.bool), constants, *examples

    @functools.cached_property
    def _tally(self) -> Callable[..., dict[str, tf.Tensor]]:
        def tally(is_constant: Any, constants: Any, features: Any, labels: Any) -> dict[str, Any]:
            sums: dict[str, tf.Tensor] = {}
            paired = self._objective.paired(labels, self._predict(features))
            for name, constant, (head, given, outputs) in zip(
                self._objective.heads, constants, paired, strict=True
            ):
                if head is None:
                    continue
                counted = head.counted(given, outputs)
                outputs = tf.where(is_constant, constant, outputs)
                for score, values in head.scores(given, outputs).items():
                    for key, units in zip((score, "count"), masked(values, counted), strict=True):
                        sums[f"{name}/{key}"] = tf.reduce_sum(units, range(1, len(units.shape)))
            return sums

        return graph(tally, *self._specs, users_code=True)

    @functools.cached_property
    def _own_step(self) -> Callable[..., dict[str, tf.Tensor]]:
        """A group's metrics add up over its batches. The loss is each batch's own."""
        own, twin = self._objective.own, self._twin
        assert own is not None

        def step(is_constant: Any, constants: Any, features: Any, labels: Any) -> dict[str, Any]:
            outputs = self._predict(features)
            guesses = [
                _like(is_constant, *pair)
                for pair in zip(constants, tf.nest.flatten(outputs), strict=True)
            ]
            outputs = tf.nest.pack_sequence_as(outputs, guesses)
            pairs = [pair for _, *pair in self._objective.paired(labels, outputs)]
            given = tf.nest.pack_sequence_as(outputs, [own.as_given(*pair) for pair in pairs])
            found = twin.compute_metrics(features, given, outputs, None)
            return {"loss": own(pairs)} | {n: v for n, v in found.items() if n[-4:] != "loss"}

        traced = graph(step, *self._specs, users_code=True)
        reset = graph(twin.reset_metrics)

        def run(is_constant: Any, constants: Any, is_first: bool, *examples: Any) -> dict[str, Any]:
            if is_first:
                reset()
            return traced(is_constant, constants, *examples)

        return run


def _like(is_constant: tf.Tensor, constant: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    guess = tf.where(is_constant, constant if len(outputs.shape) > 1 else constant[0], outputs)
    mask = getattr(outputs, "_keras_mask", None)
    if mask is not None:
        guess._keras_mask = mask
    return guess
