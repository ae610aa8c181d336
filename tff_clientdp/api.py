"""The jobs that users ask for: each carries out runs and returns what can be shown of them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tff_clientdp.audits.result import Audit
from tff_clientdp.data.built_in import Data, Loaded, loaded
from tff_clientdp.errors import InputError, check_count, check_number, check_switch
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.report.results import Results, load_results
from tff_clientdp.runs.defaults import warn_of_unused
from tff_clientdp.runs.loop import Dealing, Job, run
from tff_clientdp.runs.parents import for_pretrained, started_from, with_own_seed
from tff_clientdp.runs.protection import check_chargeable, for_sites, prepared
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage.budget_file import Account, BudgetFile
from tff_clientdp.runs.storage.folder import (
    REPORT_FILES,
    has_started,
    locked,
    refuse_foreign,
    sweep_around,
    write_atomically,
)
from tff_clientdp.runs.storage.records import FIGURE_FILE, REPORT_FILE, Study, as_path
from tff_clientdp.studies import sweeps
from tff_clientdp.studies.search import select_best

Folder = str | Path | None
Budget = str | Path | BudgetFile | None

_DEFAULT_SETTINGS, _DEFAULT_EXECUTION = Settings(), Execution()


def train(
    data: Data = "digits",
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    out: Folder = None,
    budget: Budget = None,
    start_from: Folder = None,
    public_start: bool = False,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Results:
    """Trains one model, with (ε, δ) differential privacy for each client.

    The ε of the result covers the model and every figure and file of the run, but for its
    `private/` folder and the warnings. On your own data it covers every client who isn't in public
    test data. It doesn't cover trying other settings on the same clients. With a seed, it holds
    only while that seed is secret.

    Args:
        data: The clients, or a source for `load_data`.
        out: A folder for the checkpoints, results, model and report. The run in it is resumed, and
            a finished one is returned without spending anything.
        budget: A budget file, which is charged before anything is released.
        start_from: A finished run, whose encoding and weights this one begins with. The ε of the
            result is then that of both, and the one in `settings` is this run's own.
        public_start: Declares that run's data public, so that its ε isn't counted.

    Raises:
        InputError: If the settings have no proof, or if training diverges, which spends the budget.
    """
    folder, clients = _checked(settings, execution, out), loaded(data)
    settings = for_sites(settings, clients.sites)
    clients = _with_parent(
        for_pretrained(clients, [settings]), start_from, public_start, [settings], folder
    )
    warn_of_unused([settings], clients)
    label = folder.resolve().name if folder else "run"
    settings = with_own_seed(settings, clients.parent)
    # A run of a sweep shares that sweep's statistics.
    study = sweep_around(folder) if folder and has_started(folder) else None
    account = _account(budget, clients, [settings], study or folder)
    record, model = run(clients, Job(label, settings, account=account), folder, execution)
    results = Results(Study("train", (record,), {}), folder, model)
    if folder:
        _write_report(results, folder)
        if around := sweep_around(folder):
            # If the sweep is busy or damaged, it is left without a page.
            with contextlib.suppress(InputError, OSError), locked(around):
                _write_report(load_results(around), around)
    if model is None:
        raise InputError(record.summary["verdict"])
    return results


def compare(
    data: Data = "digits",
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    clip_norms: Sequence[float] = sweeps.DEFAULT_CLIP_NORMS,
    repeats: int = 1,
    include_no_privacy: bool = False,
    out: Folder = None,
    budget: Budget = None,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Results:
    """Trains at each fixed clip norm and with adaptive clipping, at one budget.

    Each run has that whole budget, so publishing them all costs more. The result states how much.

    Args:
        include_no_privacy: Also trains without privacy, as it always does on a built-in data set.
            Nothing of the comparison is then safe to share.
        budget: A budget file, to which every run is charged.
    """
    folder, clients = _checked(settings, execution, out), loaded(data)
    settings = for_sites(settings, clients.sites)
    jobs = sweeps.comparison(settings, clip_norms, clients)
    if check_switch("include_no_privacy", include_no_privacy) or not (clients.subject or budget):
        jobs.insert(0, sweeps.without_privacy(settings, clients))
    return _study("compare", clients, jobs, repeats, folder, budget, execution)


def sweep(
    data: Data,
    grid: Mapping[str, Sequence[Any]],
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    repeats: int = 1,
    select: bool = False,
    expected_runs: float | None = None,
    out: Folder = None,
    budget: Budget = None,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Results:
    """Trains each combination in `grid`, skipping the runs that `out` holds finished.

    Each run has its own ε, which doesn't cover choosing among the runs. `select` covers that. A
    run that fails is listed among the failures, and the others go on.

    Args:
        grid: Values to try, by the name of a field of `Settings`, or of an option of
            `load_data` if `data` is a source's name.
        repeats: Runs of each combination. With a seed, they take it and the seeds after it.
        select: Trains a random number of random combinations instead, and returns only the best
            run. Its ε, like any budget in `settings`, is that of the whole search.
        expected_runs: The mean of that number, 10 by default.
        budget: A budget file, to which every run is charged, or else the whole search.
    """
    folder = _checked(settings, execution, out)
    jobs = sweeps.grid(for_sites(settings, getattr(data, "sites", None)), grid)
    if not check_switch("select", select):
        if expected_runs is not None:
            raise InputError("expected_runs is for select. Give that too, or use repeats.")
        return _study("sweep", data, jobs, repeats, folder, budget, execution)
    if repeats != 1:
        raise InputError("select draws its own number of runs. Give expected_runs, not repeats.")
    selection = Selection() if expected_runs is None else Selection(expected_runs)
    clients = for_pretrained(loaded(data), [job.settings for job in jobs])
    warn_of_unused([job.settings for job in jobs], clients)
    account = _account(budget, clients, [job.settings for job in jobs], folder)
    record, model = select_best(clients, jobs, selection, folder, execution, account)
    results = Results(Study("train", (record,), {}), folder, model)
    if folder:
        _write_report(results, folder)
    return results


def budget(
    file: str | Path, epsilon: float | None = None, delta: float | None = None
) -> BudgetFile:
    """Makes a budget file, or opens one. It holds a lifetime (ε, δ) for one set of people.

    All the runs that are charged to it keep to that together, even where each was chosen after
    seeing the last. It covers someone who is at most one client in each run. Nothing is refunded,
    and putting back an older copy of the file undoes the guarantee.

    Args:
        epsilon: Makes the file, unless it holds this budget already. `delta` is 1e-5 by default.
    """
    path = as_path("file", file)
    if epsilon is not None:
        return BudgetFile.made(path, epsilon, delta)
    if delta is not None:
        raise InputError("delta goes with epsilon, to make a budget file.")
    return BudgetFile.opened(path)


def audit(
    data: Data = "digits",
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    canaries: int | None = None,
    confidence: float = 0.95,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Audit:
    """Measures ε by training with canary clients planted among the real ones.

    It can refute a claim, but never prove one. It reads exact records, so it is not private.

    Args:
        canaries: How many to plant. By default as many as the engine trains in about a minute.
        confidence: That of the lower bound.
    """
    check_number("confidence", confidence, above=0, below=1)
    _checked(settings, execution)
    settings = for_sites(settings, (given := loaded(data)).sites)
    warn_of_unused([settings], given)
    from tff_clientdp.audits.training import audit_training

    clients = prepared(for_pretrained(given, [settings]), [settings], None)
    return Audit(audit_training(clients, settings, canaries, execution), confidence)


def audit_factory(
    factory: Any,
    epsilon: float,
    delta: float,
    *,
    rounds: int = 1,
    sampling_rate: float = 1.0,
    canaries: int = 5000,
    canary_norm: float = 1000.0,
    confidence: float = 0.95,
    seed: int | None = None,
) -> Audit:
    """Tests any TFF aggregation factory's claim to hide whether a client took part.

    Args:
        factory: Weighted or not. It must draw fresh noise at each `initialize`.
        epsilon: The claim, with `delta`, for `rounds` of Poisson sampling at `sampling_rate`.
        canary_norm: The norm of what each canary sends. Keep it above the factory's clip norm.
    """
    check_number("confidence", confidence, above=0, below=1)
    from tff_clientdp.audits.factory import audit_aggregator

    evidence = audit_aggregator(
        factory,
        claim=check_number("epsilon", epsilon, at_least=0),
        delta=check_number("delta", delta, above=0, below=1),
        rounds=check_count("rounds", rounds),
        sampling_rate=check_number("sampling_rate", sampling_rate, above=0, at_most=1),
        canaries=canaries,
        canary_norm=check_number("canary_norm", canary_norm, above=0),
        seed=seed,
    )
    return Audit(evidence, confidence)


def _checked(settings: Settings, execution: Execution, out: Folder = None) -> Path | None:
    for given, kind in ((settings, Settings), (execution, Execution)):
        if not isinstance(given, kind):
            raise InputError(
                f"{kind.__name__.lower()} must be made with {kind.__name__}(name=value, ...), "
                f"not be a {type(given).__name__}."
            )
    return None if out is None else as_path("out", out)


def _with_parent(
    data: Loaded, run: Folder, is_public: bool, runs: Sequence[Settings], out: Path | None
) -> Loaded:
    if run is None:
        if check_switch("public_start", is_public):
            raise InputError("public_start is for start_from. Give that too.")
        return data
    if (folder := as_path("start_from", run)).resolve() == (out and out.resolve()):
        raise InputError("A run can't start from itself. Give the new run another folder.")
    return started_from(data, folder, check_switch("public_start", is_public), runs)


def _account(
    file: Budget, data: Loaded, runs: Sequence[Settings], out: Path | None
) -> Account | None:
    if file is None:
        return None
    opened = file if isinstance(file, BudgetFile) else BudgetFile.opened(as_path("budget", file))
    check_chargeable(data, runs, opened.ledger)
    return Account(opened, out, any(each.seed is not None for each in runs))


def _study(
    kind: str,
    data: Data,
    jobs: list[Job],
    repeats: int,
    out: Path | None,
    budget: Budget,
    execution: Execution,
) -> Results:
    jobs = sweeps.repeated(jobs, check_count("repeats", repeats, at_most=1000))

    @functools.lru_cache(1)
    def load(dealing: Dealing) -> Loaded:
        return for_pretrained(loaded(data, dealing), [job.settings for job in jobs])

    warn_of_unused([job.settings for job in jobs], load(jobs[0].dealing))
    account = _account(budget, load(jobs[0].dealing), [job.settings for job in jobs], out)
    jobs = [replace(job, account=account) for job in jobs]
    study = sweeps.run_jobs(kind, load, jobs, out, execution)
    if out:
        _write_report(load_results(out), out)
    return Results(study, out)


def _write_report(results: Results, out: Path) -> None:
    refuse_foreign(out, *REPORT_FILES)
    results.save_report(out / REPORT_FILE)
    write_atomically(out / FIGURE_FILE, results.to_png())
