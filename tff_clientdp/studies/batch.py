"""Carries out many runs on the same data, here or on Ray. One failure loses no other run."""

from __future__ import annotations

import contextlib
import functools
import gc
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tff_clientdp.data.sources import Loaded
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.plan import Search
from tff_clientdp.runs.loop import finished_record, run
from tff_clientdp.runs.protection import prepared
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.ownership import refuse_foreign
from tff_clientdp.runs.storage.records import (
    FORMAT,
    STUDY_FILE,
    SUMMARY_FILE,
    RunRecord,
    Study,
    read_listing,
)
from tff_clientdp.studies.ray_runs import Order, run_on_ray

# The options of `load_data` that a grid sets for one run.
Dealing = tuple[tuple[str, Any], ...]
Loader = Callable[[Dealing], Loaded]
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Job:
    label: str
    settings: Settings
    dealing: Dealing = ()
    repeat: int = 0
    search: Search | None = None

    @property
    def name(self) -> str:
        """The run's folder. It numbers the repeat, because the seed must stay secret."""
        return f"{folder_name(self.label)}_{self.repeat + 1}"


def folder_name(label: str) -> str:
    words = re.sub(r"[^\w.+]+", "-", label).strip("-.")
    if len(words) > _LONGEST_NAME:
        return f"{words[:_LONGEST_NAME]}-{zlib.crc32(words.encode()):08x}"
    return words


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
            old = read_listing(out) if (out / STUDY_FILE).exists() else {}
            others = {n: why for n, why in old.get("failures", {}).items() if n not in labels}
            study = {
                "format": FORMAT,
                "kind": kind if old.get("kind", kind) == kind else "sweep",
                "labels": old.get("labels", {}) | labels,
                "failures": others | failures,
            }
            storage.discard_report(out)
            storage.write_json(out / STUDY_FILE, study)

    with (
        storage.locked(out, STUDY_FILE, *storage.REPORT_FILES) if out else contextlib.nullcontext()
    ):
        # Asking first refuses a folder with other settings before anything in it is rewritten.
        finished = {job.name: _finished(load, job, out / job.name) for job in jobs} if out else {}
        records = list(filter(None, finished.values()))
        waiting = [job for job in jobs if finished.get(job.name) is None]
        if fresh := [job for job in waiting if not (out and storage.has_started(out / job.name))]:
            load = _with_statistics(load, fresh, out)
        save()
        attempts = (
            on_ray(load, waiting, out, execution)
            if execution.ray and waiting
            else (_attempt(load(job.dealing), job, out, execution) for job in waiting)
        )
        for job, outcome in zip(waiting, attempts, strict=True):
            if isinstance(outcome, Exception):
                errors.append(outcome)
                failures[job.name] = _shareable(job, outcome)
                save()
            else:
                records.append(outcome)
    if not records:
        raise errors[0]
    order = list(dict.fromkeys(labels.values()))
    return Study(kind, tuple(sorted(records, key=lambda r: order.index(r.label))), failures)


def _with_statistics(load: Loader, jobs: Sequence[Job], out: Path | None) -> Loader:
    """A user's data is counted and encoded once for all the runs. No grid can deal it anew."""
    if load(jobs[0].dealing).subject is None:
        return load
    data = prepared(load(()), [job.settings for job in jobs], out)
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


def _attempt(
    data: Loaded, job: Job, out: Path | None, execution: Execution
) -> RunRecord | Exception:
    try:
        return run(data, job.settings, out / job.name if out else None, execution, job.label)[0]
    except Exception as error:
        return error
    finally:
        # A run's graphs hold its copy of the examples in cycles, which would pile up.
        gc.collect()


def on_ray(
    load: Loader, jobs: Sequence[Job], out: Path | None, execution: Execution
) -> Iterator[RunRecord | Exception]:
    if execution.workers is not None:
        warnings.warn("workers is not used: Ray gives each of these runs one core.", stacklevel=2)
    orders = [
        Order(
            functools.partial(load, job.dealing),
            job.dealing,
            job.settings,
            out / job.name if out else None,
            job.label,
            job.search,
        )
        for job in jobs
    ]
    return run_on_ray(orders, execution)
