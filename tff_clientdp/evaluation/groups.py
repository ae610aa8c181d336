"""Scores and calibration for each group, from sums over the clients.

One client's rows may lie in several groups, so its parts for all groups are cut as one vector.
All the groups then cost what one would.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from tff_clientdp.evaluation.scores import SCORES, Estimate, Means, Output, Terms, shown
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import Sums

OTHERS, MISSING = "(all others)", "(missing)"
# The shares of the cost for the groups' weights and the loss's bound, and of each mean's variance.
_FOR_WEIGHTS, _FOR_BOUND, _FOR_VARIANCE = 0.15, 0.08, 0.12
# Where the rarer of two classes has less than this share, accuracy says little.
_LOPSIDED = 0.3


class GroupMeans:
    """A client weighs its rows over `cap`, but at most 1 in all its groups together."""

    def __init__(
        self,
        sums: Sums,
        cost: float,
        index: ClientIndex,
        cap: float,
        groups: np.ndarray,
        count: int,
    ) -> None:
        self._sums, self._index, self._groups, self._count = sums, index, groups, count
        self._cap = index.sizes.max(initial=1) if sums.is_exact else cap
        self._own_weights = self._own(np.ones(len(groups)))
        found, self.weight_noise = sums.total(SCORES, cost, self._own_weights)
        self.weights = np.maximum(found, max(self.weight_noise, 1e-300))

    def of(self, cost: float, values: np.ndarray, centre: float, reach: float) -> list[Estimate]:
        """A client's own mean should lie within `reach` of `centre`."""
        parts = self._own(np.nan_to_num(values, nan=centre + reach).clip(-1e100, 1e100) - centre)
        totals, noise = self._sums.total(SCORES, (1 - _FOR_VARIANCE) * cost, parts, reach)
        offsets = totals / self.weights
        squares = np.square(parts - offsets.clip(-reach, reach) * self._own_weights)
        widest = (reach + min(np.abs(offsets[self.are_clear]).max(initial=0), reach)) ** 2
        spreads, error = self._sums.total(SCORES, _FOR_VARIANCE * cost, squares, widest)
        noises = np.where(self.are_clear, noise**2 + (offsets * self.weight_noise) ** 2, np.inf)
        variances = np.array([np.maximum(spreads, error / 2), noises]) / np.square(
            self.weights + 1e-100
        )
        return list(map(Estimate, (centre + offsets).tolist(), *variances.tolist()))

    @property
    def are_clear(self) -> np.ndarray:
        """A ratio is no longer near normal once its denominator is in doubt."""
        return self.weights > max(4 * self.weight_noise, 1e-100)

    def _own(self, values: np.ndarray) -> np.ndarray:
        places, shape = (np.arange(len(values)), self._groups), (len(values), self._count)
        return self._index.means(sparse.csr_matrix((values, places), shape), self._cap).toarray()


def score_groups(
    sums: Sums,
    cost: float,
    index: ClientIndex,
    cap: float,
    groups: np.ndarray,
    names: Sequence[str],
    terms: tuple[Terms, Terms],
    output: Output,
    usual: float,
) -> list[dict[str, Any]]:
    """Returns each group's entry for the summary. A figure whose interval says nothing is None.

    Args:
        groups: Each example's place among `names`, or the place past them.
        terms: The model's, and the constant guess's.
        usual: The constant's guess, for the class whose share is watched.
    """
    (model, constant), loss = terms, terms[0].loss_name
    means = GroupMeans(sums, cost * _FOR_WEIGHTS, index, cap, groups, len(names) + 1)
    most, is_capped = 1.5 - math.log(max(output.rarest, 0.01 / output.width)), False
    if output.width == 1:
        overall = Means(sums, cost * _FOR_BOUND / 4, index, model.units, cap)
        most, is_long = overall.bound(cost * _FOR_BOUND * 3 / 4, constant.losses, guess=0.5)
        is_capped = (is_long or output.has_long_tail) and not sums.is_exact
    reach = math.sqrt(most) if output.width == 1 else max(usual, 1 - usual)
    centre = min(most / 2, 1.0)
    ranges = {loss: (centre, most - centre)}
    if output.width > 2 or (output.width == 2 and output.rarest > _LOPSIDED):
        ranges["accuracy"] = (0.5, 0.5)
    calibration = (
        {} if is_capped else dict.fromkeys(("mean_prediction", "mean_label"), (usual, reach))
    )
    each = cost * (1 - _FOR_WEIGHTS - _FOR_BOUND) / (2 * len(ranges) + len(calibration))
    ours = {n: means.of(each, model.sums[n], *ends) for n, ends in (ranges | calibration).items()}
    theirs = {n: means.of(each, constant.sums[n], *ends) for n, ends in ranges.items()}

    def of_group(estimates: dict[str, list[Estimate]], place: int) -> Any:
        own = {name: found[place] for name, found in estimates.items()}
        return shown(own | {loss: own[loss]._replace(is_capped=is_capped)}, output, sums)

    entries = []
    for place, name in enumerate([*names, OTHERS]):
        if name != OTHERS or means.are_clear[place]:
            scores, intervals = of_group(ours, place)
            share = means.weights[place] / means.weights.sum()
            entry = {"name": name or MISSING, "share": share, **scores, "intervals": intervals}
            entries.append(entry | {"constant": of_group(theirs, place)[0]})
    return entries
