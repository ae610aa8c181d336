"""What a model is trained for: a head for each of its outputs, or the loss it was compiled with.

A head gives an output's loss, scores and best constant. It computes a value for each unit: an
example, a token, or one of an example's several labels.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from scipy import sparse

from tff_clientdp.data.arrays import parts_of
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.text import UNKNOWN
from tff_clientdp.errors import InputError
from tff_clientdp.runtime import Shape
from tff_clientdp.tables.table import not_private, warn

_OPTIMIZERS = ("sgd", "adam", "rmsprop", "adagrad")
_IGNORE = "or pass --loss standard to ignore how it was compiled"
# These don't change a step, or are read below.
_FREE = {
    "name",
    "jit_compile",
    "is_legacy_optimizer",
    "learning_rate",
    "momentum",
    "nesterov",
    "beta_1",
}


@dataclass(frozen=True)
class OwnLoss:
    """A loss and a weight for each output.

    Attributes:
        target_scale: Undoes the scaling of a regression's labels, as the loss expects their units.
    """

    losses: tuple[Any, ...]
    weights: tuple[float, ...]
    target_scale: tuple[float, float]

    def __call__(self, pairs: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
        """Takes each output's labels and values."""
        return tf.add_n(
            [
                weight * tf.reduce_mean(loss(self.as_given(labels, outputs), outputs))
                for loss, weight, (labels, outputs) in zip(
                    self.losses, self.weights, pairs, strict=True
                )
                if loss is not None
            ]
        )

    def as_given(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if self.target_scale != (0, 1):
            labels = self.target_scale[0] + self.target_scale[1] * labels
        if len(labels.shape) < len(outputs.shape) and outputs.shape[-1] == 1:
            return tf.cast(labels, outputs.dtype)[..., tf.newaxis]
        return tf.convert_to_tensor(labels)


class _Function(tf.keras.losses.Loss):
    """Keras then applies any mask that the output carries."""

    def __init__(self, function: Any) -> None:
        super().__init__(name=getattr(function, "__name__", "loss").strip("<>"))
        self.call = function


def own_loss(model: tf.keras.Model, outputs: Any, target_scale: tuple[float, float]) -> Any:
    """Returns an `OwnLoss`, or None if the model wasn't compiled with one."""
    for method in ("train_step", "compute_loss"):
        if getattr(type(model), method).__module__.partition(".")[0] not in ("keras", "tf_keras"):
            raise InputError(
                f"The model has its own {method}, which can't run here, since each client's steps "
                f"must stay apart. Move its loss into compile or add_loss, {_IGNORE}."
            )
    if not (given := getattr(model, "loss", None)):
        return None
    names = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", None)
    count = len(tf.nest.flatten(outputs))

    def for_each_output(value: Any, default: Any) -> list[Any]:
        if isinstance(value, dict):
            if not value.keys() <= set(names or ()):
                raise InputError(f"compile names the outputs {list(value)}, but they are {names}.")
            return [value.get(name, default) for name in names or ()]
        return list(value) if isinstance(value, list | tuple) else [value or default] * count

    losses = [each and tf.keras.losses.get(each) for each in for_each_output(given, None)]
    return OwnLoss(
        tuple(
            each if isinstance(each, tf.keras.losses.Loss | None) else _Function(each)
            for each in losses
        ),
        tuple(map(float, for_each_output(_configuration(model).get("loss_weights"), 1))),
        target_scale,
    )


def client_settings(model: tf.keras.Model) -> dict[str, Any]:
    """Returns the settings under which clients step as the model's own optimiser would."""
    if (optimizer := getattr(model, "optimizer", None)) is None:
        return {}
    kind, config = type(optimizer), optimizer.get_config()
    if (name := kind.__name__.lower()) not in _OPTIMIZERS or "keras" not in kind.__module__:
        odd = ""
    else:
        usual = kind().get_config()
        changed = [key for key in config if key not in _FREE and config[key] != usual.get(key)]
        changed += ["learning_rate schedule"] * isinstance(config["learning_rate"], dict)
        if not changed:
            return {
                "client_optimizer": "nesterov" if config.get("nesterov") else name,
                "client_learning_rate": float(
                    np.format_float_positional(np.float32(config["learning_rate"]))
                ),
                "client_momentum": float(f"{config.get('beta_1', config.get('momentum', 0)):.6g}"),
            }
        odd = f" with its {changed[0]}"
    raise InputError(
        f"The model is compiled with {kind.__name__}{odd}, which clients can't run. Compile it "
        f"with SGD, Adam, RMSprop or Adagrad, set --client-optimizer, {_IGNORE}."
    )


def _configuration(model: tf.keras.Model) -> dict[str, Any]:
    # Keras warns of each lambda that it would have to save.
    with warnings.catch_warnings(action="ignore"):
        return model.get_compile_config() or {}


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


@dataclass(frozen=True)
class Objective:
    """A loss sees one batch of one client, so it may mix examples.

    Attributes:
        heads: By the name of their labels, in the order of the model's flattened outputs. Under
            the user's own loss, an output that no head fits has None.
    """

    heads: dict[str, Head | None]
    own: OwnLoss | None = None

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
        ((head, *pair),) = self.paired(labels, outputs)
        return head.losses(*pair)

    def batch_loss(self, labels: Any, outputs: Any, sums: bool = False) -> tf.Tensor:
        paired = self.paired(labels, outputs)
        if self.own is not None:
            return self.own([pair for _, *pair in paired])
        totals = []
        for head, *pair in paired:
            losses, counted = head.losses(*pair), head.counted(*pair)
            if counted is None:
                totals.append(tf.reduce_sum(losses) if sums else tf.reduce_mean(losses))
            else:
                total, count = (tf.reduce_sum(x) for x in masked(losses, counted))
                totals.append(total if sums else tf.math.divide_no_nan(total, count))
        return tf.add_n(totals)

    def paired(self, labels: Any, outputs: Any) -> list[tuple[Any, Any, tf.Tensor]]:
        """Returns each output's head, labels and values."""
        if isinstance(labels, tuple | list):
            labels = {str(number): part for number, part in enumerate(labels)}
        parts = [labels[name] if name else labels for name in self.heads]
        return list(zip(self.heads.values(), parts, tf.nest.flatten(outputs), strict=True))


def masked(values: tf.Tensor, counted: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the values with zeros for padding, and ones for the units that count."""
    values = tf.cast(values, tf.float32)
    if counted is None:
        return values, tf.ones_like(values)
    counted = counted[(..., *[tf.newaxis] * (len(values.shape) - len(counted.shape)))]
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
    return Objective(heads, own)


def _head(data: FederatedData, labels: np.ndarray, probes: np.ndarray) -> Head | None:
    shape, unknown = probes.shape[1:], UNKNOWN if data.vocabulary else None
    if not data.has_one_label:
        padding = data.padding if labels.ndim > 1 else None
        return head_for(labels, shape, probes, padding=padding, unknown=unknown)
    if data.classes is None:
        return Values() if shape == (1,) else None
    found = head_for(labels, shape, probes)
    if found and shape == (len(data.classes),):
        return Classes(found.has_probabilities)
    return found if isinstance(found, Flags) and len(data.classes) == 2 else None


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
