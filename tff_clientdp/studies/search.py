"""Carries out a search in secret, and publishes its best run once all have ended."""

from __future__ import annotations

import hashlib
import json
import math
import shutil
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tff_clientdp.data.built_in import Loaded
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import ProtectedData
from tff_clientdp.errors import InputError, InterruptionError, PrivacyWarning, is_out_of_memory
from tff_clientdp.privacy.accounting.selection import Selection, check_selectable
from tff_clientdp.privacy.accounting.spending import LARGE_EPSILON, default_delta
from tff_clientdp.privacy.clipping import AdaptiveClipping
from tff_clientdp.privacy.mechanisms import parts_of
from tff_clientdp.privacy.plan import Plan, Search
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.defaults import (
    DEFAULT_EPSILON,
    has_guarantee,
    is_table,
    plan_for,
    with_defaults,
)
from tff_clientdp.runs.executors import carry_out
from tff_clientdp.runs.loop import Job, Trained, run
from tff_clientdp.runs.protection import OPT_OUT, as_stored, check_provable, prepared
from tff_clientdp.runs.run_spec import identify, public_slots
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.budget_file import Account
from tff_clientdp.runs.storage.migrations import as_first_hashed, with_linear_default
from tff_clientdp.runs.storage.records import (
    FORMAT,
    SEARCH_FILE,
    STUDY_FILE,
    SUMMARY_FILE,
    RunRecord,
    read_json,
    read_run,
)
from tff_clientdp.runs.trained_model import TrainedModel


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
        return read_json(folder / SEARCH_FILE, Journal)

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
class PrivateSearch:
    """The grid's settings, each with its share of the budget, and the ε of choosing among them."""

    selection: Selection
    candidates: tuple[Job, ...]
    budget: float | None

    @classmethod
    def of(cls, data: FederatedData, grid: Sequence[Job], selection: Selection) -> PrivateSearch:
        for job in grid:
            check_provable(data, job.settings)
        budget = grid[0].settings.epsilon
        if budget is None and any(job.settings.noise_multiplier is None for job in grid):
            budget = DEFAULT_EPSILON

        def jobs_at(epsilon: float | None) -> tuple[Job, ...]:
            return tuple(replace(j, settings=replace(j.settings, epsilon=epsilon)) for j in grid)

        def plans_at(epsilon: float | None) -> list[Plan]:
            shown = tqdm(jobs_at(epsilon), "Planning the search", delay=2, leave=False)
            return [_plan(data, job) for job in shown]

        each = None if budget is None else selection.allowance(plans_at, budget)
        if not math.isfinite(epsilon := selection.epsilon(plans := plans_at(each))):
            raise InputError("This search has no finite ε. Raise noise_multiplier.")
        if epsilon > LARGE_EPSILON:
            message = f"The search's ε = {epsilon:.3g} promises almost nothing. Use more noise."
            warnings.warn(message, PrivacyWarning, stacklevel=4)
        # The clipping rule has no bearing on ε, so most plans are alike.
        rivals = tuple(dict.fromkeys(replace(plan, clipping=AdaptiveClipping()) for plan in plans))
        search = Search(selection.expected_runs, rivals, budget if data.statistics else None)
        return cls(selection, tuple(replace(job, search=search) for job in jobs_at(each)), budget)

    def plan(self, data: FederatedData) -> Plan:
        """Returns one that stands for the whole search."""
        return replace(_plan(data, self.candidates[0]), search=self.candidates[0].search)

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
        noise = parts_of(job.settings.sampling, job.settings.choices).noise
        check_selectable(noise, None if has_guarantee(job.settings) else f"{job.label} has none.")


_RUNS = "private/search"
_NO_SCORE = "The model has no score on the test data."


def select_best(
    given: Loaded,
    grid: Sequence[Job],
    selection: Selection,
    out: Path | None,
    execution: Execution,
    account: Account | None = None,
) -> Trained:
    """Returns the winner, and its model unless `out` held it already."""
    check_grid(grid)
    if execution.tensorboard:
        raise InputError("tensorboard would log every run, and select keeps them secret.")
    if execution.ray and out is None:
        raise InputError("A search on Ray keeps its best model in a folder. Give out.")
    with storage.locked(out, *storage.RUN_FILES):
        stored = Journal.read(out) if out else None
        if account and not stored:
            _check_room(account, grid[0].settings, selection)
        data = _data(given, grid, out, stored, account)
        if stored and not stored.asked.get("has_curves") and is_table(data):
            grid = [replace(job, settings=with_linear_default(job.settings)) for job in grid]
        search = PrivateSearch.of(data, grid, selection)
        journal = stored or Journal(_asked(data, search), search.draw())
        if stored and out:
            stored.check(_asked(data, search), out)
        if account:
            account.charge(search.plan(data), out, journal.is_published)
        if out and journal.is_published:
            shutil.rmtree(out / _RUNS, ignore_errors=True)  # A crash may have left it.
            if account:
                account.finish(out)
            return read_run(out), None
        if out and stored and stored.asked.get("release") != version("tff-clientdp"):
            # The proof needs runs that are all alike. Nothing of the earlier ones was published.
            data = prepared(given, [job.settings for job in grid], out, True, account)
            search = PrivateSearch.of(data, grid, selection)
            if account:
                account.charge(search.plan(data), out)
            journal = Journal(_asked(data, search), journal.draws)
            shutil.rmtree(out / _RUNS, ignore_errors=True)
        journal.save(out)
        if execution.progress:
            print(_announcement(search), file=sys.stderr)
        quietly, runs = replace(execution, progress=False), out and out / _RUNS
        jobs = [search.job(*each) for each in enumerate(journal.draws)]
        winner = _contest(data, jobs, journal, out, quietly)
        if journal.best is None:
            raise InputError(
                "No run of the search succeeded. Trying again in another folder is another "
                f"search, with an ε of its own. One failure: {journal.failure}"
            )
        if runs and not (runs / jobs[journal.best].name / SUMMARY_FILE).exists():
            raise InputError(
                f"The search's best run is gone from {runs}, and ε doesn't cover training it "
                "again. Restore that folder, or start another search in another folder."
            )
        if winner is None or out:
            # Opening it again gives the model here, with nothing in it of when it was trained.
            best = jobs[journal.best]
            winner = run(data, best, runs and runs / best.name, replace(quietly, ray=None))
        record = replace(search.shareable(winner[0]), folder=out)
        record = replace(record, label=out.resolve().name if out else "run")
        if out and winner[1]:
            record = _publish(record, winner[1], Journal(journal.asked, []), out)
            if account:
                account.finish(out)
    return record, winner[1]


def _check_room(account: Account, settings: Settings, selection: Selection) -> None:
    """It errs on the dear side, since a search that is refused later has paid for nothing."""
    costs, epsilon = account.filter, settings.epsilon or DEFAULT_EPSILON
    run = costs.of_budget(epsilon, settings.delta or default_delta(1))
    account.file.check_room(
        run + epsilon / 2 + math.log(selection.expected_runs) / (costs.order - 1)
    )


def _data(
    given: Loaded,
    grid: Sequence[Job],
    out: Path | None,
    stored: Journal | None,
    account: Account | None,
) -> FederatedData:
    """The count, the encoding and the hold-out's coins are drawn once, outside the search."""
    if out and stored and not stored.asked.get("is_protected"):
        if isinstance(given, ProtectedData):
            raise InputError(
                f"{out} holds a search that left clients unprotected. It goes on only "
                f"with {OPT_OUT}."
            )
        saved = filter(None, map(storage.load_checkpoint, sorted((out / _RUNS).glob("*"))))
        return as_stored(given, first) if (first := next(saved, None)) else given
    if out and stored and storage.read_statistics(out) is None:
        raise InputError(
            f"The search's count and encoding are gone from {out / 'private'}, and ε doesn't "
            "cover learning them again. Restore them, or start another search in another folder."
        )
    return prepared(given, [job.settings for job in grid], out, True, account)


def _asked(data: FederatedData, search: PrivateSearch) -> dict[str, Any]:
    run_specs = [identify(data, job.settings) for job in search.candidates]
    return {
        "is_protected": data.statistics is not None or None,
        "data": run_specs[0].data,
        "expected_runs": search.selection.expected_runs,
        "budget": search.budget,
        "grid": [job.label for job in search.candidates],
        "settings": _digest([as_first_hashed(each.asked) for each in run_specs]),
        "has_curves": any(each.settings.model == "curves" for each in run_specs) or None,
        "release": version("tff-clientdp"),
    }


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _announcement(search: PrivateSearch) -> str:
    return (
        f"Searching {len(search.candidates):,} settings with {search.selection.expected_runs:g} "
        "runs on average, and now and then many more. Nothing is published until all have ended."
    )


def _contest(
    data: FederatedData, jobs: list[Job], journal: Journal, out: Path | None, execution: Execution
) -> Trained | None:
    """Ends the runs that are left. Returns the best of all the runs, if it is one of these."""
    winner, runs, waiting = None, out and out / _RUNS, jobs[journal.done :]
    for job, outcome in zip(
        waiting, carry_out(lambda _: data, waiting, runs, execution), strict=True
    ):
        loser: Job | None = job
        if isinstance(outcome, Exception):
            if isinstance(outcome, OSError | InterruptionError) or is_out_of_memory(outcome):
                raise outcome  # That is an interruption, and says nothing of the run.
            # Otherwise a setting that can never train would lose without a word.
            warnings.warn(f"Not private: {job.label} failed: {outcome}", stacklevel=2)
            journal.failure = journal.failure or str(outcome)
        elif (place := rank(outcome[0])) is None:
            journal.failure = journal.failure or outcome[0].summary["verdict"] or _NO_SCORE
        elif journal.rank is None or place > journal.rank:
            loser = None if journal.best is None else jobs[journal.best]
            winner, journal.best, journal.rank = outcome, job.repeat, place
        journal.done += 1
        journal.save(out)
        if runs and loser:
            shutil.rmtree(runs / loser.name, ignore_errors=True)
    return winner


def _publish(record: RunRecord, model: TrainedModel, closed: Journal, out: Path) -> RunRecord:
    record = storage.finish_run(out, record, model.files())
    closed.save(out)
    # The winner's own folder goes too, as its number tells of the others.
    shutil.rmtree(out / _RUNS)
    return record
