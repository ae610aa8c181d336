"""What a model is trained for: a head for each of its outputs, or the loss it was compiled with.

A head gives an output's loss, scores and best constant. It computes a value for each unit: an
example, a token, or one of an example's several labels.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from scipy import sparse

from tff_clientdp.backends.keras.compiled import OwnLoss, is_squashed
from tff_clientdp.data.arrays import parts_of
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.text import UNKNOWN
from tff_clientdp.errors import InputError
from tff_clientdp.tables.table import not_private, warn

_TINY = 1e-30


@dataclass(frozen=True)
class Head(ABC):
    """Its losses and scores take `logits`.

    Attributes:
        has_probabilities: Whether the model returns those, and not logits.
        padding: A label that doesn't count.
    """

    has_probabilities: bool = False
    padding: int | None = None

    kind: ClassVar[str]
    loss_in_words: ClassVar[str] = "cross-entropy"

    @abstractmethod
    def losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor: ...

    @abstractmethod
    def scores(self, labels: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]: ...

    def logits(self, outputs: tf.Tensor) -> tf.Tensor:
        """Keras's activations keep their input, which has a gradient where they have none left."""
        kept = getattr(outputs, "_keras_logits", None) if self.has_probabilities else outputs
        if kept is None:
            return self._inverse(tf.cast(outputs, tf.float32))
        return tf.cast(kept, tf.float32)

    def label_rows(self, labels: np.ndarray, width: int) -> sparse.csr_matrix:
        """Returns each example's mean label, or its share of each class."""
        labels = labels.reshape(len(labels), math.prod(labels.shape[1:]) // width, width)
        real = labels != self.padding
        return sparse.csr_matrix((labels * real).sum(1, float) / np.maximum(real.sum(1), 1))

    def constant(self, mean: np.ndarray) -> np.ndarray:
        """Returns the outputs of the best guess that ignores the features, from those rows."""
        shares = mean / (mean.sum() or 1)
        return shares if self.has_probabilities else np.log(shares + _TINY)

    def counted(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor | None:
        """Flags the units that are neither padding nor masked, unless all count."""
        mask, real = getattr(outputs, "_keras_mask", None), self._real(labels, outputs.shape[-1])
        if mask is None or real is None:
            return real if mask is None else mask
        return real & _widened(mask, real)

    def _real(self, labels: Any, width: int) -> Any:
        return None if self.padding is None else _differs(labels, self.padding)

    def _inverse(self, probabilities: tf.Tensor) -> tf.Tensor:
        return tf.math.log(probabilities + _TINY)


@dataclass(frozen=True)
class Classes(Head):
    """A class's number for each example."""

    kind = "classes"

    def losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

    def scores(self, labels: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        is_right = tf.argmax(logits, -1, tf.int32) == tf.cast(labels, tf.int32)
        return {"accuracy": is_right, "log_loss": self.losses(labels, logits)}

    def label_rows(self, labels: np.ndarray, width: int) -> sparse.csr_matrix:
        labels = labels.reshape(len(labels), math.prod(labels.shape[1:]))
        real = self._real(labels, width)
        rows, places = np.nonzero(labels >= 0 if real is None else real)
        cells = np.full(len(rows), 1 / labels.shape[1]), (rows, labels[rows, places].astype(int))
        return sparse.csr_matrix(cells, (len(labels), width))


@dataclass(frozen=True)
class Tokens(Classes):
    """A class's number for each token. To guess the `unknown` token is never right."""

    unknown: int | None = None

    kind = "tokens"

    def losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        real = self._real(labels, logits.shape[-1])
        labels = tf.where(real, tf.cast(labels, tf.int32), 0)
        # TensorFlow's own operation for this takes one value at a time.
        return -tf.gather(tf.nn.log_softmax(logits), labels, batch_dims=len(logits.shape) - 1)

    def scores(self, labels: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        if self.unknown is None:
            return super().scores(labels, logits)
        known = logits + tf.one_hot(self.unknown, logits.shape[-1], -1e30, 0.0)
        return super().scores(labels, known) | {"log_loss": self.losses(labels, logits)}

    def _real(self, labels: Any, width: int) -> Any:
        """A label past the model's classes counts as padding, so that no client can stop a run."""
        padding = -1 if self.padding is None else self.padding
        return (labels >= 0) & (labels < width) & _differs(labels, padding)


@dataclass(frozen=True)
class Shares(Head):
    """One-hot labels, or any others that add up to 1."""

    kind = "shares"

    def losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tf.cast(labels, tf.float32) * tf.nn.log_softmax(logits), -1)

    def scores(self, labels: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        is_right = tf.argmax(logits, -1) == tf.argmax(labels, -1)
        return {"accuracy": is_right, "log_loss": self.losses(labels, logits)}

    def _real(self, labels: Any, width: int) -> Any:
        return None if self.padding is None else tf.reduce_any(_differs(labels, self.padding), -1)


@dataclass(frozen=True)
class Flags(Head):
    """Labels of 0 or 1, each with a sigmoid unit of its own."""

    kind = "flags"

    def losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        flags = tf.cast(labels, tf.float32)
        return tf.nn.sigmoid_cross_entropy_with_logits(flags, _beside(labels, logits))

    def scores(self, labels: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        is_right = (_beside(labels, logits) > 0) == (labels > 0)
        return {"accuracy": is_right, "log_loss": self.losses(labels, logits)}

    def constant(self, mean: np.ndarray) -> np.ndarray:
        shares = mean.clip(0, 1)
        return shares if self.has_probabilities else np.log((shares + _TINY) / (1 - shares + _TINY))

    def _inverse(self, probabilities: tf.Tensor) -> tf.Tensor:
        return super()._inverse(probabilities) - super()._inverse(1 - probabilities)


@dataclass(frozen=True)
class Values(Head):
    kind = "values"
    loss_in_words = "squared error"

    def losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.square(_beside(labels, logits) - tf.cast(labels, tf.float32))

    def scores(self, labels: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"squared_error": self.losses(labels, logits)}

    def constant(self, mean: np.ndarray) -> np.ndarray:
        return mean


def _several(data: FederatedData, labels: np.ndarray, probes: np.ndarray) -> Head | None:
    """Returns the head for an output whose labels aren't one class or value an example."""
    shape, squashed, softmax = probes.shape[1:], is_squashed(probes), _is_softmax(probes)
    padding = data.padding if labels.ndim > 1 else None
    if labels.shape[1:] == shape[:-1] and shape[-1] > 1:
        unknown = UNKNOWN if data.vocabulary else None
        return None if (labels % 1).any() else Tokens(softmax, padding, unknown)
    if labels.shape[1:] not in (shape, shape[:-1]):
        return None
    # Among flags and shares, 0 and 1 are labels.
    skipped = None if padding in (0, 1) else padding
    real = labels[(labels != skipped).any(axis=-1)] if labels.shape[1:] == shape else labels
    adds_up = softmax or np.allclose(real.sum(axis=-1), 1, atol=1e-4)
    if shape[-1] > 1 and real.min(initial=0) >= 0 and adds_up:
        return Flags(True, skipped) if squashed and not softmax else Shares(softmax, skipped)
    if np.isin(labels[labels != skipped], (0, 1)).all():
        return Flags(squashed, skipped)
    return Values(padding=skipped if data.labels.dtype.names else padding)


def _is_softmax(probes: np.ndarray) -> bool:
    # Half precision rounds a sum by about this.
    return is_squashed(probes) and np.allclose(probes.sum(axis=-1), 1, atol=1e-2)


def _widened(flags: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return flags[(..., *[tf.newaxis] * (len(like.shape) - len(flags.shape)))]


def _differs(labels: Any, value: int) -> tf.Tensor:
    """In TFF's graphs, `!=` would compare the tensors' identities."""
    return tf.not_equal(labels, value)


def _beside(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    return outputs[..., 0] if len(outputs.shape) > len(labels.shape) else outputs


@dataclass(frozen=True)
class Objective:
    """A loss sees one batch of one client, so it may mix examples.

    Attributes:
        heads: By the name of their labels, in the order of the model's flattened outputs. Under
            the user's own loss, an output that no head fits has None.
        target_scale: For one value an example, the mean and deviation that it was scaled by.
        output_scale: Those that turn the model's output into that value, if they are others.
    """

    heads: dict[str, Head | None]
    own: OwnLoss | None = None
    target_scale: tuple[float, float] = (0.0, 1.0)
    output_scale: tuple[float, float] = (0.0, 1.0)

    @property
    def sentence(self) -> str:
        """For the statement."""
        names = dict.fromkeys(head.loss_in_words for head in self.heads.values() if head)
        loss = "model's compiled loss" if self.own else " and ".join(names)
        return f"Each client lowers the {loss} of its own examples."

    @property
    def is_plain(self) -> bool:
        """Whether `losses` is all there is to it."""
        return self.own is None and list(self.heads) == [""] and type(self.heads[""]) is not Tokens

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Returns each example's loss, which depends on that example alone."""
        ((head, labels, outputs),) = self.paired(labels, outputs)
        return head.losses(labels, head.logits(outputs))

    def batch_loss(
        self, labels: Any, outputs: Any, weights: Any = None, sums: bool = False
    ) -> tf.Tensor:
        """As in Keras, `weights` scale each example's or token's loss, and not the denominator."""
        paired = self.paired(labels, outputs)
        if self.own is not None:
            return self.own([self.own.as_in_keras(*pair) for _, *pair in paired], weights)
        totals = []
        for head, given, output in paired:
            losses, counted = head.losses(given, head.logits(output)), head.counted(given, output)
            losses = losses if weights is None else losses * _widened(weights, losses)
            if counted is None:
                totals.append(tf.reduce_sum(losses) if sums else tf.reduce_mean(losses))
            else:
                total, count = (tf.reduce_sum(x) for x in masked(losses, counted))
                totals.append(total if sums else tf.math.divide_no_nan(total, count))
        return tf.add_n(totals)

    def paired(self, labels: Any, outputs: Any) -> list[tuple[Any, Any, tf.Tensor]]:
        """Returns each output's head, its labels in that output's units, and its values."""
        if self.output_scale != self.target_scale:
            labels = self.in_output_units(labels)
        if isinstance(labels, tuple | list):
            labels = {str(number): part for number, part in enumerate(labels)}
        parts = [labels[name] if name else labels for name in self.heads]
        return list(zip(self.heads.values(), parts, tf.nest.flatten(outputs), strict=True))

    def in_output_units(self, scaled: tf.Tensor) -> tf.Tensor:
        (mean, scale), (centre, unit) = self.target_scale, self.output_scale
        values = mean + scale * tf.cast(scaled, tf.float64)
        # Scaling has rounded the whole numbers, and a loss may cast them to classes.
        is_whole = tf.abs(values - tf.round(values)) < 2e-7 * (tf.abs(values - mean) + scale)
        return tf.cast((tf.where(is_whole, tf.round(values), values) - centre) / unit, tf.float32)

    def in_target_units(self, outputs: np.ndarray) -> np.ndarray:
        (mean, scale), (centre, unit) = self.target_scale, self.output_scale
        return (centre + unit * outputs.astype(float) - mean) / scale


def masked(values: tf.Tensor, counted: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the values with zeros for padding, and ones for the units that count."""
    values = tf.cast(values, tf.float32)
    if counted is None:
        return values, tf.ones_like(values)
    counted = _widened(counted, values)
    return tf.where(counted, values, 0), tf.where(counted, tf.ones_like(values), 0)


def objective_for(
    data: FederatedData, model: tf.keras.Model, probes: Any, own: OwnLoss | None
) -> Objective:
    """`probes` is what the model returns for some test examples, under large weights."""
    outputs, labels = tf.nest.flatten(probes), parts_of(data.test_labels)
    heads = {}
    for name, output in zip(_label_names(list(labels), model, probes), outputs, strict=True):
        shape = output.shape[1:]
        heads[name] = head = _head(data, labels[name], output) if shape else None
        if head is None and own is None:
            _refuse_shape(data, name, shape)
        if isinstance(head, Tokens):
            _check_classes(data, name, shape[-1])
        if isinstance(head, Values) and not (own or data.has_one_label):
            _refuse_unreachable(labels[name], output, head.padding)
    is_scaled = data.has_one_label and data.classes is None
    scale = _output_scale(data, outputs[0]) if is_scaled and own is None else (0.0, 1.0)
    return Objective(heads, own, data.target_scale, scale)


def _output_scale(data: FederatedData, probes: np.ndarray) -> tuple[float, float]:
    """An output such as a ReLU or a sigmoid couldn't reach a standardised value."""
    if 0 < np.abs(probes).max() <= 1:
        return 0.0, 1.0
    is_positive = probes.min() >= 0 < probes.max()
    return (0.0, math.hypot(*data.target_scale)) if is_positive else data.target_scale


def _refuse_unreachable(labels: np.ndarray, probes: np.ndarray, padding: int | None) -> None:
    if is_squashed(probes) and not (labels[labels != padding] % 1).any():
        raise InputError(
            "The model's output lies between 0 and 1, but its labels hold other whole numbers. "
            "If one of them is padding, name it, as in padding=-1."
        )


def _head(data: FederatedData, labels: np.ndarray, probes: np.ndarray) -> Head | None:
    """`probes` is the output under weights that would drive any logit far from 0."""
    if not data.has_one_label:
        return _several(data, labels, probes)
    if data.classes is None:
        return Values() if probes.shape[1:] == (1,) else None
    if probes.shape[1:] == (len(data.classes),):
        return Classes(_is_softmax(probes))
    return (
        Flags(is_squashed(probes)) if (probes.shape[1:], len(data.classes)) == ((1,), 2) else None
    )


def _label_names(names: list[str], model: tf.keras.Model, outputs: Any) -> list[str]:
    count = len(tf.nest.flatten(outputs))
    if len(names) != count:
        raise InputError(
            f"The model has {count} outputs, but the data has labels for {len(names)}. Give a dict "
            "or a tuple of labels, with one array for each output."
        )
    given = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", None)
    if count == 1 or (names[0] == "0" and not isinstance(outputs, dict)):
        return names
    if set(given or ()) != set(names):
        raise InputError(f"The labels are named {names}, but the model's outputs {given}.")
    return list(given or ())


def _refuse_shape(data: FederatedData, name: str, shape: tuple[int, ...]) -> None:
    if data.has_one_label and len(shape) > 1:
        raise InputError(
            f"The model's output has shape {shape}, but this data needs ({data.outputs},). Dense "
            "works on the last axis alone, so put Flatten, or a pooling layer, before it."
        )
    if data.has_one_label:
        raise InputError(
            f"The model's output has shape {shape}, but this data needs ({data.outputs},): one "
            f"value for each class, or one for regression. End it with Dense({data.outputs}). If "
            "the test data lacks some classes, list them all."
        )
    wanted = parts_of(data.test_labels)[name].shape[1:]
    raise InputError(
        f"The model's output {name and f'{name!r} '}has shape {shape}, and its labels {wanted}. "
        "Return that shape, or for whole numbers one more axis, with a value for each class."
    )


def _check_classes(data: FederatedData, name: str, width: int) -> None:
    def misfit(labels: np.ndarray) -> bool:
        return bool(((labels >= width) & (labels != data.padding)).any() or (labels % 1).any())

    problem = (
        f"The model's output {name and f'{name!r} '}has {width:,} classes, so its labels must be "
        "whole numbers below that. Some are not"
    )
    test, own = (misfit(parts_of(side)[name]) for side in (data.test_labels, data.labels))
    if not data.protected and (test or (own and data.client_ids is None)):
        raise InputError(f"{problem}.")
    if own:
        with not_private():
            warn(f"{problem}, and those count as padding. To widen it, give classes=range(N).")
