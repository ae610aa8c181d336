"""Turns predictions into scores, each beside the constant's.

Each has a 95% interval, for both the sampling of clients and any noise.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from tff_clientdp.privacy.statistics import ClientIndex, bins_of, bound_for, octaves
from tff_clientdp.privacy.sums import Sums

SCORES = "the scores"
_NORMAL_95 = 1.96
# The share of a mean's cost that pays for its variance, and for counting the clients that it cut.
_FOR_VARIANCE, _CUT_WEIGHT = 0.15, 0.5
# The square of a normal error has its ninth decile at 5.9 medians, and seldom passes 3 of those.
_LONG_TAIL, _PAST_DECILE = 12, 3
_RANK_BINS = 14


class Estimate(NamedTuple):
    """A mean, and the variances of its sampling and of its noise.

    Attributes:
        is_capped: Whether clipping clearly changed it, so that it isn't the mean that was meant.
    """

    value: float
    sampling: float
    noise: float
    is_capped: bool = False

    def interval(self, low: float = -math.inf, high: float = math.inf) -> list[float]:
        """Returns the value and the ends of its 95% interval, within what is possible."""
        margin = _NORMAL_95 * math.sqrt(self.sampling + self.noise)
        return np.clip([self.value, self.value - margin, self.value + margin], low, high).tolist()

    def plus(self, other: Estimate) -> Estimate:
        value, sampling, noise, capped = np.add(self, other).tolist()
        return Estimate(value, sampling, noise, bool(capped))


class Means:
    """Means over units: examples, tokens, or the examples of one class.

    A client weighs its units over `cap`, but at most 1. Making one pays `cost` for all the weight.

    Args:
        units: How many each example has.
    """

    def __init__(
        self, sums: Sums, cost: float, index: ClientIndex, units: np.ndarray, cap: float
    ) -> None:
        self._sums, self._index, self._units = sums, index, index.totals(units)
        cap = self._units.max(initial=1) if sums.is_exact else cap
        self._divisors = np.maximum(self._units, cap)
        self._weights = self._units / self._divisors
        found = sums.total(SCORES, cost, self._weights[:, None])
        self._weight_noise = found.deviation
        self.weight = float(max(found.values[0], found.deviation, 1e-300))

    def of(self, cost: float, values: np.ndarray, low: float, high: float) -> Estimate:
        """Takes each example's sum over its units. A client's own mean should lie in the range."""
        middle, half = (low + high) / 2, (high - low) / 2
        own = np.nan_to_num(self._own(values), nan=high)
        parts = (own - middle * self._weights)[:, None]
        total, deviation = self._sums.total(SCORES, (1 - _FOR_VARIANCE) * cost, parts, half)
        offset = total[0] / self.weight
        farthest = half + min(abs(offset), half)
        squares = np.minimum(np.abs(parts[:, 0] - offset * self._weights), 1e100) ** 2 / farthest**2
        if not self._sums.is_exact:
            squares = np.minimum(squares, 1)
        parts = np.column_stack([squares, _CUT_WEIGHT * (np.abs(parts) > half * (1 + 1e-9))])
        bound = math.hypot(1, _CUT_WEIGHT)
        (spread, cut), error = self._sums.total(SCORES, _FOR_VARIANCE * cost, parts, bound)
        noise = deviation**2 + (offset * self._weight_noise) ** 2
        return Estimate(
            middle + offset,
            max(spread, error / 2) * farthest**2 / self.weight**2,
            # A ratio is no longer near normal once its denominator is in doubt.
            noise / self.weight**2 if self.weight > 4 * self._weight_noise else math.inf,
            bool(error and cut > 3 * error and cut > 0.01 * _CUT_WEIGHT * self.weight),
        )

    def of_rows(self, cost: float, rows: sparse.csr_matrix) -> tuple[np.ndarray, float]:
        """Returns the mean of a vector for each example, of any size, and its noise's deviation."""
        parts = sparse.csr_matrix(self._index.means(rows).multiply(self._weights[:, None]))
        norms = np.sqrt(parts.power(2) @ np.ones(parts.shape[1]))
        bound = 2 * bound_for(octaves(self._sums, SCORES, cost / 4, norms, 1, 12), cost)
        total, deviation = self._sums.total(SCORES, cost * 3 / 4, parts, bound)
        return total / self.weight, deviation / self.weight

    def bound(
        self, cost: float, values: np.ndarray, guess: float, octaves_around: int = 7
    ) -> tuple[float, bool]:
        """Returns a size that few clients' own means pass, and whether those have a long tail."""
        sizes = np.abs(self._own(values) / np.maximum(self._weights, 1e-300))[self._units > 0]
        spread = octaves(self._sums, SCORES, cost, np.nan_to_num(sizes), guess, octaves_around)
        median, decile = 2 ** spread.quantile(np.array([0.5, 0.9]))
        is_long = bool(decile > _LONG_TAIL * median and not self._sums.is_exact)
        return max(_PAST_DECILE * decile, bound_for(spread, cost)), is_long

    def ranks(self, cost: float, scores: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns, for each score, the share of these units with a lower one, and its noise.

        The scores should be log odds around 0. Ties count half.
        """
        if self._sums.is_exact:
            distinct, codes = np.unique(scores, return_inverse=True)
            masses = np.bincount(codes, units, len(distinct))
            return (np.cumsum(masses) - masses / 2)[codes] / max(masses.sum(), 1e-300), 0.0
        sizes = np.abs(self._index.means(scores))
        scale = 2 ** octaves(self._sums, SCORES, cost / 4, sizes, 0.25, span=5).quantile(0.5)
        bent, edges = np.arcsinh(scores / scale), np.linspace(-2.1, 2.1, _RANK_BINS + 1)
        flags = np.eye(_RANK_BINS)[bins_of(bent, edges)] * units[:, None]
        parts = self._index.means(flags) * (self._index.sizes / self._divisors)[:, None]
        masses, deviation = self._sums.total(SCORES, cost * 3 / 4, parts)
        # The weight is known better than the sum of the bins, whose error is shared out.
        below = np.cumsum([0, *masses + (self.weight - masses.sum()) / _RANK_BINS]) / self.weight
        shares = np.maximum.accumulate(below.clip(0, 1))
        # The outer bins have no end, so a score far out nears 0 or 1.
        edges[[0, -1]] *= 1.4
        return np.interp(bent, edges, shares), _RANK_BINS / 12 * (deviation / self.weight) ** 2

    def _own(self, values: np.ndarray) -> np.ndarray:
        """Returns each client's mean, times its weight."""
        return self._index.totals(values) / self._divisors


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


def of_metric_sums(metric_sums: dict[str, np.ndarray], output: str) -> Terms:
    start = f"{output}/"
    own = {
        k.removeprefix(start): v.astype(float)
        for k, v in metric_sums.items()
        if k.startswith(start)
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
    if are_probabilities:
        return np.hstack([1 - outputs, outputs])
    return special.expit(np.hstack([-outputs, outputs]).astype(float))


# How the cost is shared among the figures that an output has.
_SHARES = {"weight": 4, "loss": 16, "gain": 22, "accuracy": 7, "constant accuracy": 3}
_SHARES |= {"mean_prediction": 3, "mean_label": 3, "bound": 12, "auc": 55}
# A wider interval says nothing of a share. Nor does one of a loss whose ends differ by this factor.
_WIDEST_SHARE, _WIDEST_LOSS = 0.4, 4
# A smaller share of the constant's loss is no gain, however sure it is.
_LEAST_GAIN = 1e-3


class Output(NamedTuple):
    """What is public about one of a model's outputs.

    Attributes:
        width: The number of classes, or 1 for values.
        rarest: The share of the rarest class, and `second` that of the second of two.
        known: The constant guess's scores, where the statistics of all clients give them.
        scale: The mean and the deviation that the values were scaled by.
        has_long_tail: Whether the values are known to have one, which clipping would cut.
        is_pretrained: Whether the baseline is so close that the size of the gains must be learnt.
    """

    width: int
    rarest: float = 0.5
    second: float = 0.5
    scale: tuple[float, float] = (0.0, 1.0)
    has_long_tail: bool = False
    are_tokens: bool = False
    known: dict[str, Estimate] | None = None
    is_pretrained: bool = False

    def in_own_units(self, name: str, values: Any) -> dict[str, Any]:
        """Returns the scores that follow from means of the terms called `name`."""
        values, (mean, scale) = np.asarray(values, float), self.scale
        if name == "squared_error":
            return {"rmse": scale * np.sqrt(values)}
        if name == "log_loss" and self.are_tokens:
            return {name: values, "perplexity": np.exp(np.minimum(values, 700))}
        return {name: mean + scale * values if name.startswith("mean_") else values}

    def exact_scores(
        self, terms: Terms, rows: np.ndarray | slice = slice(None)
    ) -> dict[str, float]:
        """For public data alone."""
        units = terms.units[rows].sum() or math.nan
        return {
            score: float(value)
            for name, sums in terms.sums.items()
            for score, value in self.in_own_units(name, sums[rows].sum(dtype=float) / units).items()
        }


def score_output(
    sums: Sums,
    cost: float,
    index: ClientIndex,
    cap: float,
    model: Terms,
    constant: Terms,
    output: Output,
) -> dict[str, Any]:
    """Returns keys of the summary. A noised figure whose interval says nothing is None.

    A loss that clipping has clearly cut is named `capped_rmse` or `capped_log_loss`.
    """
    has_auc = output.width == 2 and "mean_label" in model.sums
    wanted = {"weight", "loss", "gain", *model.sums}
    wanted |= {"constant accuracy"} if "accuracy" in model.sums else {"bound"}
    wanted |= {"bound"} if output.is_pretrained else set()
    if known := output.known or {}:
        wanted -= {"loss", "constant accuracy", "mean_label"}
    shares = {n: share for n, share in _SHARES.items() if n in wanted or (n == "auc" and has_auc)}
    costs = {name: cost * share / sum(shares.values()) for name, share in shares.items()}
    means = Means(sums, costs["weight"], index, model.units, cap)
    loss, gain, most = _losses(means, costs, model, constant, output)
    ours, theirs = (
        {model.loss_name: loss},
        {model.loss_name: known.get("log_loss") or loss.plus(gain)},
    )
    if "accuracy" in model.sums:
        ours["accuracy"] = means.of(costs["accuracy"], model.sums["accuracy"], 0, 1)
        theirs["accuracy"] = known.get("accuracy") or means.of(
            costs["constant accuracy"], constant.sums["accuracy"], 0, 1
        )
    if "mean_label" in model.sums and not (output.width == 1 and loss.is_capped):
        ends = (0, 1) if output.width > 1 else (-3, 3)
        for name in ("mean_prediction", "mean_label"):
            ours[name] = known.get(name) or means.of(costs[name], model.sums[name], *ends)
        theirs["mean_prediction"] = theirs["mean_label"] = ours["mean_label"]
    if has_auc:
        ours["auc"] = _auc(sums, costs["auc"], index, cap, model, output.second)
        theirs["auc"] = Estimate(0.5, 0.0, 0.0)
    (found, intervals), (level, ranges) = (shown(each, output, sums) for each in (ours, theirs))
    scores = found | {"intervals": intervals, "constant": level}
    scores["learnt_nothing"] = _learnt_nothing(gain, ours, theirs, sums.is_exact)
    if sums.is_exact:
        return scores
    ranges.pop("auc", None)
    what = "log loss" if output.width > 1 else "RMSE"
    most = most if output.width > 1 else output.scale[1] * math.sqrt(most)
    note = (
        "Noised, from the held-out clients. In brackets are 95% intervals that include the noise, "
        f"and a figure whose interval says nothing is left out. Each client counts for at most "
        f"{cap:.3g} {'tokens' if output.are_tokens else 'examples'}, and its {what} is capped at "
        f"{most:.3g}."
    )
    gains = [output.scale[1] ** 2 * end for end in gain.interval()]
    return scores | {"constant_intervals": ranges, "gain": gains, "scores_note": note}


def _losses(
    means: Means, costs: dict[str, float], model: Terms, constant: Terms, output: Output
) -> tuple[Estimate, Estimate, float]:
    """Returns the loss, the constant's less that, and the most that a client's loss counts as.

    A client's two losses move together, so their difference has a far narrower interval.
    """
    gains, is_long = constant.losses - model.losses, False
    if output.known:
        # No gain is above the constant's loss on the rarest class, and few are far below 0.
        least = 2 + math.log(output.width)
        high = max(least - 1, min(-math.log(output.rarest), least + 2))
        gain = means.of(costs["gain"], gains, -least, high)
        most = least - math.log(output.rarest)
        return output.known["log_loss"].plus(gain._replace(value=-gain.value)), gain, most
    if "bound" in costs:
        most, is_long = means.bound(costs["bound"] * 0.6, model.losses, guess=0.5)
        bound = means.bound(costs["bound"] * 0.4, gains, guess=0.5)[0]
    else:
        # A calibrated model's loss passes b with a chance of about e^-b, which the noise hides.
        signal = min(means.weight * math.sqrt(costs["loss"]), 1e6)
        most = max(3 - math.log(max(output.rarest, 0.05 / output.width)), math.log(signal))
        bound = 1.3 + math.log(max(output.width, 2))
    loss = means.of(costs["loss"], model.losses, 0, most)
    is_capped = loss.is_capped or is_long or (output.has_long_tail and loss.noise > 0)
    return loss._replace(is_capped=is_capped), means.of(costs["gain"], gains, -bound, bound), most


def _auc(
    sums: Sums, cost: float, index: ClientIndex, cap: float, model: Terms, share: float
) -> Estimate:
    """Returns the mean rank of the rarer class's examples among the commoner class's.

    Only the rare clients' ranks need much of the cost, and a rank has a narrow range.
    """
    chances = np.nan_to_num(model.sums["mean_prediction"]).astype(float)
    odds = special.logit(chances.clip(1e-15, 1 - 1e-15))
    usual = special.logit(min(max(share, 1e-15), 1 - 1e-15))
    is_second = model.sums["mean_label"]
    rare, scores = (is_second, odds - usual) if share <= 0.5 else (1 - is_second, usual - odds)
    share = max(min(share, 1 - share), 1e-9)
    common = Means(sums, cost * 0.03, index, 1 - rare, cap)
    ranks, noise = common.ranks(cost * 0.22, scores, 1 - rare)
    among = Means(sums, cost * 0.15, index, rare, max(2 * share * cap, 1))
    found = among.of(cost * 0.6, rare * ranks, 0, 1)
    if min(among.weight, common.weight) < 1e-100:
        return Estimate(math.nan, 0.0, 0.0)
    # The commoner class is a sample too.
    return Estimate(found.value, found.sampling / (1 - share), found.noise + noise)


def shown(
    estimates: dict[str, Estimate], output: Output, sums: Sums
) -> tuple[dict[str, float | None], dict[str, list[float]]]:
    values: dict[str, float | None] = {}
    intervals = {}
    for name, estimate in estimates.items():
        is_loss = name in ("log_loss", "squared_error")
        is_value = name.startswith("mean_") and output.width == 1
        ends = estimate.interval(
            -math.inf if is_value else 0, math.inf if is_loss or is_value else 1
        )
        bound = estimate.interval()[2] - estimate.value
        if is_loss:
            says_nothing = not ends[2] < _WIDEST_LOSS * ends[1]
        else:
            says_nothing = not 2 * bound < _WIDEST_SHARE * (2.5 if is_value else 1)
        for score, (value, *interval) in output.in_own_units(name, ends).items():
            values[score] = None
            if sums.is_exact or not (says_nothing or (estimate.is_capped and not is_loss)):
                score = f"capped_{score}" if estimate.is_capped else score
                values[score], intervals[score] = float(value), list(map(float, interval))
    return values, intervals


def _learnt_nothing(
    gain: Estimate, ours: dict[str, Estimate], theirs: dict[str, Estimate], is_exact: bool
) -> bool | None:
    """Returns None where noised scores can't tell."""
    constant_loss = next(iter(theirs.values())).value
    _, low, high = np.subtract(gain.interval(), _LEAST_GAIN * constant_loss)
    # An overconfident model can be right far more often, and still have the larger loss.
    others = ("accuracy",) if is_exact else ("accuracy", "auc")
    if low > 0 or any(ours[n].interval()[1] > theirs[n].interval()[2] for n in others if n in ours):
        return False
    return True if is_exact or high < 0 else None
