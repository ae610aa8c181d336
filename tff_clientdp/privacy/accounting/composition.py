"""Composes events of different kinds: a plan's rounds with its other releases, or several plans.

Every event bounds one client's records against none, those of fixed cohorts too. So they compose
for that change, against any observer who is outside what each of them trusts.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from dp_accounting import DpEvent, GaussianDpEvent, PoissonSampledDpEvent

from tff_clientdp.privacy.accounting import gaussian, pld, rdp
from tff_clientdp.privacy.accounting.events import MAX_KINDS, Events

_MAX_KINDS_AT_ALL_ORDERS = 16
# Beyond this, PLD's grid is costly and the figure means nothing anyway.
_MOST_FOR_PLD = 200


class Spent(NamedTuple):
    """An upper bound on ε, and the accountant that really gave it."""

    epsilon: float
    accountant: str


class _Pooled(Events):
    """One entry stands for all the rounds of its kind."""

    @property
    def rounds(self) -> int:
        return math.ceil(sum(self.totals))


def composed(counts: Mapping[DpEvent, float], cost: float, accountant: str, delta: float) -> Spent:
    """Returns the ε of each event as often as `counts` has it, and of Gaussian releases.

    `cost` is the sum of 1/z² over those releases, for their noise multipliers z.
    """
    accountant = accountant if accountant in ("pld", "moments") else "rdp"
    if cost:
        counts = {**counts, GaussianDpEvent(1.0): counts.get(GaussianDpEvent(1.0), 0) + cost}
    return _bound(_pooled(counts), accountant, delta) if counts else Spent(0.0, accountant)


def _pooled(counts: Mapping[DpEvent, float]) -> Events:
    totals = tuple(counts.values())
    return _Pooled(tuple(counts), totals, np.arange(len(counts)), np.array(totals))


@lru_cache(maxsize=8)
def _bound(events: Events, accountant: str, delta: float) -> Spent:
    if accountant == "moments":
        return Spent(rdp.RenyiBound(rdp.MOMENT_ORDERS, True).epsilon(events, delta), accountant)
    is_cheap = accountant == "rdp" and len(events.kinds) <= _MAX_KINDS_AT_ALL_ORDERS
    orders = rdp.ALL_ORDERS if is_cheap else rdp.FEW_ORDERS
    loose = Spent(rdp.RenyiBound(orders).epsilon(events, delta), "rdp")
    if accountant == "rdp" or loose.epsilon > _MOST_FOR_PLD or len(events.kinds) > MAX_KINDS:
        return loose
    return min(loose, Spent(_by_pld(events, delta), "pld"))


def _by_pld(events: Events, delta: float) -> float:
    """All that is not sampled is one Gaussian release, which every client joins."""
    counts = dict(zip(events.kinds, events.totals, strict=True))
    plain = [kind for kind in counts if isinstance(kind, GaussianDpEvent)]
    separation = math.sqrt(sum(counts.pop(kind) / kind.noise_multiplier**2 for kind in plain))
    # A round that every client joins is not sampled either.
    for kind in [each for each in counts if getattr(each, "sampling_probability", None) == 1]:
        cost = counts.pop(kind) / kind.event.noise_multiplier**2
        separation = math.sqrt(separation**2 + cost)
    if not counts:
        return float(gaussian.epsilon_between(separation, delta))
    if not all(isinstance(kind, PoissonSampledDpEvent) for kind in counts):
        return math.inf
    if separation:
        whole = PoissonSampledDpEvent(1.0, GaussianDpEvent(1 / separation))
        counts[whole] = counts.get(whole, 0) + 1
    return pld.epsilon(_pooled({kind: round(count) for kind, count in counts.items()}), delta)
