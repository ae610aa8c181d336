"""What a model is trained for, and how it is scored."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tff_clientdp.data.population import FederatedData


class Objective(ABC):
    """`sentence` is for the statement."""

    sentence: ClassVar[str]

    @abstractmethod
    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Returns each example's loss, which depends on that example alone."""

    @abstractmethod
    def scores(self, labels: np.ndarray, outputs: np.ndarray) -> dict[str, float]: ...


@dataclass(frozen=True)
class Classes(Objective):
    """The model returns a logit, or a probability, for each class."""

    has_probabilities: bool

    sentence = "Each client lowers the cross-entropy of its own examples."

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        logits = tf.math.log(outputs + 1e-30) if self.has_probabilities else outputs
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

    def scores(self, labels: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        return {"accuracy": float(np.mean(outputs.argmax(axis=1) == labels))}


@dataclass(frozen=True)
class Values(Objective):
    """The model returns one value, in units of `scale`."""

    scale: float

    sentence = "Each client lowers the squared error of its own examples."

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.square(outputs[..., 0] - labels)

    def scores(self, labels: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        errors = outputs[:, 0].astype(float) - labels
        return {"rmse": self.scale * math.sqrt(np.mean(errors**2))}


def objective_for(data: FederatedData, sample: np.ndarray) -> Objective:
    """`sample` is what the untrained model returns for some test examples."""
    if data.classes is None:
        return Values(data.target_scale[1])
    return Classes(bool((sample >= 0).all() and np.allclose(sample.sum(axis=1), 1, atol=1e-4)))
