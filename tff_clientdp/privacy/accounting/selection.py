"""The privacy of publishing only the best of a random number of runs.

This is Theorem 2 of Papernot and Steinke (arXiv 2110.03620), for the logarithmic distribution.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from tff_clientdp.errors import InputError, check_number
from tff_clientdp.privacy.accounting.events import events_of
from tff_clientdp.privacy.accounting.rdp import ALL_ORDERS, RenyiBound, by_quadrature
from tff_clientdp.privacy.mechanisms.gaussian import Noise
from tff_clientdp.privacy.plan import HELD_OUT, TRAINING, Plan

USUAL_EXPECTED_RUNS, MOST_EXPECTED_RUNS = 10, 1000
_RENYI = RenyiBound(ALL_ORDERS)
_CLOSE_ENOUGH = 0.995
_MOST_TRIALS = 12


@dataclass(frozen=True)
class Selection:
    """Each run draws its plan independently, and their number k has the weight (1 − γ)ᵏ / k."""

    expected_runs: float = USUAL_EXPECTED_RUNS

    def __post_init__(self) -> None:
        mean = check_number(
            "expected_runs", self.expected_runs, at_least=1.1, at_most=MOST_EXPECTED_RUNS
        )
        object.__setattr__(self, "expected_runs", mean)

    def draw(self, plans: int, rng: np.random.Generator) -> list[int]:
        """Returns each run's plan. The proof allows no cap, and no skipping of a repeat."""
        return rng.integers(plans, size=rng.logseries(-math.expm1(-self._spread))).tolist()

    def epsilon(self, plans: Sequence[Plan]) -> float:
        """Returns the ε of the whole search, at the plans' δ.

        >>> Selection(10).epsilon([Plan(100, (1,) * 1000, (1.0,) * 1000, delta=1e-5)])
        3.522...
        """
        _check_proof(plans)
        first = plans[0]
        worst = np.maximum(*(self._divergences(plans, group) for group in (TRAINING, HELD_OUT)))
        return first.pure_epsilon + _RENYI.converted(worst, first.delta - first.names_delta)

    def divergence(self, plans: Sequence[Plan], order: float) -> float:
        """Bounds the search at one Rényi order, but for any pure ε. Higher orders bound it too."""
        worst = np.maximum(*(self._divergences(plans, group) for group in (TRAINING, HELD_OUT)))
        return float(worst[np.array(_RENYI.orders) >= order].min())

    def _divergences(self, plans: Sequence[Plan], group: str) -> np.ndarray:
        """Bounds, for a client of one group, the search and what was released once before it."""
        orders = np.array(_RENYI.orders)
        shared = sum(each.cost for each in plans[0].allowances if each.is_shared)

        def of_run(plan: Plan) -> np.ndarray:
            counts = events_of(plan).counts() if group == TRAINING else []
            rounds = sum(count * by_quadrature(kind, _RENYI.orders) for kind, count in counts)
            return rounds + orders * (plan.cost(group) - shared) / 2

        # A run is a mixture of the plans, so at each order the dearest of them bounds it.
        one_run = np.max([of_run(plan) for plan in set(plans)], axis=0)
        choosing = np.min((1 - 1 / orders) * one_run + self._spread / orders)
        search = one_run + choosing + math.log(self.expected_runs) / (orders - 1)
        return search + orders * shared / 2

    def allowance(self, plans_at: Callable[[float], Sequence[Plan]], budget: float) -> float:
        """Returns a budget for each run with which the search spends just under `budget`."""
        fits, low, high, trial = 0.0, 0.0, budget, budget
        for _ in range(_MOST_TRIALS):
            try:
                total = self.epsilon(plans_at(trial))
            except InputError:
                if trial == budget:
                    raise
                # The settings are sound, so this trial is too little for even one round.
                low = trial
            else:
                if total <= budget:
                    fits = low = trial
                else:
                    high = trial
                if _CLOSE_ENOUGH * budget <= total <= budget or low >= _CLOSE_ENOUGH * high:
                    break
                # The total is nearly proportional, unless whole rounds make it a staircase.
                trial *= (1 + _CLOSE_ENOUGH) / 2 * budget / total
            trial = trial if low < trial < high else (low + high) / 2
        if not fits:
            raise InputError(
                f"epsilon = {budget:g} is too small for a search. Raise it, or lower expected_runs."
            )
        return fits

    @property
    def _spread(self) -> float:
        """ln(1/γ). The distribution's mean is (1/γ − 1) / ln(1/γ)."""
        return brentq(lambda spread: math.expm1(spread) / spread - self.expected_runs, 1e-3, 20)


def check_selectable(noise: Noise, no_guarantee: str | None) -> None:
    """Refuses a run that the proof doesn't cover. A search asks before it spends anything."""
    if no_guarantee:
        raise InputError(
            f"select needs a guarantee for every setting. {no_guarantee} Use fixed or adaptive "
            "clipping with noise, or sweep without select."
        )
    if noise.by_clients:
        raise InputError(
            f"With {noise.title} the server sees every run, so publishing only the best saves "
            "nothing. Use trust central, or sweep without select."
        )


def _check_proof(plans: Sequence[Plan]) -> None:
    for plan in plans:
        check_selectable(plan.noise, plan.no_guarantee)
    if len({(plan.clients, plan.delta) for plan in plans}) > 1:
        raise InputError("A search has one population and one delta. Take them out of the grid.")
    if len({plan.participation.hides for plan in plans}) > 1:
        raise InputError(
            "Fixed cohorts hide another change than the other samplings do, so a search can't "
            "mix them. Take one kind out of the grid."
        )
