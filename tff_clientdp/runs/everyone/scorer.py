"""Scores a run on its held-out clients, who are protected like the others."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_clientdp.data.sealed import Unsealed, not_private
from tff_clientdp.privacy.curator import Curator
from tff_clientdp.runs.everyone import curves
from tff_clientdp.runs.everyone.books import SCORES, Books
from tff_clientdp.runs.everyone.cases import Cases, probabilities
from tff_clientdp.runs.everyone.estimates import Estimate, Means
from tff_clientdp.runs.identity import Identity
from tff_clientdp.runs.scoring.appraisal import as_json

# The share of the scores' cost for all scored rounds but the last.
_FOR_CURVE = 0.2
_WILD_WEIGHT = 1e5

Estimates = dict[str, Estimate]


class PrivateScorer:
    """It stands in for `Scorer`. Each round that is scored has its own part of the cost."""

    def __init__(
        self, data: Unsealed, identity: Identity, books: Books, rounds_done: Callable[[], int]
    ) -> None:
        self._data, self._identity, self._books = data, identity, books
        self._cases, self._rounds_done = Cases(data, held_out=True), rounds_done
        self._constant = self._cases.everywhere(np.array(books.baseline.outputs))
        self.before_the_end: dict[str, Any] = {"constant": {}}

    def in_training(self, weights: np.ndarray) -> dict[str, float]:
        if not np.abs(weights).max() < _WILD_WEIGHT:
            return {"diverged": 1}
        settings, rounds = self._identity.settings, self._identity.plan.rounds
        points, done = (rounds - 1) // (settings.eval_every or rounds), self._rounds_done()
        share = _FOR_CURVE / points if done < rounds else 1 - _FOR_CURVE * bool(points)
        cost = share * self._books.ledger.cost_of(SCORES)
        curator = Curator(self._identity.secret, f"scores {done}", cost)
        with not_private():
            means = Means(curator, self._cases.holdings, self._books.baseline.cap)
            outputs = self._cases.outputs(weights, tuple(settings.hidden or ()))
            found, bound = self._headline(means, 1 if done < rounds else 0.3, outputs)
            if done == rounds:
                self._books.scores = as_json(self._appraise(means, outputs, found, bound))
        return {
            name + end: value
            for name, each in self._in_own_units(found).items()
            for end, value in zip(("", "_low", "_high"), each, strict=True)
        }

    def at_the_end(self, weights: np.ndarray) -> dict[str, Any]:
        """Returns what the last round released. Asking again costs nothing."""
        return dict(self._books.scores or {})

    def _headline(self, means: Means, share: float, outputs: np.ndarray) -> tuple[Estimates, float]:
        """Returns the scores of any round, and the most that a client's loss counts as."""
        losses = self._cases.losses(outputs)
        if not self._data.classes:
            bound = means.reach(0.4 * share, losses, guess=2)
            return {"loss": means.of(0.6 * share, losses, 0, bound)}, bound
        # A little more than the constant loses on the rarest class.
        bound = 0.7 - min(self._books.baseline.outputs)
        loss = means.of(0.7 * share, losses, 0, bound)
        return {"loss": loss, "accuracy": means.of(0.3 * share, self._hits(outputs), 0, 1)}, bound

    def _appraise(
        self, means: Means, outputs: np.ndarray, found: Estimates, bound: float
    ) -> dict[str, Any]:
        # A client's two losses move together, so their difference has a far narrower interval.
        gains = self._cases.losses(self._constant) - self._cases.losses(outputs)
        reach = means.reach(0.08, gains, guess=0.5)
        reach = min(reach, bound) if self._data.classes else reach
        gain = means.of(0.22, gains, -reach, reach)
        constant = {"loss": Estimate(*np.add(found["loss"], gain).clip(0))}
        if self._data.classes:
            constant["accuracy"] = means.of(0.05, self._hits(self._constant), 0, 1)
            more, extras = self._of_classes(means, outputs)
        else:
            more, extras = self._of_values(means, outputs, bound)
        scores, baseline = self._in_own_units(found | more), self._in_own_units(constant)
        level = {"mean_prediction": scores["mean_label"].value}
        level |= {"auc": 0.5} if "auc" in scores else {}
        extras["curves"] = {name: each for name, each in extras["curves"].items() if each.size}
        return extras | {
            **{name: each.value for name, each in scores.items()},
            "intervals": {name: [each.low, each.high] for name, each in scores.items()},
            "constant": {name: each.value for name, each in baseline.items()} | level,
            "constant_intervals": {name: [each.low, each.high] for name, each in baseline.items()},
            "gain": [end * self._data.target_scale[1] ** 2 for end in gain],
            "learnt_nothing": not gain.low > 0,
            "scores_note": self._note(bound),
        }

    def _of_classes(self, means: Means, outputs: np.ndarray) -> tuple[Estimates, dict[str, Any]]:
        shares, chances = self._books.baseline.shares, probabilities(outputs)
        watched = 1 if len(shares) == 2 else int(shares.argmin())
        happened = self._cases.labels == watched
        found = {
            "mean_prediction": means.of(0.04, chances[:, watched], 0, 1),
            "mean_label": means.of(0.06, happened * 1.0, 0, 1),
        }
        if len(shares) == 2:
            drawn, found["auc"] = curves.of_chances(means, 0.25, chances[:, 1], happened, shares[1])
        else:
            right = self._hits(outputs) > 0
            drawn = curves.of_chances(means, 0.25, chances.max(axis=1), right, shares.max())[0]
            del drawn["roc"]
        return found, {"curves": drawn, "mean_of": (self._data.classes or ())[watched]}

    def _of_values(
        self, means: Means, outputs: np.ndarray, bound: float
    ) -> tuple[Estimates, dict[str, Any]]:
        (centre,), (mean, scale) = self._books.baseline.outputs, self._data.target_scale
        values, labels, reach = outputs[:, 0], self._cases.labels, max(math.sqrt(bound), 2.5)
        found = {
            "mean_prediction": means.of(0.05, values, centre - reach, centre + reach),
            "mean_label": means.of(0.1, labels, centre - reach, centre + reach),
        }
        drawn = curves.of_values(means, 0.25, values, labels, centre)
        drawn["calibration"] = mean + scale * drawn["calibration"]
        drawn["residuals"][0] *= scale
        return found, {"curves": drawn, "mean_of": None}

    def _hits(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs.argmax(axis=1) == self._cases.labels) * 1.0

    def _in_own_units(self, found: Estimates) -> Estimates:
        (mean, scale), others = self._data.target_scale, dict(found)
        loss = others.pop("loss")
        if self._data.classes:
            return {"log_loss": loss} | others
        scaled = {name: Estimate(*mean + scale * np.array(each)) for name, each in others.items()}
        return {"rmse": Estimate(*scale * np.sqrt(loss))} | scaled

    def _note(self, bound: float) -> str:
        most = bound if self._data.classes else self._data.target_scale[1] * bound**0.5
        return (
            "Noised, from the held-out clients. In brackets are 95% intervals that include the "
            f"noise. A client weighs as at most {self._books.baseline.cap:.3g} rows, and its "
            f"{'log loss' if self._data.classes else 'RMSE'} counts as at most {most:.3g}, so a "
            "longer tail is understated."
        )
