"""Carries out a search in secret, and publishes its best run once all have ended."""

import contextlib
import gc
import hashlib
import json
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import ProtectedData
from tff_clientdp.data.sources import Loaded
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.runs.loop import run
from tff_clientdp.runs.protection import OPT_OUT, as_stored, prepared
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.settings import Execution
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.records import SUMMARY_FILE, RunRecord, read_run
from tff_clientdp.runs.trained_model import TrainedModel
from tff_clientdp.studies.batch import Job, on_ray
from tff_clientdp.studies.search import Journal, Search, check_grid, rank

_RUNS = "private/search"
_NO_SCORE = "The model has no score on the test data."

Trained = tuple[RunRecord, TrainedModel | None]


def select_best(
    given: Loaded, grid: Sequence[Job], selection: Selection, out: Path | None, execution: Execution
) -> Trained:
    """Returns the winner, and its model unless `out` held it already."""
    check_grid(grid)
    if execution.tensorboard:
        raise InputError("tensorboard would log every run, and select keeps them secret.")
    if execution.ray and out is None:
        raise InputError("A search on Ray keeps its best model in a folder. Give out.")
    with storage.locked(out, *storage.RUN_FILES) if out else contextlib.nullcontext():
        stored = Journal.read(out) if out else None
        data = _data(given, grid, out, stored)
        search = Search.of(data, grid, selection)
        journal = stored or Journal(_asked(data, search), search.draw())
        if stored and out:
            stored.check(_asked(data, search), out)
        if out and journal.is_published:
            shutil.rmtree(out / _RUNS, ignore_errors=True)  # A crash may have left it.
            return read_run(out), None
        if out and stored and stored.asked.get("release") != version("tff-clientdp"):
            # The proof needs runs that are all alike. Nothing of the earlier ones was published.
            data = prepared(given, [job.settings for job in grid], out, is_search=True)
            search = Search.of(data, grid, selection)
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
            winner = _train(data, jobs[journal.best], runs, replace(quietly, ray=None))
        record = replace(search.shareable(winner[0]), folder=out)
        record = replace(record, label=out.resolve().name if out else "run")
        if out and winner[1]:
            record = _publish(record, winner[1], Journal(journal.asked, []), out)
    return record, winner[1]


def _data(
    given: Loaded, grid: Sequence[Job], out: Path | None, stored: Journal | None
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
    return prepared(given, [job.settings for job in grid], out, is_search=True)


def _asked(data: FederatedData, search: Search) -> dict[str, Any]:
    run_specs = [identify(data, job.settings) for job in search.candidates]
    return {
        "is_protected": data.statistics is not None or None,
        "data": run_specs[0].data,
        "expected_runs": search.selection.expected_runs,
        "budget": search.budget,
        "grid": [job.label for job in search.candidates],
        "settings": _digest([each.asked for each in run_specs]),
        "release": version("tff-clientdp"),
    }


def _digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _announcement(search: Search) -> str:
    return (
        f"Searching {len(search.candidates):,} settings with {search.selection.expected_runs:g} "
        "runs on average, and now and then many more. Nothing is published until all have ended."
    )


def _contest(
    data: FederatedData, jobs: list[Job], journal: Journal, out: Path | None, execution: Execution
) -> Trained | None:
    """Ends the runs that are left. Returns the best of all the runs, if it is one of these."""
    winner, runs, waiting = None, out and out / _RUNS, jobs[journal.done :]
    for job, outcome in zip(waiting, _attempts(data, waiting, runs, execution), strict=True):
        loser: Job | None = job
        if isinstance(outcome, Exception):
            if isinstance(outcome.__cause__ or outcome, OSError):
                raise outcome  # A full disk is an interruption, and says nothing of the run.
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


def _attempts(
    data: FederatedData, jobs: Sequence[Job], runs: Path | None, execution: Execution
) -> Iterator[Trained | Exception]:
    if execution.ray and jobs:
        for outcome in on_ray(lambda _: data, jobs, runs, execution):
            yield outcome if isinstance(outcome, Exception) else (outcome, None)
        return
    for job in jobs:
        try:
            yield _train(data, job, runs, execution)
        except Exception as error:
            yield error
        # A run's graphs hold its copy of the examples in cycles, which would pile up.
        gc.collect()


def _train(data: FederatedData, job: Job, runs: Path | None, execution: Execution) -> Trained:
    from tff_clientdp.learning.models import restart_names

    restart_names()
    return run(data, job.settings, runs and runs / job.name, execution, job.label, job.search)


def _publish(record: RunRecord, model: TrainedModel, closed: Journal, out: Path) -> RunRecord:
    record = storage.finish_run(out, record, model.files())
    closed.save(out)
    # The winner's own folder goes too, as its number tells of the others.
    shutil.rmtree(out / _RUNS)
    return record
