"""Mends the bias and the scale that clipping and noise left, by one noised step for each."""

import numpy as np

from tff_clientdp.data.sealed import Unsealed, not_private
from tff_clientdp.learning.algorithm import State
from tff_clientdp.privacy.curator import Curator
from tff_clientdp.runs.everyone.books import TUNING, Books
from tff_clientdp.runs.everyone.cases import Cases
from tff_clientdp.runs.everyone.histograms import bound_for, octaves
from tff_clientdp.runs.identity import Identity
from tff_clientdp.runs.tuning import Course, averaged

# What is believed before the noised step: the bias is in deviations of the label.
_BIAS_DOUBT, _USUAL_SCALE, _SCALE_DOUBT = 0.1, 0.8, 0.5
_MOST_SCALE, _FEW_CLIENTS = 1.5, 30


class PrivateTuning:
    """It stands in for `Tuning`, and tunes once, after the last round."""

    def __init__(self, data: Unsealed, identity: Identity, books: Books) -> None:
        self._data, self._identity, self._books = data, identity, books
        self._baseline, self._cost = books.baseline, books.ledger.cost_of(TUNING)
        self._bias = np.array(self._baseline.outputs)
        self._constant = np.pad(self._bias, (data.features.shape[1] * len(self._bias), 0))
        self.facts: list[str] = []

    def first_weights(self, drawn: np.ndarray) -> np.ndarray:
        return self._constant.astype(np.float32) if self._cost else drawn

    def follow(self, course: Course, before: State, after: State) -> tuple[Course, State]:
        course = averaged(course, after, self._identity.settings.averaging)
        if self._cost and after.mechanism.rounds_done == self._identity.plan.rounds:
            with not_private():
                self._books.tuned = self._tune(course.average)
        return course, after

    def model_weights(self, course: Course, state: State) -> np.ndarray:
        if self._books.tuned is None:
            return course.average
        scale, *shift = self._books.tuned
        learnt = course.average + np.pad(shift, (len(self._constant) - len(shift), 0))
        return (self._constant + scale * (learnt - self._constant)).astype(np.float32)

    def _tune(self, weights: np.ndarray) -> list[float]:
        curator, cases = Curator(self._identity.secret, "tuning", self._cost), Cases(self._data)
        outputs, shift, cost = cases.outputs(weights), np.zeros(cases.width), self._cost
        if self._identity.settings.test_tuning == "bias-and-scale":
            shift, cost = self._shift(curator, cost * 0.4, cases, outputs), cost * 0.6
        return [self._scale(curator, cost, cases, outputs + shift), *shift.tolist()]

    def _shift(
        self, curator: Curator, cost: float, cases: Cases, outputs: np.ndarray
    ) -> np.ndarray:
        baseline = self._baseline
        parts = cases.holdings.means(cases.errors(outputs), baseline.cap)
        sums, deviation = curator.total(TUNING, cost, parts, baseline.bound)
        spread = baseline.shares * (1 - baseline.shares) if cases.width > 1 else 1
        doubt = _BIAS_DOUBT**2 * spread + baseline.doubt**2
        gap = sums / baseline.weight * doubt / (doubt + (deviation / baseline.weight) ** 2)
        return -gap if cases.width == 1 else -np.log1p((gap / baseline.shares).clip(-0.7, 2))

    def _scale(self, curator: Curator, cost: float, cases: Cases, outputs: np.ndarray) -> float:
        """Finds where the loss's slope along the line crosses 0, from the slopes at its ends."""
        ends = map(cases.errors, (cases.everywhere(self._bias), outputs))
        first, last = (np.sum(errors * (outputs - self._bias), axis=1) for errors in ends)
        parts = cases.holdings.means(np.column_stack([last, last - first]), self._baseline.cap)
        sizes = octaves(curator, TUNING, cost / 4, np.linalg.norm(parts, axis=1), 1 / 16, reach=8)
        bound = bound_for(sizes, cost * 3 / 4)
        (slope, rise), deviation = curator.total(TUNING, cost * 3 / 4, parts, bound)
        rise, prior = max(rise, 0), (deviation / _SCALE_DOUBT) ** 2
        scale = (rise * (rise - slope) + prior * _USUAL_SCALE) / (rise**2 + prior)
        return float(np.clip(scale, 0, _MOST_SCALE)) * self._caution()

    def _caution(self) -> float:
        """The slopes come from the clients who trained, so few of them flatter the model."""
        if len(shares := self._baseline.shares) == 1:
            return 1.0
        telling = self._baseline.weight * min(2 * float(1 - shares @ shares), 1)
        return telling**2 / (telling**2 + _FEW_CLIENTS**2)
