"""What a search may draw and what it costs, its secret journal, and what it shares."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.privacy import plan as planning
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.privacy.accounting.spending import LARGE_EPSILON
from tff_clientdp.privacy.choices import parts_of
from tff_clientdp.privacy.clipping import AdaptiveClipping
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.defaults import DEFAULT_EPSILON, has_guarantee, plan_for, with_defaults
from tff_clientdp.runs.protection import check_provable
from tff_clientdp.runs.run_spec import public_slots
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.records import (
    FORMAT,
    SEARCH_FILE,
    STUDY_FILE,
    SUMMARY_FILE,
    RunRecord,
    read_json,
)
from tff_clientdp.studies.batch import Job


@dataclass
class Journal:
    """Once the winner is published, only `asked` is kept.

    Attributes:
        asked: All that makes it this search and no other, as JSON values.
        draws: Each run's place in the grid.
        done: How many of them have ended.
        best: The number of the best of those, whose rank is `rank`.
        failure: The first failed run's message.
    """

    asked: dict[str, Any]
    draws: list[int]
    done: int = 0
    best: int | None = None
    rank: list[float] | None = None
    failure: str | None = None

    @property
    def is_published(self) -> bool:
        return not self.draws

    @classmethod
    def read(cls, folder: Path) -> Journal | None:
        """Returns the search in `folder`, if one has started there, and refuses other runs."""
        if not (folder / SEARCH_FILE).exists():
            held = (SUMMARY_FILE, STUDY_FILE, storage.CHECKPOINT, storage.BACKUP)
            if any((folder / name).exists() for name in held):
                raise InputError(f"{folder} holds other runs. Give a search a folder of its own.")
            return None
        kinds = {"asked": dict, "draws": list[int], "done": int, "best": int | None}
        kinds |= {"rank": list[float] | None, "failure": str | None}
        stored = read_json(folder / SEARCH_FILE, **kinds)
        return cls(**{name: stored[name] for name in kinds})

    def check(self, asked: dict[str, Any], folder: Path) -> None:
        """Refuses another search."""
        # Without a run's checkpoint, the encoding of a search that had no such key is unknown.
        unknown = ["release", *["data"] * ("is_protected" not in self.asked and self.is_published)]
        if changed := [n for n in asked if asked[n] != self.asked.get(n) and n not in unknown]:
            raise InputError(
                f"{folder} holds a search that differs in its {changed[0]}. Repeat the first "
                "command to resume it. Another folder makes another search, with an ε of its own."
            )

    def save(self, folder: Path | None) -> None:
        if folder:
            storage.make_private_folder(folder)
            storage.write_json(folder / SEARCH_FILE, {"format": FORMAT, **asdict(self)}, 0o600)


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

    @classmethod
    def of(cls, data: FederatedData, grid: Sequence[Job], selection: Selection) -> Search:
        for job in grid:
            check_provable(data, job.settings)
        budget = grid[0].settings.epsilon
        if budget is None and any(job.settings.noise_multiplier is None for job in grid):
            budget = DEFAULT_EPSILON

        def jobs_at(epsilon: float | None) -> tuple[Job, ...]:
            return tuple(replace(j, settings=replace(j.settings, epsilon=epsilon)) for j in grid)

        def plans_at(epsilon: float | None) -> list[Plan]:
            return [_plan(data, job) for job in jobs_at(epsilon)]

        each = None if budget is None else selection.allowance(plans_at, budget)
        if not math.isfinite(epsilon := selection.epsilon(plans := plans_at(each))):
            raise InputError("This search has no finite ε. Raise noise_multiplier.")
        if epsilon > LARGE_EPSILON:
            message = f"The search's ε = {epsilon:.3g} promises almost nothing. Use more noise."
            warnings.warn(message, PrivacyWarning, stacklevel=4)
        # The clipping rule has no bearing on ε, so most plans are alike.
        rivals = tuple(dict.fromkeys(replace(plan, clipping=AdaptiveClipping()) for plan in plans))
        search = planning.Search(
            selection.expected_runs, rivals, budget if data.statistics else None
        )
        return cls(selection, tuple(replace(job, search=search) for job in jobs_at(each)), budget)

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
        """Names the grid and the choice, and nothing of the other runs."""
        own = winner.summary
        summary: Any = {
            **own,
            "settings": own["settings"] | {"epsilon": self.budget},
            "selection": {
                "expected_runs": self.selection.expected_runs,
                "grid": [job.label for job in self.candidates],
                "chosen": winner.label,
                "score": next(iter(_scores(winner))),
            },
        }
        return replace(winner, summary=summary)


def rank(run: RunRecord) -> Rank:
    """It reads only the run's own scores, which are released or public."""
    scores = _scores(run)
    if run.summary["diverged"] or not scores:
        return None
    return [value if name in ("accuracy", "gain") else -value for name, value in scores.items()]


def _scores(run: RunRecord) -> dict[str, float]:
    """Returns the score that decides, and then those that break a tie."""
    summary: dict[str, Any] = dict(run.summary)
    if gain := summary.get("gain"):
        # Of all noised scores, it has the narrowest interval.
        return {} if gain[0] is None else {"gain": gain[0]}
    constant = summary.get("constant", {})
    scores = {name: summary[name] for name in ("accuracy", "log_loss", "rmse")}
    scores["loss"] = summary.get("metrics", {}).get("loss", {}).get("value")
    if (constant.get("accuracy") or 0) > _LOPSIDED and "log_loss" in constant:
        del scores["accuracy"]
    return {name: value for name, value in scores.items() if value is not None}


def _plan(data: FederatedData, job: Job) -> Plan:
    slots = public_slots(data, job.settings)
    return plan_for(with_defaults(job.settings, slots, data), slots, data)


def check_grid(grid: Sequence[Job]) -> None:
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
    if len({(job.settings.population, job.settings.delta) for job in grid}) > 1:
        raise InputError("A search has one population and one delta. Take them out of the grid.")
    for job in grid:
        parts = parts_of(job.settings.sampling, job.settings.choices)
        if not has_guarantee(job.settings):
            raise InputError(
                f"select needs a guarantee for every setting, and {job.label} has none. Use fixed "
                "or adaptive clipping with noise, or sweep without select."
            )
        if parts.noise.by_clients:
            raise InputError(
                f"With {parts.noise.title} the server sees every run, so publishing only the best "
                "saves nothing. Use trust central, or sweep without select."
            )
