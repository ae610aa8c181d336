"""The jobs that users ask for: each carries out runs and returns what can be shown of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tff_clientdp.audits.result import Audit
from tff_clientdp.data.images.sources import load_data
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.report.results import Results
from tff_clientdp.runs.defaults import warn_of_unused
from tff_clientdp.runs.execution import Execution
from tff_clientdp.runs.identity import public_slots
from tff_clientdp.runs.loop import run
from tff_clientdp.runs.settings import Settings
from tff_clientdp.runs.storage.records import FIGURE_FILE, REPORT_FILE, Study
from tff_clientdp.studies import batch, designs

Data = FederatedData | str | Path
Folder = str | Path | None

_DEFAULT_SETTINGS, _DEFAULT_EXECUTION = Settings(), Execution()


def train(
    data: Data = "digits",
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    out: Folder = None,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Results:
    """Trains one model.

    Args:
        data: The clients, or a source for `load_data`.
        out: A folder for the checkpoints, results, model and report. The run in it is resumed.
    """
    clients, folder = _federated(data), _folder(out)
    warn_of_unused([settings])
    label = folder.resolve().name if folder else "run"
    record, model = run(clients, settings, folder, execution, label)
    return _reported(Results(Study("train", (record,), {}), folder, model), folder)


def compare(
    data: Data = "digits",
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    clip_norms: Sequence[float] = designs.DEFAULT_CLIP_NORMS,
    repeats: int = 1,
    out: Folder = None,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Results:
    """Trains without privacy, at each fixed clip norm and with adaptive clipping, at one budget."""
    clients = _federated(data)
    jobs = designs.comparison(settings, public_slots(clients, settings), clip_norms)
    return _study("compare", clients, jobs, repeats, _folder(out), execution)


def sweep(
    data: Data,
    grid: Mapping[str, Sequence[Any]],
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    repeats: int = 1,
    out: Folder = None,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Results:
    """Trains each combination in `grid`, skipping the runs that `out` holds finished.

    Args:
        grid: Values to try, by the name of a field of `Settings`.
        repeats: Runs of each combination. With a seed, they take it and the seeds after it.
    """
    jobs = designs.grid(settings, grid)
    return _study("sweep", _federated(data), jobs, repeats, _folder(out), execution)


def audit(
    data: Data = "digits",
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    canaries: int | None = None,
    confidence: float = 0.95,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Audit:
    """Measures ε by training with canary clients planted among the real ones.

    Args:
        canaries: How many to plant. By default as many as the engine trains in about a minute.
        confidence: That of the lower bound.
    """
    check_number("confidence", confidence, above=0, below=1)
    warn_of_unused([settings])
    from tff_clientdp.audits.training import audit_training

    return Audit(audit_training(_federated(data), settings, canaries, execution), confidence)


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


def _federated(data: Data) -> FederatedData:
    if isinstance(data, str | Path):
        return load_data(data)
    if not isinstance(data, FederatedData):
        raise InputError(
            "data must come from load_data, from_table, from_arrays or from_client_data, "
            f"not be a {type(data).__name__}."
        )
    return data


def _study(
    kind: str,
    data: FederatedData,
    jobs: list[batch.Job],
    repeats: int,
    out: Path | None,
    execution: Execution,
) -> Results:
    warn_of_unused([job.settings for job in jobs])
    jobs = batch.repeated(jobs, check_count("repeats", repeats, at_most=1000))
    return _reported(Results(batch.run_jobs(kind, data, jobs, out, execution), out), out)


def _folder(out: Folder) -> Path | None:
    return None if out is None else Path(out).expanduser()


def _reported(results: Results, out: Path | None) -> Results:
    if out is not None:
        results.save_report(out / REPORT_FILE)
        results.plot().savefig(out / FIGURE_FILE, dpi=120)
    return results
