"""Scores a run's released weights, in whichever way its objective calls for."""

import functools
import math
from typing import Any

import numpy as np

from tff_clientdp.data.fields import parts_of
from tff_clientdp.data.population import FederatedData
from tff_clientdp.learning.preparation import PreparedModel
from tff_clientdp.runs.scoring import ngrams
from tff_clientdp.runs.scoring.appraisal import appraise, as_json
from tff_clientdp.runs.scoring.predictions import Predictions, predictions_for, two_sided
from tff_clientdp.runs.scoring.tallies import Tallies

# Outputs are logits, or values in units of the test labels' deviation.
_WILD_OUTPUT = 1e5


class Scorer:
    """The summary's own scores are those of the model's first output that has a head."""

    def __init__(self, data: FederatedData, model: PreparedModel) -> None:
        self._data, self._model, self._objective = data, model, model.task.objective
        self._heads = {name: head for name, head in self._objective.heads.items() if head}

    def in_training(self, weights: np.ndarray) -> dict[str, float]:
        if not np.isfinite(weights).all():
            return {"diverged": 1}
        size, predictions = self._predict(weights)
        if not (size < _WILD_OUTPUT or size < _WILD_OUTPUT * self._usual_size):
            return {"diverged": 1}
        return predictions[0].scores() if predictions else {}

    @functools.cached_property
    def before_the_end(self) -> dict[str, Any]:
        predictions = self._predict(self._model.first_weights)[1]
        return {"constant": as_json(predictions[0].constant().scores()) if predictions else {}}

    def at_the_end(self, weights: np.ndarray) -> dict[str, Any]:
        data, predictions = self._data, self._predict(weights)[1]
        scores = appraise(predictions[0], data.test_owners) if predictions else {}
        others = {
            f"{output} {name}": {"value": value, "constant": each.constant().scores()[name]}
            for output, each in list(zip(self._heads, predictions, strict=True))[1:]
            for name, value in each.scores().items()
        }
        if self._objective.own:
            ours, constant = map(self._model.own_scores, (weights, None))
            others |= {name: {"value": ours[name], "constant": constant[name]} for name in ours}
        if data.vocabulary:
            owners = (
                np.arange(len(data.test_labels)) if data.test_owners is None else data.test_owners
            )
            scores["ngrams"] = ngrams.across_halves(
                data.test_features[:], data.test_labels, owners, len(data.vocabulary)
            )
        return scores | ({"metrics": as_json(others)} if others else {})

    def _predict(self, weights: np.ndarray) -> tuple[float, list[Predictions]]:
        """Returns the outputs' mean size, and the predictions of each head."""
        if not (self._data.has_one_label and self._heads):
            sums = self._model.test_tallies(weights)
            return float(sums["size"].mean(dtype=float)), [
                Tallies(sums, self._baseline, name, head.kind == "tokens")
                for name, head in self._heads.items()
            ]
        (head,), outputs = self._heads.values(), self._model.test_outputs(weights)
        if self._objective.own:
            outputs = (outputs - self._data.target_scale[0]) / self._data.target_scale[1]
        if not math.isfinite(size := float(np.abs(outputs).mean(dtype=float))):
            return size, []
        outputs = two_sided(outputs, head.has_probabilities) if head.kind == "flags" else outputs
        return size, [predictions_for(self._data, outputs)]

    @functools.cached_property
    def _baseline(self) -> dict[str, np.ndarray]:
        return self._model.test_tallies(None)

    @functools.cached_property
    def _usual_size(self) -> float:
        """Unscaled features or labels make large outputs from the start."""
        sizes = [np.abs(labels).mean() for labels in parts_of(self._data.test_labels).values()]
        return max(self._predict(self._model.first_weights)[0], *sizes)
