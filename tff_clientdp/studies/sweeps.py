"""The runs of a comparison or a sweep, and how they are carried out. A failure loses no other."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from tff_clientdp.data.built_in import Loaded, load_data
from tff_clientdp.errors import InputError
from tff_clientdp.models import spec_of
from tff_clientdp.models.spec import ADAPTIVE_RATES
from tff_clientdp.privacy.clipping import Clipping
from tff_clientdp.runs.defaults import model_for, plan_for, with_defaults
from tff_clientdp.runs.executors import carry_out
from tff_clientdp.runs.loop import Job, Loader, finished_record, folder_name
from tff_clientdp.runs.protection import prepared
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.folder import refuse_foreign
from tff_clientdp.runs.storage.migrations import plan_spent
from tff_clientdp.runs.storage.records import (
    FORMAT,
    STUDY_FILE,
    SUMMARY_FILE,
    Listing,
    RunRecord,
    Study,
    read_json,
)

DEFAULT_CLIP_NORMS = (0.01, 0.1, 1.0, 10.0)
MAX_SETTINGS = 10_000
_, *DATA_OPTIONS = inspect.signature(load_data).parameters


def comparison(settings: Settings, clip_norms: Sequence[float], data: Loaded) -> list[Job]:
    """Returns each fixed clip norm and adaptive clipping, all with one budget."""
    if settings.clipping not in (None, "adaptive"):
        raise InputError(
            "compare runs fixed and adaptive clipping, so clipping can't be "
            f"{settings.clipping}. Give clip_norms to choose the fixed norms."
        )
    norms, rate = _listed("clip_norms", clip_norms), settings.client_learning_rate
    if settings.client_optimizer not in ADAPTIVE_RATES:
        rate = rate or spec_of(model_for(settings, data)).plain_client_rate
    fixed = [
        Job(
            f"fixed {text}",
            replace(settings, clipping="fixed", clip_norm=norm, client_learning_rate=rate),
        )
        for norm, text in zip(norms, _texts("clip_norm", norms), strict=True)
    ]
    return [*fixed, Job("adaptive", replace(settings, clipping="adaptive"))]


def without_privacy(settings: Settings, data: Loaded) -> Job:
    """Returns the run that shows what privacy costs. It takes the others' rounds."""
    clients, adaptive = settings.population or data.clients, replace(settings, clipping="adaptive")
    rounds = plan_for(with_defaults(adaptive, clients), clients).rounds
    return Job("no privacy", replace(settings, clipping="none", rounds=rounds))


def grid(settings: Settings, values: Mapping[str, Sequence[Any]]) -> list[Job]:
    """Returns a run for each combination of `values`, which override `settings`."""
    if not hasattr(values, "items"):
        raise InputError(f'grid must be a dict such as {{"epsilon": [1, 8]}}, not {values!r}.')
    fields = [field.name for field in dataclasses.fields(Settings) if field.name != "seed"]
    axes = {}
    for name, given in values.items():
        if name not in (*fields, *DATA_OPTIONS):
            raise InputError(
                f"A grid can't vary {name!r}. Use repeats for seeds; "
                f"it can vary: {', '.join([*fields, *DATA_OPTIONS])}."
            )
        if not (options := _listed(name, given)):
            raise InputError(f"{name} needs a list of values, not an empty one.")
        axes[name] = list(zip(options, _texts(name, options), strict=True))
    if (count := math.prod(map(len, axes.values()))) > MAX_SETTINGS:
        raise InputError(f"The grid has {count:,} settings; the limit is {MAX_SETTINGS:,}.")
    jobs = []
    for combination in itertools.product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        label = ", ".join(f"{name}={text}" for name, (_, text) in chosen.items())
        changes = {name: value for name, (value, _) in chosen.items()}
        dealing = tuple((name, changes.pop(name)) for name in DATA_OPTIONS if name in changes)
        jobs.append(Job(label or "run", replace(settings, **changes), dealing))
    return jobs


def _listed(name: str, given: Any) -> list[Any]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InputError(f"{name} needs a list of values, not {given!r}.")
    if len(options := list(itertools.islice(given, MAX_SETTINGS + 1))) > MAX_SETTINGS:
        raise InputError(f"{name} has more values than the limit of {MAX_SETTINGS:,}.")
    return options


def _texts(name: str, options: list[Any]) -> list[str]:
    """Names each value. Only those that would share a folder get a longer name, or a number."""
    texts = [_short(name, each) for each in options]
    for longer in (_in_full, None):
        sharers = Counter(map(folder_name, texts))
        for index, (text, value) in enumerate(zip(texts, options, strict=True)):
            if sharers[folder_name(text)] == 1:
                continue
            if longer:
                texts[index] = longer(text, value)
            elif callable(value) or isinstance(value, str | Clipping):
                texts[index] = f"{text} #{options.index(value) + 1}"
    return texts


def _short(name: str, value: Any) -> str:
    if name in DATA_OPTIONS:
        if not isinstance(value, Hashable):
            raise InputError(f"{name} takes one value in each run, not {value!r}.")
    elif isinstance(value, type) or not dataclasses.is_dataclass(value):
        alone = Settings(**{"model": "mlp", name: value}).as_json()
        value = alone.get("clipping_rule", "").partition(",")[0] or alone[name]
    return f"{value:g}" if isinstance(value, float) else str(value)


def _in_full(text: str, value: Any) -> str:
    if isinstance(value, Real) and not isinstance(value, bool):
        return text if float(text) == value else repr(float(value))
    if isinstance(value, functools.partial):
        text = getattr(value.func, "__name__", text)
        parts = [*(("", each) for each in value.args), *value.keywords.items()]
    else:
        parts = list(getattr(value, "__dict__", {}).items())
    # Anything else could be long, differ at each start, or hold a path.
    shown = [
        f"{key}={each}".lstrip("=")
        for key, each in parts
        if isinstance(each, Real) or (isinstance(each, str) and each.isidentifier())
    ]
    return f"{text}({', '.join(shown)})" if shown else text


def repeated(jobs: Sequence[Job], repeats: int) -> list[Job]:
    """Returns each job `repeats` times. Seeded repeats take the seeds that follow the first."""

    def again(job: Job, repeat: int) -> Job:
        seed = None if job.settings.seed is None else job.settings.seed + repeat
        return replace(job, settings=replace(job.settings, seed=seed), repeat=repeat)

    return [again(job, repeat) for repeat in range(repeats) for job in jobs]


def run_jobs(
    kind: str, load: Loader, jobs: Sequence[Job], out: Path | None, execution: Execution
) -> Study:
    """Returns these jobs' runs. Those that `out` held before stay listed there."""
    labels = {job.name: job.label for job in jobs}
    if len(labels) < len(jobs):
        raise InputError("Two runs have the same settings. Give each value once.")
    if out and (out / SUMMARY_FILE).exists():
        raise InputError(f"{out} holds a single run. Choose another folder.")
    if out:
        storage.refuse_search(out)
    for dealing in dict.fromkeys(job.dealing for job in jobs):
        load(dealing)  # Bad options are refused before anything trains.
    failures: dict[str, str] = {}
    errors: list[Exception] = []

    def save() -> None:
        if out:
            old = read_json(out / STUDY_FILE, Listing) if (out / STUDY_FILE).exists() else {}
            others = {n: why for n, why in old.get("failures", {}).items() if n not in labels}
            study = {
                "format": FORMAT,
                "kind": kind if old.get("kind", kind) == kind else "sweep",
                "labels": old.get("labels", {}) | labels,
                "failures": others | failures,
            }
            storage.discard_report(out)
            storage.write_json(out / STUDY_FILE, study)

    with storage.locked(out, STUDY_FILE, *storage.REPORT_FILES):
        # Asking first refuses a folder with other settings before anything in it is rewritten.
        finished = {job.name: _finished(load, job, out / job.name) for job in jobs} if out else {}
        records = list(filter(None, finished.values()))
        for job in jobs:
            if job.account and (record := finished.get(job.name)):
                job.account.charge(plan_spent(record.summary), record.folder, is_finished=True)
                if record.folder and storage.has_model(record.folder):
                    job.account.finish(record.folder)
        waiting = [job for job in jobs if finished.get(job.name) is None]
        if fresh := [job for job in waiting if not (out and storage.has_started(out / job.name))]:
            load = _with_statistics(load, fresh, out)
        save()
        for job, outcome in zip(waiting, carry_out(load, waiting, out, execution), strict=True):
            if isinstance(outcome, Exception):
                errors.append(outcome)
                failures[job.name] = _shareable(job, outcome)
                save()
            else:
                records.append(outcome[0])
    if not records:
        raise errors[0]
    order = list(dict.fromkeys(labels.values()))
    return Study(kind, tuple(sorted(records, key=lambda r: order.index(r.label))), failures)


def _with_statistics(load: Loader, jobs: Sequence[Job], out: Path | None) -> Loader:
    """A user's data is counted and encoded once for all the runs. No grid can deal it anew."""
    if load(jobs[0].dealing).subject is None:
        return load
    data = prepared(load(()), [job.settings for job in jobs], out, account=jobs[0].account)
    return lambda _: data


def _shareable(job: Job, error: Exception) -> str:
    """Only our own messages go into reports, since TensorFlow's may quote a client's values."""
    if isinstance(error, InputError):
        return str(error)
    warnings.warn(f"{job.name} failed: {error}", stacklevel=2)
    return f"{type(error).__name__}. Its text was shown as a warning, and is not kept."


def _finished(load: Loader, job: Job, folder: Path) -> RunRecord | None:
    refuse_foreign(folder, *storage.RUN_FILES)
    if not folder.exists():
        return None
    try:
        if (saved := storage.load_checkpoint(folder)) is None:
            return None
        return finished_record(load(job.dealing), job.settings, saved, folder, job.label)
    except InputError as error:
        raise InputError(f"In {folder}: {error}") from error
