"""The one loop, which carries a run from its settings, or its last checkpoint, to its last round.

A `Runner` trains, and the loop alone saves and shows. So the runner may be on another machine.
"""

import contextlib
import functools
import gc
import math
import re
import time
import warnings
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from tqdm import tqdm

from tff_clientdp.data.built_in import Loaded
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.models import MODELS
from tff_clientdp.privacy.accounting.spending import warn_if_weak
from tff_clientdp.privacy.plan import Search
from tff_clientdp.runs.protection import as_stored, prepared
from tff_clientdp.runs.run_spec import RunSpec, identify
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.budget_file import Account, is_charged
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.folder import has_model
from tff_clientdp.runs.storage.records import (
    DESCRIPTION_FILE,
    RunRecord,
    read_json,
    read_run,
)
from tff_clientdp.runs.trained_model import TrainedModel

_MOST_UNCOLLECTED = 2**26
_SECONDS_BETWEEN_SAVES = 0.5
# Saving may take at most about a twentieth of the time.
_WORK_PER_SAVE = 20
# It yields what each call to its runner returned, and is sent that call's answer.
Steps = Generator[Any, Any, RunRecord]
# A run that diverged, or that ran on another machine, has no model here.
Trained = tuple[RunRecord, TrainedModel | None]

# The options of `load_data` that a grid sets for one run.
Dealing = tuple[tuple[str, Any], ...]

Loader = Callable[[Dealing], Loaded]

_LONGEST_NAME = 200


@dataclass(frozen=True)
class Job:
    """One run of several. `search` is the one that it is part of, and `account` pays for it."""

    label: str
    settings: Settings
    dealing: Dealing = ()
    repeat: int = 0
    search: Search | None = None
    account: Account | None = None

    @property
    def name(self) -> str:
        """The run's folder. It numbers the repeat, because the seed must stay secret."""
        return f"{folder_name(self.label)}_{self.repeat + 1}"


def folder_name(label: str) -> str:
    words = re.sub(r"[^\w.+]+", "-", label).strip("-.")
    if len(words) > _LONGEST_NAME:
        return f"{words[:_LONGEST_NAME]}-{zlib.crc32(words.encode()):08x}"
    return words


class Stage(NamedTuple):
    """A run after some rounds."""

    checkpoint: Checkpoint | None
    record: RunRecord
    is_over: bool


class Runner:
    """Trains one run, and reports on it."""

    # The bytes that this process's runs have held since their garbage was last collected.
    _uncollected = 0

    def __init__(self) -> None:
        self.has_advanced, self._resources = False, contextlib.ExitStack()

    def start(
        self, data: FederatedData, run_spec: RunSpec, execution: Execution, saved: Checkpoint | None
    ) -> None:
        # Only now is TensorFlow imported, so that bad settings are refused at once.
        from tff_clientdp.runs.simulation import Simulation

        self._simulation = Simulation(data, run_spec, execution, saved)
        self._resources.enter_context(self._simulation)
        model, task = self._simulation.model, self._simulation.model.task
        arrays = task.features, task.labels, model.first_weights, *task.frozen
        held = sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays)
        Runner._uncollected += held + _MOST_UNCOLLECTED // (1 if model.is_pretrained else 8)

    def close(self) -> None:
        self._resources.close()
        for name in ("_simulation", "model"):
            vars(self).pop(name, None)
        # A run's graphs hold its copy of the examples in cycles, which would pile up. But
        # searching for them takes as long as a small run.
        if Runner._uncollected >= _MOST_UNCOLLECTED:
            Runner._uncollected = 0
            gc.collect()

    def advance(self, seconds: float | None, label: str, is_saved: bool) -> Stage:
        """With no `seconds`, it only reports."""
        simulation, self.has_advanced = self._simulation, True
        if seconds is not None:
            simulation.advance(seconds)
        checkpoint = simulation.checkpoint() if is_saved else None
        return Stage(
            checkpoint, simulation.record(label), simulation.is_over and seconds is not None
        )

    @functools.cached_property
    def model(self) -> TrainedModel:
        return self._simulation.trained_model()

    def model_files(self) -> dict[str, bytes]:
        return self.model.files()


def run(data: Loaded, job: Job, out: Path | None, execution: Execution) -> Trained:
    """Trains in this process, or resumes the run in `out`. A run that diverges stops there."""
    runner = Runner()
    loop = steps(data, job, out, execution, runner)
    with contextlib.closing(runner), contextlib.closing(loop):
        try:
            answer = next(loop)
            while True:
                answer = loop.send(answer)
        except StopIteration as end:
            record = end.value
        model = None if record.summary.get("diverged") else runner.model
        if model and out and not runner.has_advanced:
            model.network.load(storage.weights_in(out).read_bytes())
    return record, model


def steps(
    data: Loaded, job: Job, out: Path | None, execution: Execution, runner: Any, peers: int = 1
) -> Steps:
    """Holds the run's folder, and saves what `runner` trains. `peers` is how many it saves for.

    A round is shown only once it is saved. So whatever a crash loses, nobody has seen, and
    running those rounds again spends nothing.
    """
    if execution.tensorboard and out is None:
        raise InputError("tensorboard logs go into the run's folder. Give out.")
    with storage.locked(out, *storage.RUN_FILES):
        saved = storage.load_checkpoint(out) if out else None
        account = job.account
        data = (
            as_stored(data, saved, out)
            if saved
            else prepared(data, [job.settings], out, account=account)
        )
        if saved and out and (out / DESCRIPTION_FILE).exists():
            # Whoever uses this model counts on the type of its predictions.
            as_text = read_json(out / DESCRIPTION_FILE).get("labels_are_text", True)
            data = replace(data, labels_are_text=as_text)
        run_spec = identify(
            data, job.settings, saved, job.search, account.filter if account else None
        )
        warn_if_weak(run_spec.plan)
        if data.protected and job.settings.eval_every:
            unused = "eval_every is not used: protected clients give scores only at the end."
            warnings.warn(unused, stacklevel=2)
        yield runner.start(data, run_spec, execution, saved)
        is_finished = bool(saved and out and _is_finished(data, run_spec, out))
        if account:
            account.charge(run_spec.plan, out, is_finished)
        elif out and is_charged(out) and not is_finished:
            raise InputError(f"The run in {out} is charged to a budget. Give its --budget again.")
        if out and is_finished:
            if account:
                account.finish(out)
            # Someone may have signed for these files, so they stay as they are.
            return read_run(out, job.label)
        # What an untrusted server will see is recorded before it is sent.
        pause, is_over = None if run_spec.plan.noise.by_clients else pause_after(0), False
        logs = out / "tensorboard" if out and execution.tensorboard else None
        rounds = saved.rounds_done if saved else 0, run_spec.plan.rounds
        with Progress(job.label, *rounds, execution.progress, logs) as progress:
            while not is_over:
                checkpoint, record, is_over = yield runner.advance(pause, job.label, bool(out))
                began = time.monotonic()
                if out:
                    storage.save_run(out, checkpoint, record)
                pause = pause_after((time.monotonic() - began) * peers)
                progress.show(record)
        if out and not record.summary["diverged"]:
            record = storage.finish_run(out, record, (yield runner.model_files()))
            if account:
                account.finish(out)
    return replace(record, folder=out)


def pause_after(seconds_saving: float) -> float:
    """Returns how many seconds to train before the next save."""
    return max(_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * seconds_saving)


def finished_record(
    data: Loaded, settings: Settings, saved: Checkpoint, out: Path, label: str
) -> RunRecord | None:
    """Returns the run in `out` if it has done all that `settings` ask, and refuses another run."""
    data = as_stored(data, saved)
    run_spec = identify(data, settings, saved)
    if settings.model not in MODELS:
        from tff_clientdp.runs.simulation import Simulation

        # Only building the user's model shows whether it is still the same.
        Simulation(data, run_spec, Execution(), saved).close()
    return read_run(out, label) if _is_finished(data, run_spec, out) else None


def _is_finished(data: FederatedData, run_spec: RunSpec, out: Path) -> bool:
    # The model is written last. One that lists what is now withheld is written again.
    expected = {"rounds": run_spec.plan.rounds, **data.shareable}
    if run_spec.settings.loss == "compiled":
        expected.pop("classes", None)  # Such a model may number them otherwise.
    return has_model(out) and expected.items() <= read_json(out / DESCRIPTION_FILE).items()


class Progress(contextlib.AbstractContextManager):
    def __init__(
        self, label: str, done: int, rounds: int, visible: bool, tensorboard: Path | None
    ) -> None:
        self._shown = done
        self._bar = tqdm(
            desc=label,
            initial=done,
            total=rounds,
            disable=not visible,
            bar_format="{desc:<14} {bar:20} round {n}/{total}{postfix} [{elapsed}<{remaining}]",
        )
        self._logs = tensorboard

    def show(self, record: RunRecord) -> None:
        summary = record.summary
        figures = {
            "accuracy": summary["accuracy"],
            "RMSE": summary["rmse"],
            "ε": _rounded_up(summary["epsilon"]),
            "nominal ε": _rounded_up(summary["nominal_epsilon"]),
            "clip norm": summary["clip_norm"],
        }
        known = [f"{name} {value:.3g}" for name, value in figures.items() if value is not None]
        self._bar.set_postfix_str(", ".join(known), refresh=False)
        self._bar.update(summary["rounds"] - self._shown)
        if self._logs:
            _log(self._logs, record.rounds[self._shown :])
        self._shown = summary["rounds"]

    def __exit__(self, *error: object) -> None:
        self._bar.close()


def _rounded_up(epsilon: float | None) -> float | None:
    return epsilon and float(Context(3, ROUND_CEILING).create_decimal(repr(epsilon)))


def _log(folder: Path, rounds: pd.DataFrame) -> None:
    """TensorFlow's own writer would note the machine's name, and when each round ended."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "events.out.tfevents.0.rounds").open("ab") as file:
        for number, row in rounds.set_index("round").iterrows():
            values = [Summary.Value(tag=name, simple_value=x) for name, x in row.dropna().items()]
            event = Event(step=number, summary=Summary(value=values))
            RecordWriter(file).write(event.SerializeToString())
