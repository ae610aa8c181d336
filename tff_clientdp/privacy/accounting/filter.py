"""A budget over many runs, each of which may be chosen after the last one was seen.

It is the Rényi filter of Feldman and Zrnic (arXiv 2008.11193): costs add up at one order, which is
fixed first, and nothing is released that would take their sum past the capacity. The chance that a
name of one client alone is published is a second sum, which has half of δ.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from scipy.optimize import brentq

from tff_clientdp.errors import check_number
from tff_clientdp.privacy.accounting.events import events_of
from tff_clientdp.privacy.accounting.rdp import RenyiBound
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.privacy.accounting.spending import capacity
from tff_clientdp.privacy.plan import HELD_OUT, TRAINING, Plan

# Whole orders, at which every mechanism's divergence is known.
_ORDERS = (*range(2, 64), 128, 256, 512, 1024)


@dataclass(frozen=True)
class Filter:
    epsilon: float
    delta: float
    order: int

    @classmethod
    def of(cls, epsilon: float, delta: float) -> Filter:
        """Takes the order at which Gaussian noise can spend the most.

        >>> Filter.of(1, 1e-5).order
        19
        """
        epsilon = check_number("epsilon", epsilon, at_least=0.05, at_most=10_000)
        delta = check_number("delta", delta, at_least=1e-15, at_most=0.01)
        filters = (cls(epsilon, delta, order) for order in _ORDERS)
        return max(filters, key=lambda each: each.capacity / each.order)

    @property
    def capacity(self) -> float:
        """The most that all costs may add up to."""
        tail = (math.log(2 / self.delta) - math.log(self.order)) / (self.order - 1)
        return self.epsilon - tail - math.log1p(-1 / self.order)

    @property
    def names_delta(self) -> float:
        return self.delta / 2

    def of_gaussian(self, cost: float) -> float:
        """Takes the sum of 1/z² over Gaussian releases."""
        return self.order * cost / 2

    def of_pure(self, epsilon: float) -> float:
        """Takes the ε of a release that has no δ (Bun and Steinke, arXiv 1605.02065)."""
        return min(epsilon, self.of_gaussian(epsilon**2))

    def of_budget(self, epsilon: float, delta: float) -> float:
        """Returns the cost of Gaussian releases that spend all of one run's budget."""
        return self.of_gaussian(capacity(epsilon, delta))

    def of_shared(self, plan: Plan) -> float:
        """Returns the cost of what is released once, before all the runs of a study."""
        shared = sum(each.cost for each in plan.allowances if each.is_shared)
        return self.of_pure(plan.pure_epsilon) + self.of_gaussian(shared)

    def of_plan(self, plan: Plan) -> float:
        """Returns the cost of all of a plan, for a client of the dearer group."""
        if plan.search:
            rest = Selection(plan.search.expected_runs).divergence(plan.search.plans, self.order)
        else:
            rest = max(self._of_training(plan), self.of_gaussian(plan.cost(HELD_OUT)))
        return self.of_pure(plan.pure_epsilon) + rest

    def with_enough_noise(self, plan: Plan, epsilon: float, kept_rounds: int) -> Plan:
        """Raises the new rounds' noise until they cost no more than Gaussian noise would.

        At the filter's order, sampled rounds can cost a hundred times their own ε.
        """
        limit, least = self.of_budget(epsilon, plan.delta), plan.noise_multipliers[-1]

        def noised(noise: float) -> Plan:
            new = (noise,) * (plan.rounds - kept_rounds)
            return replace(plan, noise_multipliers=plan.noise_multipliers[:kept_rounds] + new)

        def excess(noise: float) -> float:
            return self._of_training(noised(noise)) - limit

        is_fixed = kept_rounds and plan.noise.is_steady
        if is_fixed or self._of_training(plan) <= limit or excess(1000 * least) >= 0:
            return plan
        return noised(float(f"{1.001 * brentq(excess, least, 1000 * least, rtol=1e-4):.4g}"))

    def largest_epsilon(self, cost: float, delta: float) -> float:
        """Returns about the budget of one run that has this cost."""
        if cost <= self.of_budget(1e-3, delta):
            return 0.0
        return brentq(lambda each: self.of_budget(each, delta) - cost, 1e-3, 2 * self.epsilon)

    def _of_training(self, plan: Plan) -> float:
        rounds = RenyiBound((self.order,)).total(events_of(plan))[0] if plan.rounds else 0.0
        return float(rounds) + self.of_gaussian(plan.cost(TRAINING))
