"""Carries out many runs on the same data, here or on Ray. One failure loses no other run."""

from __future__ import annotations

import contextlib
import gc
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from tff_clientdp.cluster import connected
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.runs.execution import Execution
from tff_clientdp.runs.loop import finished_record, run
from tff_clientdp.runs.settings import Settings
from tff_clientdp.runs.storage.folder import discard_report, locked, write_json
from tff_clientdp.runs.storage.records import FORMAT, STUDY_FILE, SUMMARY_FILE, RunRecord, Study

_LONGEST_NAME = 200


@dataclass(frozen=True)
class Job:
    label: str
    settings: Settings
    repeat: int = 0

    @property
    def name(self) -> str:
        """The run's folder. It numbers the repeat, because the seed must stay secret."""
        words = re.sub(r"[^\w.+]+", "-", self.label).strip("-.")
        if len(words) > _LONGEST_NAME:
            words = f"{words[:_LONGEST_NAME]}-{zlib.crc32(words.encode()):08x}"
        return f"{words}_{self.repeat + 1}"


def repeated(jobs: Sequence[Job], repeats: int) -> list[Job]:
    """Returns each job `repeats` times. Seeded repeats take the seeds that follow the first."""

    def again(job: Job, repeat: int) -> Job:
        seed = None if job.settings.seed is None else job.settings.seed + repeat
        return Job(job.label, replace(job.settings, seed=seed), repeat)

    return [again(job, repeat) for repeat in range(repeats) for job in jobs]


def run_jobs(
    kind: str, data: FederatedData, jobs: Sequence[Job], out: Path | None, execution: Execution
) -> Study:
    labels = {job.name: job.label for job in jobs}
    if len(labels) < len(jobs):
        raise InputError("Two runs have the same settings. Give each value once.")
    if out and (out / SUMMARY_FILE).exists():
        raise InputError(f"{out} holds a single run. Choose another folder.")
    records: list[RunRecord] = []
    failures: dict[str, str] = {}
    errors: list[Exception] = []

    def save() -> None:
        if out:
            discard_report(out)
            study = {"format": FORMAT, "kind": kind, "labels": labels, "failures": failures}
            write_json(out / STUDY_FILE, study)

    with locked(out) if out else contextlib.nullcontext():
        # Asking first refuses a folder with other settings before anything in it is rewritten.
        finished = {job.name: _finished(data, job, out) for job in jobs}
        records += filter(None, finished.values())
        waiting = [job for job in jobs if finished[job.name] is None]
        save()
        attempts = _on_ray if execution.ray and waiting else _in_process
        for job, outcome in zip(waiting, attempts(data, waiting, out, execution), strict=True):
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


def _shareable(job: Job, error: Exception) -> str:
    """Only our own messages go into reports, since TensorFlow's may quote a client's values."""
    if isinstance(error, InputError):
        return str(error)
    warnings.warn(f"{job.name} failed: {error}", stacklevel=2)
    return f"{type(error).__name__}. Its text was shown as a warning, and is not kept."


def _finished(data: FederatedData, job: Job, out: Path | None) -> RunRecord | None:
    return finished_record(data, job.settings, out / job.name, job.label) if out else None


def _attempt(
    data: FederatedData, job: Job, out: Path | None, execution: Execution
) -> RunRecord | Exception:
    try:
        return run(data, job.settings, out / job.name if out else None, execution, job.label)[0]
    except Exception as error:
        return error
    finally:
        # A run's graphs hold its copy of the examples in cycles, which would pile up.
        gc.collect()


def _in_process(
    data: FederatedData, jobs: Sequence[Job], out: Path | None, execution: Execution
) -> Iterator[RunRecord | Exception]:
    return (_attempt(data, job, out, execution) for job in jobs)


def _on_ray(
    data: FederatedData, jobs: Sequence[Job], out: Path | None, execution: Execution
) -> Iterator[RunRecord | Exception]:
    """Gives each run a core. Ray reruns one whose worker dies, and it resumes from its folder."""
    on_one_core = replace(execution, ray=None, workers=1, progress=False)
    with connected(execution.ray or "local") as ray:
        attempt, shared = ray.remote(num_cpus=1, max_retries=3)(_attempt), ray.put(data)
        folder = out.resolve() if out else None
        pending = [attempt.remote(shared, job, folder, on_one_core) for job in jobs]
        for outcome in tqdm(pending, desc="runs", disable=not execution.progress):
            try:
                yield ray.get(outcome)
            except ray.exceptions.RayError as error:
                yield error
