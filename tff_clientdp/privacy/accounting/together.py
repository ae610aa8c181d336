"""What several plans spend on a client who is in all of them, each with noise of its own.

Every plan's events bound one client's records against none, those of fixed cohorts too. So they
compose for that change, against any observer who is outside what each plan trusts.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from dp_accounting import DpEvent, GaussianDpEvent, PoissonSampledDpEvent

from tff_clientdp.privacy.accounting import gaussian, pld, rdp
from tff_clientdp.privacy.accounting.events import MAX_KINDS, Events, events_of
from tff_clientdp.privacy.accounting.spending import Spent
from tff_clientdp.privacy.plan import Plan

_MAX_KINDS_AT_ALL_ORDERS = 16
# Beyond this, PLD's grid is costly and the figure means nothing anyway.
_MOST_FOR_PLD = 200


class _Pooled(Events):
    """One entry stands for all the rounds of its kind."""

    @property
    def rounds(self) -> int:
        return math.ceil(sum(self.totals))


def spent_together(plans: Sequence[Plan], delta: float) -> Spent:
    """Uses the loosest of the plans' accountants, so that the figure compares with their own.

    >>> half = Plan(100, (30,) * 5, (1.0,) * 5, delta=1e-3)
    >>> spent_together([half, half], 1e-3)
    Spent(epsilon=4.5..., accountant='pld')
    """
    counts: dict[DpEvent, float] = {}
    for plan, copies in Counter(plan for plan in plans if plan.rounds).items():
        for kind, count in events_of(plan).counts():
            counts[kind] = counts.get(kind, 0) + copies * count
    if not counts:
        return Spent(0.0, plans[0].accountant)
    named = {plan.accountant for plan in plans}
    accountant = "moments" if "moments" in named else "pld" if named == {"pld"} else "rdp"
    return _bound(_pooled(counts), accountant, delta)


def _pooled(counts: dict[DpEvent, float]) -> Events:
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
    if not counts:
        return float(gaussian.epsilon_between(separation, delta))
    if not all(isinstance(kind, PoissonSampledDpEvent) for kind in counts):
        return math.inf
    if plain:
        whole = PoissonSampledDpEvent(1.0, GaussianDpEvent(1 / separation))
        counts[whole] = counts.get(whole, 0) + 1
    return pld.epsilon(_pooled({kind: round(count) for kind, count in counts.items()}), delta)
