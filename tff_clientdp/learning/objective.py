"""What a model is trained for."""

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


@dataclass(frozen=True)
class Classes(Objective):
    """The model returns a logit, or a probability, for each class."""

    has_probabilities: bool

    sentence = "Each client lowers the cross-entropy of its own examples."

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        logits = tf.math.log(outputs + 1e-30) if self.has_probabilities else outputs
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


@dataclass(frozen=True)
class Values(Objective):
    """The model returns one value."""

    sentence = "Each client lowers the squared error of its own examples."

    def losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.square(outputs[..., 0] - labels)


def objective_for(data: FederatedData, sample: np.ndarray) -> Objective:
    """`sample` is what the untrained model returns for some test examples."""
    if data.classes is None:
        return Values()
    return Classes(bool((sample >= 0).all() and np.allclose(sample.sum(axis=1), 1, atol=1e-4)))
