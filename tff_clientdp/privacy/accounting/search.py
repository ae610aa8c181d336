"""Finds the least noise, or the most rounds, that a budget allows. Neither ever overshoots."""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Context, Decimal

from scipy.optimize import brentq

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.spending import spent
from tff_clientdp.privacy.plan import Plan

_LEAST_NOISE, _MOST_NOISE = 0.01, 1e5
_FOUR_DIGITS = Context(prec=4)


def most_rounds(plan: Plan, epsilon: float) -> int:
    """Returns how many of the plan's rounds stay within `epsilon`, which may be none."""

    def cost(rounds: float) -> float:
        return spent(plan.first(round(rounds))).epsilon

    rounds = min(math.ceil(_crossing(cost, epsilon, 1, plan.rounds)), plan.rounds)
    while rounds and cost(rounds) > epsilon:
        rounds -= 1
    return rounds


def with_least_noise(plan: Plan, epsilon: float, kept_rounds: int = 0) -> Plan:
    """Gives the rounds after `kept_rounds` the least noise at which all of them meet `epsilon`."""

    def noised(noise: float | Decimal) -> Plan:
        new = (float(f"{noise:.4g}"),) * (plan.rounds - kept_rounds)
        return replace(plan, noise_multipliers=plan.noise_multipliers[:kept_rounds] + new)

    def cost(noise: float | Decimal) -> float:
        return spent(noised(noise)).epsilon

    if cost(_MOST_NOISE) > epsilon:
        raise InputError(
            f"No noise multiplier up to {_MOST_NOISE:,.0f} reaches epsilon = {epsilon:g} by the "
            f"{plan.accountant} accountant. Raise epsilon or delta."
        )
    noise = Decimal(f"{_crossing(cost, epsilon, _MOST_NOISE, _LEAST_NOISE):.4g}")
    while cost(noise) > epsilon:
        noise = _FOUR_DIGITS.next_plus(noise)
    return noised(noise)


def _crossing(cost: Callable[[float], float], budget: float, cheap: float, dear: float) -> float:
    """Returns where `cost` passes `budget`, or the nearer end. On log axes it is nearly a line."""

    def excess(logarithm: float) -> float:
        return math.log(min(max(cost(math.exp(logarithm)) / budget, 1e-3), 1e3))

    if cost(cheap) >= budget:
        return cheap
    if cost(dear) <= budget:
        return dear
    return math.exp(brentq(excess, math.log(cheap), math.log(dear), xtol=4e-6))
