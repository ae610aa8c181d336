"""What one output of a model says of its labels: its loss, its scores and the best constant.

A head computes a value for each unit: an example, a token, or one of an example's several labels.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from scipy import sparse

from tff_clientdp.learning.vectors import Shape

_TINY = 1e-30


@dataclass(frozen=True)
class Head(ABC):
    """`has_probabilities` says that the model returns those, and not logits."""

    has_probabilities: bool = False

    kind: ClassVar[str]
    loss_in_words: ClassVar[str] = "cross-entropy"

    @abstractmethod
    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor: ...

    @abstractmethod
    def scores(self, labels: tf.Tensor, outputs: tf.Tensor) -> dict[str, tf.Tensor]: ...

    def label_rows(self, labels: np.ndarray, width: int) -> sparse.csr_matrix:
        """Returns each example's mean label, or its share of each class."""
        units = math.prod(labels.shape[1:]) // width
        return sparse.csr_matrix(labels.reshape(len(labels), units, width).mean(1, float))

    def constant(self, mean: np.ndarray) -> np.ndarray:
        """Returns the outputs of the best guess that ignores the features, from those rows."""
        shares = mean / (mean.sum() or 1)
        return shares if self.has_probabilities else np.log(shares + _TINY)

    def counted(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor | None:
        """Flags the units that aren't padding, unless all count."""
        return getattr(outputs, "_keras_mask", None)

    def _logits(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.math.log(outputs + _TINY) if self.has_probabilities else outputs


@dataclass(frozen=True)
class Classes(Head):
    """A class's number for each example."""

    kind = "classes"

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, self._logits(outputs))

    def scores(self, labels: tf.Tensor, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        is_right = tf.argmax(outputs, -1, tf.int32) == tf.cast(labels, tf.int32)
        return {"accuracy": is_right, "log_loss": self.losses(labels, outputs)}

    def label_rows(self, labels: np.ndarray, width: int) -> sparse.csr_matrix:
        labels = labels.reshape(len(labels), math.prod(labels.shape[1:]))
        rows, places = np.nonzero(self._is_real(labels, width))
        cells = np.full(len(rows), 1 / labels.shape[1]), (rows, labels[rows, places].astype(int))
        return sparse.csr_matrix(cells, (len(labels), width))

    def _is_real(self, labels: Any, width: int) -> Any:
        return labels >= 0


@dataclass(frozen=True)
class Tokens(Classes):
    """A class's number for each token. To guess the `unknown` token is never right."""

    padding: int | None = None
    unknown: int | None = None

    kind = "tokens"

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return super().losses(
            tf.where(self._is_real(labels, outputs.shape[-1]), tf.cast(labels, tf.int32), 0),
            outputs,
        )

    def scores(self, labels: tf.Tensor, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        if self.unknown is None:
            return super().scores(labels, outputs)
        known = outputs + tf.one_hot(self.unknown, outputs.shape[-1], -1e30, 0.0)
        return super().scores(labels, known) | {"log_loss": self.losses(labels, outputs)}

    def counted(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        mask, real = super().counted(labels, outputs), self._is_real(labels, outputs.shape[-1])
        return real if mask is None else real & mask

    def _is_real(self, labels: Any, width: int) -> Any:
        """A label past the model's classes counts as padding, so that no client can stop a run."""
        padding = -1 if self.padding is None else self.padding
        return (labels >= 0) & (labels < width) & (labels != padding)


@dataclass(frozen=True)
class Shares(Head):
    """One-hot labels, or any others that add up to 1."""

    kind = "shares"

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(_like(labels, outputs) * tf.nn.log_softmax(self._logits(outputs)), -1)

    def scores(self, labels: tf.Tensor, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        is_right = tf.argmax(outputs, -1) == tf.argmax(labels, -1)
        return {"accuracy": is_right, "log_loss": self.losses(labels, outputs)}


@dataclass(frozen=True)
class Flags(Head):
    """Labels of 0 or 1, each with a sigmoid unit of its own."""

    kind = "flags"

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        logits = self._logits(_beside(labels, outputs))
        return tf.nn.sigmoid_cross_entropy_with_logits(_like(labels, outputs), logits)

    def scores(self, labels: tf.Tensor, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        is_right = (self._logits(_beside(labels, outputs)) > 0) == (labels > 0)
        return {"accuracy": is_right, "log_loss": self.losses(labels, outputs)}

    def constant(self, mean: np.ndarray) -> np.ndarray:
        shares = mean.clip(0, 1)
        return shares if self.has_probabilities else np.log((shares + _TINY) / (1 - shares + _TINY))

    def _logits(self, outputs: tf.Tensor) -> tf.Tensor:
        rest = tf.math.log(1 - outputs + _TINY) if self.has_probabilities else 0
        return super()._logits(outputs) - rest


@dataclass(frozen=True)
class Values(Head):
    kind = "values"
    loss_in_words = "squared error"

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.square(_beside(labels, outputs) - _like(labels, outputs))

    def scores(self, labels: tf.Tensor, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"squared_error": self.losses(labels, outputs)}

    def constant(self, mean: np.ndarray) -> np.ndarray:
        return mean


def head_for(labels: np.ndarray, shape: Shape, probes: np.ndarray, **tokens: Any) -> Head | None:
    """Returns what fits the test labels and an output of `shape`, if anything does.

    Args:
        probes: That output, under weights that would drive any logit far from 0.
    """
    is_squashed = bool(((probes >= 0) & (probes <= 1)).all())
    is_softmax = is_squashed and np.allclose(probes.sum(axis=-1), 1, atol=1e-4)
    if labels.shape[1:] == shape[:-1] and shape[-1] > 1:
        return None if (labels % 1).any() else Tokens(is_softmax, **tokens)
    if labels.shape[1:] not in (shape, shape[:-1]):
        return None
    if shape[-1] > 1 and labels.min() >= 0 and np.allclose(labels.sum(axis=-1), 1, atol=1e-4):
        return Flags(True) if is_squashed and not is_softmax else Shares(is_softmax)
    return Flags(is_squashed) if np.isin(labels, (0, 1)).all() else Values()


def _beside(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    return outputs[..., 0] if len(outputs.shape) > len(labels.shape) else outputs


def _like(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    return tf.cast(labels, outputs.dtype)
