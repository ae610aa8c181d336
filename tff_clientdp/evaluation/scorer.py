"""Scores a run's released weights, in whichever way its objective calls for."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tff_clientdp.backends.protocol import Prepared
from tff_clientdp.data.arrays import parts_of
from tff_clientdp.data.population import FederatedData
from tff_clientdp.evaluation import breakdown
from tff_clientdp.evaluation.breakdown import across_halves
from tff_clientdp.evaluation.groups import score_groups
from tff_clientdp.evaluation.scores import (
    SCORES,
    Estimate,
    Means,
    Output,
    Terms,
    as_probabilities,
    of_classes,
    of_metric_sums,
    of_values,
    score_output,
    two_sided,
)
from tff_clientdp.jsonable import as_json
from tff_clientdp.privacy.statistics import learn_cap
from tff_clientdp.privacy.sums import ExactSums, Sums

# Outputs are logits, or values in units of the labels' deviation.
_WILD_OUTPUT = 1e5
_SIGNAL_FOR_WEIGHTS = 400
# The share of the cost that any groups get.
_FOR_GROUPS = 0.6
# The shares of the rest for what the statistics didn't learn, and for all but the first output.
_FOR_CONSTANTS, _FOR_CAP, _FOR_OTHERS = 0.15, 0.03, 0.3


class Scorer:
    """The summary's own scores are those of the model's first output that has a head."""

    def __init__(self, data: FederatedData, model: Prepared) -> None:
        self._data, self._model, self._objective = data, model, model.task.objective
        self._heads = {name: head for name, head in self._objective.heads.items() if head}
        self._has_one_label = data.has_one_label and bool(self._heads)

    def has_diverged(self, weights: np.ndarray) -> bool:
        """It reads only the weights and a few public examples."""
        if not np.isfinite(weights).all():
            return True
        size = self._model.scoring.output_size(weights)
        return not (size < _WILD_OUTPUT or size < _WILD_OUTPUT * self._usual_size)

    def in_training(self, weights: np.ndarray) -> dict[str, float]:
        """For public test data alone."""
        outputs, means = self._public_constants
        return next(
            (outputs[n].exact_scores(t) for n, t in self._terms(weights, means).items()), {}
        )

    @functools.cached_property
    def before_the_end(self) -> dict[str, Any]:
        if self._data.protected or not self._heads or self._model.is_pretrained:
            return {"constant": {}}
        outputs, means = self._public_constants
        name, terms = next(iter(self._terms(None, means).items()))
        return {"constant": as_json(outputs[name].exact_scores(terms))}

    def at_the_end(self, weights: np.ndarray, sums: Sums) -> dict[str, Any]:
        """Returns keys of the summary, for all of the allowance of `sums`."""
        index, has_groups = self._data.scored.index, self._data.groups is not None
        whole = sums.allowance * (1 - _FOR_GROUPS * has_groups)
        is_known = self._has_one_label and not sums.is_exact
        share = 1.0 if is_known else 1 - _FOR_CONSTANTS * (not self._model.is_pretrained) - _FOR_CAP
        outputs, means = self._constants(sums, whole * _FOR_CONSTANTS)
        ours, theirs = self._terms(weights, means), self._terms(None, means)
        own = self._own_terms(weights, means) if self._objective.own else {}
        others = max(len(ours) - 1, 0) + len(own)
        for_others = share * (_FOR_OTHERS if ours else 1) * bool(others)
        scores: dict[str, Any] = {}
        metrics: dict[str, Any] = {}
        caps = {
            name: _cap(self._data, whole)
            if is_known
            else learn_cap(
                sums, SCORES, whole * _FOR_CAP / (len(ours) + 1), index.totals(units), whole / 8
            )
            for name, units in [
                *((n, t.units) for n, t in ours.items()),
                (None, np.ones(len(index.owners))),
            ]
        }
        for place, name in enumerate(ours):
            cost = whole * (for_others / others if place else share - for_others)
            found = score_output(
                sums, cost, index, caps[name], ours[name], theirs[name], outputs[name]
            )
            scores = scores or found
            metrics |= {
                f"{name} {score}": {"value": found[score], "constant": found["constant"].get(score)}
                for score in (found["intervals"] if place else ())
            }
        for name, pair in own.items():
            metrics[name] = self._own_metric(sums, whole * for_others / others, caps[None], pair)
        if self._has_one_label:
            scores["mean_of"] = self._class_names and self._class_names[_watched(means[""])]
        if self._has_one_label and has_groups:
            usual = float(means[""][_watched(means[""]) if self._data.classes else 0])
            found_terms = ours[""], theirs[""]
            scores["group_scores"] = self._by_group(sums, caps[""], found_terms, outputs[""], usual)
        if sums.is_exact and ours:
            name = next(iter(ours))
            scores |= self._in_detail(weights, ours[name], theirs[name], outputs[name])
        if self._model.is_pretrained:
            scores |= {"before": scores["constant"], "constant": {}, "groups": []}
        return as_json(scores | ({"metrics": metrics} if metrics else {}))

    @functools.cached_property
    def _public_constants(self) -> tuple[dict[str, Output], dict[str, np.ndarray]]:
        return self._constants(ExactSums(), np.inf)

    def _constants(
        self, sums: Sums, cost: float
    ) -> tuple[dict[str, Output], dict[str, np.ndarray]]:
        """Returns what is public of each output, and the mean of its labels or classes."""
        data, examples, means = self._data, self._data.scored, {}
        if self._model.is_pretrained:
            return {"": Output(data.outputs, 0.0, are_tokens=True, is_pretrained=True)}, {}
        for name, head in self._heads.items():
            if self._has_one_label and not sums.is_exact:
                baseline = data.baseline
                means[name] = baseline.shares if data.classes else np.array(baseline.outputs)
                continue
            labels, each = parts_of(examples.labels)[name], cost / len(self._heads)
            rows = head.label_rows(labels, self._model.scoring.widths[name])
            # Among noised sums, each client weighs the same here.
            found, noise = Means(sums, each / 8, examples.index, np.ones(len(labels)), 1).of_rows(
                each * 7 / 8, rows
            )
            # A class that the noise may hide must not look impossible.
            means[name] = found if head.kind == "values" else (found + np.hypot(found, noise)) / 2
            if self._has_one_label and head.kind == "flags":
                means[name] = np.append(1 - means[name], means[name])
        outputs = {name: self._output(name, mean) for name, mean in means.items()}
        if self._has_one_label and data.classes and not sums.is_exact:
            outputs[""] = outputs[""]._replace(known=_scores_of_constant(data))
        return outputs, means

    def _output(self, name: str, mean: np.ndarray) -> Output:
        data, kind = self._data, self._heads[name].kind
        if kind == "values":
            has_long_tail = (data.fitted or {}).get("labels", {}).get("has_long_tail", False)
            return Output(1, scale=data.target_scale, has_long_tail=has_long_tail)
        if kind == "flags" and not self._has_one_label:
            return Output(2, np.minimum(mean, 1 - mean).min())
        shares = mean / (mean.sum() or 1)
        return Output(len(mean), shares.min(), second=shares[-1], are_tokens=kind == "tokens")

    def _terms(self, weights: np.ndarray | None, means: dict[str, np.ndarray]) -> dict[str, Terms]:
        """Returns each output's. Without `weights`, they are those of the constant guess."""
        if not self._has_one_label:
            guesses = self._guesses(means) if weights is None and means else None
            metric_sums = self._model.scoring.metric_sums(weights, guesses) if self._heads else {}
            return {name: of_metric_sums(metric_sums, name) for name in self._heads}
        examples, mean = self._data.scored, means[""]
        said = examples.everywhere(mean) if weights is None else self._predicted(weights)
        if self._data.classes is None:
            return {"": of_values(examples.labels, said[:, 0])}
        return {"": of_classes(examples.labels, said, _watched(mean))}

    def _predicted(self, weights: np.ndarray) -> np.ndarray:
        """Returns each example's probabilities, or its value as the labels are scaled."""
        head, outputs = self._heads[""], self._model.scoring.outputs(weights)
        if head.kind == "values":
            return self._objective.in_target_units(outputs)
        return (
            two_sided(outputs, False) if head.kind == "flags" else as_probabilities(outputs, False)
        )

    def _guesses(self, means: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the constant guess as each output would give it."""
        widths = self._model.scoring.widths
        return {
            name: head.constant(means[name][-widths[name] :]) for name, head in self._heads.items()
        }

    def _own_terms(self, weights: np.ndarray, means: dict[str, np.ndarray]) -> dict[str, Any]:
        scoring = self._model.scoring
        ours, theirs = (
            scoring.own_scores(weights, None),
            scoring.own_scores(None, self._guesses(means)),
        )
        return {name: (ours[name], theirs[name]) for name in ours}

    def _own_metric(self, sums: Sums, cost: float, cap: float, pair: Any) -> dict[str, Any]:
        """Nothing is known of such a metric's range, so that is learnt first."""
        if sums.is_exact:
            return {"value": np.mean(pair[0]), "constant": np.mean(pair[1])}
        index = self._data.scored.index
        found: dict[str, Any] = {}
        means = Means(sums, cost * 0.1, index, np.ones(len(index.owners)), cap)
        for key, values in zip(("value", "constant"), pair, strict=True):
            bound = means.bound(cost * 0.15, values, guess=1, octaves_around=20)[0]
            value, low, high = means.of(cost * 0.3, values, -bound, bound).interval()
            found[key] = value if high - low < 2 * abs(value) else None
            found |= {"interval": [low, high]} if key == "value" and found[key] else {}
        return found

    def _by_group(
        self, sums: Sums, cap: float, terms: tuple[Terms, Terms], output: Output, usual: float
    ) -> list[dict[str, Any]]:
        data: Any = self._data
        groups = (data.groups if data.protected else data.test_groups)[data.scored.rows]
        asked = sums, sums.allowance * _FOR_GROUPS, data.scored.index, cap, groups
        found = score_groups(*asked, data.fitted["groups"], terms, output, usual)
        return [{"by": data.fitted["options"]["group"], **entry} for entry in found]

    def _in_detail(self, weights: np.ndarray, ours: Terms, theirs: Terms, output: Output) -> dict:
        data, examples = self._data, self._data.scored
        has_clients = data.test_owners is not None or data.protected is not None
        groups = breakdown.by_class(examples.labels, self._class_names) if data.classes else []
        groups += breakdown.by_client(ours, examples.index) if has_clients else []
        found: dict[str, Any] = {
            "test_examples": len(examples.labels),
            "test_clients": len(examples.index) if has_clients else None,
            "groups": breakdown.scores_by_group(groups, ours, theirs, output.exact_scores),
            "curves": {},
        }
        if data.vocabulary and not self._model.is_pretrained:
            texts = examples.features[examples.rows], examples.labels, examples.index.owners
            found["ngrams"] = across_halves(*texts, len(data.vocabulary))
        if self._has_one_label and len(examples.labels) and np.isfinite(ours.losses).all():
            said, (mean, scale) = self._predicted(weights), data.target_scale
            found["curves"] = (
                breakdown.curves_of_classes(examples.labels, said)
                if data.classes
                else breakdown.curves_of_values(
                    mean + scale * examples.labels.astype(float), mean + scale * said[:, 0]
                )
            )
        return found

    @property
    def _class_names(self) -> Any:
        """Those that may be shared."""
        return self._data.shareable.get("classes") or self._data.classes

    @functools.cached_property
    def _usual_size(self) -> float:
        """Unscaled features or labels make large outputs from the start."""
        sizes = [np.abs(labels).mean() for labels in parts_of(self._data.test_labels).values()]
        return max(self._model.scoring.output_size(self._model.first_weights), *sizes)


def _cap(data: FederatedData, cost: float) -> float:
    """The heavier the noise, the nearer the cap is to a usual client's size, for more signal."""
    assert data.statistics and data.protected
    baseline, clients = data.baseline, data.statistics.clients
    signal = clients * data.protected.test_fraction * math.sqrt(cost)
    usual = baseline.cap * baseline.weight / clients
    return min(max(usual * max(signal / _SIGNAL_FOR_WEIGHTS, 1), 1), baseline.cap)


def _scores_of_constant(data: FederatedData) -> dict[str, Estimate]:
    """They follow from the classes' shares among all clients, and so cost nothing more."""
    assert data.statistics
    shares, error = data.baseline.shares, data.baseline.standard_error
    # Clients of unequal weights are worth fewer than their number, but more than their weight.
    clients = math.sqrt(data.statistics.clients * data.baseline.weight)

    def mean_of(values: np.ndarray) -> Estimate:
        squares = np.square(values - (mean := float(shares @ values)))
        return Estimate(mean, float(shares @ squares) / clients, error**2 * float(squares.sum()))

    classes = np.arange(len(shares))
    return {
        "log_loss": mean_of(-np.log(shares)),
        "accuracy": mean_of(1.0 * (classes == shares.argmax())),
        "mean_label": mean_of(1.0 * (classes == _watched(shares))),
    }


def _watched(shares: np.ndarray) -> int:
    """Returns the second of two classes, or else the rarest, which clipping hurts most."""
    return 1 if len(shares) == 2 else int(np.where(shares > 0, shares, np.inf).argmin())


# A model's mean prediction may be off by this share of the mean label before it counts as biased.
_MOST_BIAS = 0.15


def verdict(summary: Mapping[str, Any]) -> str | None:
    """Returns the trouble with a finished or diverged run and the likely remedy, if it has any."""
    is_clipped, is_noised = summary["clip_norm"] is not None, summary["update_noise_multiplier"] > 0
    if summary["diverged"]:
        noise = ", lower the noise or fix the clip norm" if is_noised else ""
        return (
            f"Training diverged in round {summary['rounds']:,}, and was stopped. Lower "
            f"--client-learning-rate, --server-learning-rate or --server-momentum{noise}."
        )
    baseline = "the model before training" if "before" in summary else "a constant guess"
    if summary.get("learnt_nothing", False) is None:
        return (
            f"The noised scores can't tell whether the model beats {baseline}. More clients, "
            "a larger --epsilon or a larger --test-fraction would narrow their intervals."
        )
    if not summary.get("learnt_nothing"):
        return None
    if is_clipped and _is_biased(summary):
        remedy = (
            "Its mean prediction is off, as when clipping cuts the clients with rare outcomes or "
            "large values. Raise --clip-norm or --target-quantile."
        )
    elif is_noised:
        remedy = (
            "The noise may drown the signal: use more clients, a larger --epsilon, or fewer "
            "features or weights. A run with --clipping none shows whether there is any."
        )
    else:
        remedy = (
            "The features may say little of new clients' labels, or the test data may be too "
            "small to tell. Try other features, more test data or another learning rate."
        )
    return f"The model learnt nothing: it is not clearly better than {baseline}. {remedy}"


def _is_biased(summary: Mapping[str, Any]) -> bool:
    if None in (summary.get("mean_label"), summary.get("mean_prediction")):
        return False
    low, high = summary["intervals"]["mean_label"]
    predicted, observed = summary["mean_prediction"], summary["mean_label"]
    is_far = abs(predicted - observed) > _MOST_BIAS * abs(observed)
    return is_far and not low <= predicted <= high
