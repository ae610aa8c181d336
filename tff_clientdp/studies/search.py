"""What a search may draw, what it costs, and what may be shared of its winner."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.privacy.accounting.spending import LARGE_EPSILON
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.defaults import DEFAULT_EPSILON, plan_for, with_defaults
from tff_clientdp.runs.identity import public_slots
from tff_clientdp.runs.storage.records import RunRecord
from tff_clientdp.studies.batch import Job

# Where the commonest class has more than this share, accuracy tells models apart badly.
_LOPSIDED = 0.6
# A run's place in the search: the larger the better. None is a failed run's.
Rank = list[float] | None


@dataclass(frozen=True)
class Search:
    """The grid's settings, each with its share of the budget, and the ε of choosing among them."""

    selection: Selection
    candidates: tuple[Job, ...]
    budget: float | None
    epsilon: float

    @classmethod
    def of(cls, data: FederatedData, grid: Sequence[Job], selection: Selection) -> Search:
        _check(data, grid)
        budget = grid[0].settings.epsilon
        if budget is None and any(job.settings.noise_multiplier is None for job in grid):
            budget = DEFAULT_EPSILON

        def jobs_at(epsilon: float | None) -> tuple[Job, ...]:
            return tuple(replace(j, settings=replace(j.settings, epsilon=epsilon)) for j in grid)

        def plans_at(epsilon: float | None) -> list[Plan]:
            return [_plan(data, job) for job in jobs_at(epsilon)]

        each = None if budget is None else selection.allowance(plans_at, budget)
        if not math.isfinite(epsilon := selection.epsilon(plans_at(each))):
            raise InputError("This search has no finite ε. Raise noise_multiplier.")
        if epsilon > LARGE_EPSILON:
            message = f"The search's ε = {epsilon:.3g} promises almost nothing. Use more noise."
            warnings.warn(message, PrivacyWarning, stacklevel=4)
        return cls(selection, jobs_at(each), budget, epsilon)

    def draw(self) -> list[int]:
        secret = Secret.from_seed(self.candidates[0].settings.seed)
        return self.selection.draw(len(self.candidates), secret.generator("search"))

    def job(self, number: int, candidate: int) -> Job:
        """Returns the run of this number. Under a seed too, each has noise of its own."""
        job = replace(self.candidates[candidate], repeat=number)
        if job.settings.seed is None:
            return job
        seed = Secret.from_seed(job.settings.seed).generator(f"run {number}").integers(2**53)
        return replace(job, settings=replace(job.settings, seed=int(seed)))

    def shareable(self, winner: RunRecord) -> RunRecord:
        """Every round of the winner was chosen by the search, so each has the search's ε."""
        own = winner.summary
        summary: Any = {
            **own,
            "epsilon": self.epsilon,
            "training_epsilon": own["epsilon"],
            "accountant": "rdp",
            "tf_privacy_epsilon": None,
            "settings": own["settings"] | {"epsilon": self.budget},
            "selection": {
                "expected_runs": self.selection.expected_runs,
                "grid": [job.label for job in self.candidates],
                "chosen": winner.label,
                "score": next(iter(_scores(winner))),
            },
        }
        rounds = winner.rounds.assign(epsilon=self.epsilon, training_epsilon=winner.rounds.epsilon)
        return replace(winner, summary=summary, rounds=rounds)


def rank(run: RunRecord) -> Rank:
    """It reads only the run's own scores, which come from its model and the unprotected data."""
    scores = _scores(run)
    if run.summary["diverged"] or not scores:
        return None
    return [value if name == "accuracy" else -value for name, value in scores.items()]


def _scores(run: RunRecord) -> dict[str, float]:
    """Returns the score that decides, and then those that break a tie."""
    summary: dict[str, Any] = dict(run.summary)
    constant = summary.get("constant", {})
    scores = {name: summary[name] for name in ("accuracy", "log_loss", "rmse")}
    scores["loss"] = summary.get("metrics", {}).get("loss", {}).get("value")
    if (constant.get("accuracy") or 0) > _LOPSIDED and "log_loss" in constant:
        del scores["accuracy"]
    return {name: value for name, value in scores.items() if value is not None}


def _plan(data: FederatedData, job: Job) -> Plan:
    slots = public_slots(data, job.settings)
    return plan_for(with_defaults(job.settings, slots, data), slots)


def _check(data: FederatedData, grid: Sequence[Job]) -> None:
    if len({job.name for job in grid}) < len(grid):
        raise InputError("Two runs have the same settings. Give each value once.")
    if len(grid) < 2:
        raise InputError(
            "select needs a grid of at least two settings, as in --grid clip-norm=0.1,1. "
            "For one setting, train costs far less."
        )
    if grid[0].dealing:
        raise InputError(
            f"A search has one set of clients, so its grid can't vary {grid[0].dealing[0][0]}."
        )
    if len({job.settings.epsilon for job in grid}) > 1:
        raise InputError("With select, epsilon is the whole search's. Take it out of the grid.")
    if any(job.settings.diagnostics for job in grid):
        raise InputError("diagnostics are not private, so a search can't record them.")
