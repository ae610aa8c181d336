"""What a model is trained for: a head for each of its outputs, or the loss it was compiled with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.data.fields import parts_of
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.tables.table import not_private, warn
from tff_clientdp.data.text.vocabulary import UNKNOWN
from tff_clientdp.errors import InputError
from tff_clientdp.learning.compiled import OwnLoss
from tff_clientdp.learning.heads import Classes, Flags, Head, Tokens, Values, head_for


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
