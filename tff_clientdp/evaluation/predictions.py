"""What a model says of each example, as the terms that its scores add up."""

from typing import NamedTuple

import numpy as np
from scipy import special

_LEAST_PROBABILITY = 1e-30


class Terms(NamedTuple):
    """One output's sums for each example. A score is their total over that of the `units`.

    Attributes:
        sums: By name: `log_loss` and `accuracy`, or `squared_error`; for one label an example,
            also `mean_prediction` and `mean_label`.
    """

    units: np.ndarray
    sums: dict[str, np.ndarray]

    @property
    def loss_name(self) -> str:
        return "squared_error" if "squared_error" in self.sums else "log_loss"

    @property
    def losses(self) -> np.ndarray:
        return self.sums[self.loss_name]


def of_values(labels: np.ndarray, values: np.ndarray) -> Terms:
    errors = np.square(values - labels, dtype=float)
    sums = {"squared_error": errors, "mean_prediction": values, "mean_label": labels}
    return Terms(np.ones(len(labels)), sums)


def of_classes(labels: np.ndarray, probabilities: np.ndarray, watched: int) -> Terms:
    """`mean_prediction` and `mean_label` are the shares of the class `watched`."""
    right = probabilities[np.arange(len(labels)), labels]
    sums = {
        "accuracy": (probabilities.argmax(axis=1) == labels) * 1.0,
        "log_loss": -np.log(np.fmax(right, _LEAST_PROBABILITY), dtype=float),
        "mean_prediction": probabilities[:, watched],
        "mean_label": (labels == watched) * 1.0,
    }
    return Terms(np.ones(len(labels)), sums)


def of_tallies(tallies: dict[str, np.ndarray], output: str) -> Terms:
    start = f"{output}/"
    own = {
        k.removeprefix(start): v.astype(float) for k, v in tallies.items() if k.startswith(start)
    }
    # A client on whom the model failed has no units.
    failed = np.isnan(own["count"])
    own = {name: np.where(failed, 0, values) for name, values in own.items()}
    return Terms(own.pop("count"), own)


def as_probabilities(outputs: np.ndarray, are_so: bool | None = None) -> np.ndarray:
    """A user's model may return logits or probabilities. Unless told, the outputs show which."""
    if are_so is None:
        are_so = bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=-1), 1, atol=1e-4))
    return outputs if are_so or not len(outputs) else special.softmax(outputs.astype(float), -1)


def two_sided(outputs: np.ndarray, are_probabilities: bool) -> np.ndarray:
    """Returns both classes' probabilities, from the one sigmoid unit for the second."""
    second = outputs if are_probabilities else special.expit(outputs.astype(float))
    return np.hstack([1 - second, second])
