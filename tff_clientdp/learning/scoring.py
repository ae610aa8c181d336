"""Scores a model on batches of test data, where the outputs are too many to keep."""

from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.data.fields import parts_of
from tff_clientdp.data.sparse_rows import Features
from tff_clientdp.learning.objective import Objective, masked
from tff_clientdp.learning.task import as_tensors

_BATCH = 512


class Scoring:
    """`twin` is a spare build of the model, which keeps the state of the compiled metrics."""

    def __init__(
        self,
        model: tf.keras.Model,
        twin: tf.keras.Model,
        objective: Objective,
        labels: np.ndarray,
        trial: Any,
    ) -> None:
        self._model, self._twin, self._objective, self._labels = model, twin, objective, labels
        mean, scale = objective.own.target_scale if objective.own else (0, 1)
        self._constants = [
            np.float32(mean + scale * head.constant(parts_of(labels)[name], output.shape[-1]))
            if head
            else np.float32(np.nan)
            for (name, head), output in zip(
                objective.heads.items(), tf.nest.flatten(model(trial)), strict=True
            )
        ]

    def tally(self, is_constant: tf.Tensor, features: Any, labels: Any) -> dict[str, tf.Tensor]:
        """Returns each example's sums, named OUTPUT/SCORE, and its units as OUTPUT/count."""
        sums: dict[str, tf.Tensor] = {}
        paired = self._objective.paired(labels, self._model(features, training=False))
        for name, constant, (head, given, outputs) in zip(
            self._objective.heads, self._constants, paired, strict=True
        ):
            sizes = tf.abs(tf.reshape(outputs, [tf.shape(outputs)[0], -1]))
            sums["size"] = sums.get("size", 0) + tf.reduce_mean(sizes, 1)
            if head is not None:
                counted, outputs = (
                    head.counted(given, outputs),
                    tf.where(is_constant, constant, outputs),
                )
                for score, values in head.scores(given, outputs).items():
                    for key, units in zip((score, "count"), masked(values, counted), strict=True):
                        sums[f"{name}/{key}"] = tf.reduce_sum(units, range(1, len(units.shape)))
        return sums

    def own_scores(self, features: Features, is_constant: bool) -> dict[str, float]:
        own, total, found = self._objective.own, 0.0, {}
        assert own is not None
        self._twin.reset_metrics()
        for start in range(0, len(features), _BATCH):
            inputs, labels = (
                as_tensors(x[start : start + _BATCH]) for x in (features, self._labels)
            )
            outputs = self._model(inputs, training=False)
            if is_constant:
                guesses = map(_like, self._constants, tf.nest.flatten(outputs))
                outputs = tf.nest.pack_sequence_as(outputs, list(guesses))
            pairs = [pair for _, *pair in self._objective.paired(labels, outputs)]
            total += float(own(pairs)) * len(pairs[0][0])
            given = tf.nest.pack_sequence_as(outputs, [own.as_given(*pair) for pair in pairs])
            found = self._twin.compute_metrics(inputs, given, outputs, None)
        scores = {
            name: float(np.mean(value)) for name, value in found.items() if name[-4:] != "loss"
        }
        return {"loss": total / len(features)} | scores


def _like(constant: Any, outputs: tf.Tensor) -> tf.Tensor:
    guess = tf.broadcast_to(constant, outputs.shape)
    mask = getattr(outputs, "_keras_mask", None)
    if mask is not None:
        guess._keras_mask = mask
    return guess
