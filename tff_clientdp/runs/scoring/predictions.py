"""What a model says of the test examples, and the scores that follow from any weighting of them."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from tff_clientdp.data.population import FederatedData

Scores = dict[str, float]
_LEAST_PROBABILITY = 1e-30
_BINS, _ROC_POINTS, _MOST_CLASSES = 10, 60, 20


class Predictions(ABC):
    """Weights count each example, so one method scores the whole, a group and a resample."""

    loss_name: ClassVar[str]

    @property
    @abstractmethod
    def losses(self) -> np.ndarray: ...

    @abstractmethod
    def scores(self, weights: np.ndarray | None = None) -> Scores: ...

    @abstractmethod
    def constant(self) -> Predictions:
        """Returns the best guess on these examples that ignores their features."""

    @abstractmethod
    def curves(self) -> dict[str, Any]:
        """Returns points to draw. Each is a mean or a count of examples, not one example."""

    @property
    def mean_of(self) -> str | None:
        """The class whose share `mean_prediction` and `mean_label` are."""
        return None

    def classes(self) -> dict[str, np.ndarray]:
        """Flags the examples of each class that is scored on its own."""
        return {}


@dataclass(frozen=True, eq=False)
class ValuePredictions(Predictions):
    labels: np.ndarray
    values: np.ndarray

    loss_name = "rmse"

    @functools.cached_property
    def losses(self) -> np.ndarray:
        return np.square(self.values - self.labels)

    def scores(self, weights: np.ndarray | None = None) -> Scores:
        found = _means(
            weights, rmse=self.losses, mean_prediction=self.values, mean_label=self.labels
        )
        return found | {"rmse": found["rmse"] ** 0.5}

    def constant(self) -> Predictions:
        return ValuePredictions(self.labels, np.full_like(self.labels, self.labels.mean()))

    def curves(self) -> dict[str, Any]:
        errors = self.labels - self.values
        edges = np.histogram_bin_edges(np.quantile(errors, [0.005, 0.995]), 3 * _BINS)
        counts, _ = np.histogram(errors.clip(edges[0], edges[-1]), edges)
        residuals = [(edges[:-1] + edges[1:]) / 2, counts / len(errors)]
        return {"calibration": _binned(self.values, self.labels), "residuals": residuals}


@dataclass(frozen=True, eq=False)
class ClassPredictions(Predictions):
    """`names` are those that may be shared."""

    labels: np.ndarray
    probabilities: np.ndarray
    names: Sequence[str]

    loss_name = "log_loss"

    @functools.cached_property
    def losses(self) -> np.ndarray:
        right = self.probabilities[np.arange(len(self.labels)), self.labels]
        return -np.log(np.maximum(right, _LEAST_PROBABILITY), dtype=float)

    @property
    def mean_of(self) -> str:
        return self.names[self._watched]

    def scores(self, weights: np.ndarray | None = None) -> Scores:
        found = _means(
            weights,
            accuracy=self._is_right,
            log_loss=self.losses,
            mean_prediction=self.probabilities[:, self._watched],
            mean_label=self.labels == self._watched,
        )
        if len(self.names) == 2:
            false_alarms, hits = self._roc(weights)
            found["auc"] = float(np.diff(false_alarms) @ (hits[1:] + hits[:-1]) / 2)
        return found

    def constant(self) -> Predictions:
        shares = np.broadcast_to(self._counts / len(self.labels), self.probabilities.shape)
        return ClassPredictions(self.labels, shares, self.names)

    def curves(self) -> dict[str, Any]:
        if len(self.names) > 2:
            return {"calibration": _binned(self.probabilities.max(axis=1), self._is_right)}
        roc = np.array(self._roc(None))
        shown = np.searchsorted(roc.sum(axis=0), np.linspace(0, 2, _ROC_POINTS))
        return {
            "calibration": _binned(self.probabilities[:, 1], self.labels),
            "roc": roc[:, np.unique(shown.clip(max=roc.shape[1] - 1))],
        }

    def classes(self) -> dict[str, np.ndarray]:
        commonest = np.sort(np.argsort(-self._counts, kind="stable")[:_MOST_CLASSES])
        return {self.names[n]: self.labels == n for n in commonest if self._counts[n]}

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.names))

    @functools.cached_property
    def _watched(self) -> int:
        """The second of two classes, or else the rarest, which clipping hurts most."""
        rarest = np.where(self._counts, self._counts, np.inf).argmin()
        return 1 if len(self.names) == 2 else int(rarest)

    @functools.cached_property
    def _is_right(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1) == self.labels

    @functools.cached_property
    def _ranks(self) -> np.ndarray:
        return np.unique(-self.probabilities[:, 1], return_inverse=True)[1]

    def _roc(self, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the false and true positive rates at each threshold. NaN without both classes."""
        size = 2 * self._ranks.max() + 4
        counts = np.bincount(2 * self._ranks + 2 + self.labels, weights, size).reshape(-1, 2)
        with np.errstate(invalid="ignore"):
            return tuple((counts.cumsum(axis=0) / counts.sum(axis=0)).T)


def predictions_for(data: FederatedData, outputs: np.ndarray) -> Predictions:
    """Takes a model's outputs on the test examples."""
    if data.classes is None:
        mean, scale = data.target_scale
        labels, values = (mean + scale * v.astype(float) for v in (data.test_labels, outputs[:, 0]))
        return ValuePredictions(labels, values)
    names = data.shareable.get("classes") or data.classes
    return ClassPredictions(data.test_labels, as_probabilities(outputs), names)


def as_probabilities(outputs: np.ndarray) -> np.ndarray:
    """A user's model may return logits or probabilities."""
    if (outputs >= 0).all() and np.allclose(outputs.sum(axis=-1), 1, atol=1e-4):
        return outputs
    return special.softmax(outputs.astype(float), axis=-1)


def two_sided(outputs: np.ndarray, are_probabilities: bool) -> np.ndarray:
    """Returns both classes' probabilities, from the one sigmoid unit for the second."""
    second = outputs if are_probabilities else special.expit(outputs.astype(float))
    return np.hstack([1 - second, second])


def _means(weights: np.ndarray | None, **values: np.ndarray) -> Scores:
    return {name: float(np.average(each, weights=weights)) for name, each in values.items()}


def _binned(predicted: np.ndarray, observed: np.ndarray) -> list[np.ndarray]:
    """Returns the means of both, over tenths of the examples in order of prediction."""
    edges = np.quantile(predicted, np.linspace(0, 1, _BINS + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    return [np.bincount(bins, each) / np.bincount(bins) for each in (predicted, observed)]
