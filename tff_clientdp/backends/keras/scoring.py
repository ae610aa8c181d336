"""Runs the server's model over the examples that give the scores."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.backends.keras.compiled import by_step
from tff_clientdp.backends.keras.isolation import ClientStream
from tff_clientdp.backends.keras.objective import Objective, masked
from tff_clientdp.backends.keras.task import (
    Task,
    as_tensors,
    batch_size,
    compiled,
    in_batches,
    penalty,
    spec_of,
)
from tff_clientdp.data.baseline import ByClient
from tff_clientdp.runtime import Cores, graph
from tff_clientdp.tables.sparse_rows import Features, SparseRows, as_rows, subset

Guesses = dict[str, np.ndarray]


class Scoring:
    """Returns values for each example, in the order of `examples`.

    Args:
        twin: A spare build of the model, which keeps the state of the compiled metrics.
        features: Those of which `examples.rows` are some, as the model takes them.
        weights: Theirs. They weigh the compiled loss, and a token without any isn't scored.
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
        weights: np.ndarray | None,
        apart: bool,
        cores: Cores,
    ) -> None:
        self._model, self._twin, self._task, self._objective = model, twin, task, task.objective
        self._examples, self._apart, self._cores = examples, apart, cores
        is_whole = np.array_equal(examples.rows, np.arange(len(features)))
        self._features = features if is_whole else subset(features, examples.rows)
        self._is_weighted = weights is not None
        self._weights = (np.ones(len(features), np.float32) if weights is None else weights)[
            examples.rows
        ]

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
        """Returns the logits or the values of a model that has one head."""
        if self._task.is_linear and (self._apart or isinstance(self._features, SparseRows)):
            # This product takes each row on its own.
            kernel, bias = np.split(weights, [-self._task.shapes[1][0]])
            return as_rows(self._features).times(kernel.reshape(self._task.shapes[0])) + bias
        self._task.assign(self._model, weights)
        return self._over_examples(lambda features, *_: self._logits(features))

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
        is_constant, constants = self._chosen(weights, guesses)
        step = functools.partial(self._own_step(bool(is_constant)), constants)
        found = {name: np.full(len(self._features), np.nan) for name in step(*self._trial)}
        for group in self._groups():
            losses = []
            self._reset_metrics()
            with contextlib.suppress(tf.errors.OpError if self._apart else ()):
                for rows in self._batches(group):
                    scores = step(*self._tensors(rows))
                    losses.append(float(scores["loss"]) * (rows.stop - rows.start))
                for name, value in scores.items():
                    found[name][group] = np.mean(value)
                found["loss"][group] = sum(losses) / (group.stop - group.start)
        return found

    def _chosen(self, weights: np.ndarray | None, guesses: Guesses | None) -> tuple[tf.Tensor, Any]:
        if weights is not None:
            self._task.assign(self._model, weights)
        constants = [
            tf.constant((guesses or {}).get(name, np.full(width, np.nan)), tf.float32)
            for name, width in self.widths.items()
        ]
        if self._objective.output_scale != self._objective.target_scale:
            constants = list(map(self._objective.in_output_units, constants))
        return tf.constant(weights is None), constants

    def _over_examples(self, function: Callable[..., Any]) -> Any:
        if not self._apart:
            examples = self._features, self._examples.labels, self._weights
            return in_batches(function, self._cores, *examples)
        count, sample = len(self._features), function(*self._trial)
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

    def _tensors(self, rows: slice) -> tuple[Any, ...]:
        examples = self._features, self._examples.labels, self._weights
        return tuple(as_tensors(each[rows]) for each in examples)

    @functools.cached_property
    def _trial(self) -> tuple[Any, ...]:
        """An example that is nobody's."""
        labels, weights = self._task.labels, self._weights
        blanks = (np.zeros((1, *each.shape[1:]), each.dtype) for each in (labels, weights))
        return tuple(map(as_tensors, (self._task.trial[:1], *blanks)))

    @functools.cached_property
    def _stream(self) -> ClientStream:
        return ClientStream(self._model)

    def _predict(self, features: Any) -> Any:
        if not self._apart:
            return self._model(features, training=False)
        # Whatever the model draws or writes, nothing of it reaches the next client.
        self._stream.start(tf.zeros([2], tf.int64))
        moving = self._task.moving(self._model).variables
        before = list(map(tf.identity, moving))
        with self._stream.capturing():
            outputs = self._model(features, training=False)
        for variable, value in zip(moving, before, strict=True):
            variable.assign(value)
        if self._task.traits.writes_variables:
            self._task.restore_frozen(self._model)
        return outputs

    @functools.cached_property
    def _forward(self) -> Callable[..., Any]:
        _ = self._stream  # Its variable is made outside the graph.
        return compiled(self._predict, self._task.trial)

    @functools.cached_property
    def _logits(self) -> Callable[..., Any]:
        (head,), _ = self._objective.heads.values(), self._stream
        assert head is not None
        return compiled(lambda x: head.logits(*tf.nest.flatten(self._predict(x))), self._task.trial)

    @functools.cached_property
    def _reset_metrics(self) -> Callable[[], None]:
        return graph(self._twin.reset_metrics)

    @functools.cached_property
    def _specs(self) -> tuple[Any, ...]:
        constants = [tf.TensorSpec([width], tf.float32) for width in self.widths.values()]
        examples = map(spec_of, (self._task.trial, self._task.labels, self._weights))
        return tf.TensorSpec([], tf.bool), constants, *examples

    @functools.cached_property
    def _tally(self) -> Callable[..., dict[str, tf.Tensor]]:
        def tally(
            is_constant: Any, constants: Any, features: Any, labels: Any, weights: Any
        ) -> Any:
            outputs = self._predict(features)
            return tallied(self._objective, is_constant, constants, outputs, labels, weights)

        return graph(tally, *self._specs, users_code=True)

    def _own_step(self, is_constant: bool) -> Callable[..., dict[str, tf.Tensor]]:
        """A group's metrics add up over its batches. The loss is each batch's own, as in Keras."""
        own = self._objective.own
        assert own is not None

        def step(constants: Any, features: Any, labels: Any, weights: Any) -> dict[str, Any]:
            outputs = self._predict(features)
            if is_constant:
                guesses = list(map(_like, constants, tf.nest.flatten(outputs)))
                outputs = tf.nest.pack_sequence_as(outputs, guesses)
            pairs = [own.as_in_keras(*pair) for _, *pair in self._objective.paired(labels, outputs)]
            given = tf.nest.pack_sequence_as(outputs, [pair[0] for pair in pairs])
            weights = weights if self._is_weighted else None
            found = self._twin.compute_metrics(
                features, given, outputs, by_step(weights, pairs[0][1])
            )
            loss = own(pairs, weights) + (0.0 if is_constant else penalty(self._model))
            return {"loss": loss} | {n: v for n, v in found.items() if n[-4:] != "loss"}

        return graph(step, *self._specs[1:], users_code=True)


def tallied(
    objective: Objective,
    is_constant: Any,
    constants: Any,
    predicted: Any,
    labels: Any,
    weights: Any,
) -> dict[str, tf.Tensor]:
    """Returns each example's sums, named OUTPUT/SCORE, and its units as OUTPUT/count."""
    sums: dict[str, tf.Tensor] = {}
    paired = objective.paired(labels, predicted)
    for name, constant, (head, given, outputs) in zip(
        objective.heads, constants, paired, strict=True
    ):
        if head is None:
            continue
        counted = head.counted(given, outputs)
        logits = tf.where(is_constant, head.logits(constant), head.logits(outputs))
        for score, values in head.scores(given, logits).items():
            if 1 < len(weights.shape) <= len(values.shape):
                counted = masked(masked(values, counted)[1], weights > 0)[0] > 0
            for key, units in zip((score, "count"), masked(values, counted), strict=True):
                sums[f"{name}/{key}"] = tf.reduce_sum(units, range(1, len(units.shape)))
    return sums


def _like(constant: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    constant = tf.cast(constant if len(outputs.shape) > 1 else constant[0], outputs.dtype)
    guess, mask = tf.zeros_like(outputs) + constant, getattr(outputs, "_keras_mask", None)
    if mask is not None:
        guess._keras_mask = mask
    return guess
