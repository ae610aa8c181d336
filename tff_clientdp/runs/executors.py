"""Carries out many runs, here or on Ray. The driver alone reads and writes their folders."""

import contextlib
import tempfile
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from tff_clientdp.cluster.actor_pool import ActorPool, Worker, WorkerLostError, actors_at
from tff_clientdp.cluster.payload import Payload
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError, InterruptionError
from tff_clientdp.privacy.mechanisms import parts_of
from tff_clientdp.runs.loop import Job, Loader, Runner, Stage, Steps, Trained, run, steps
from tff_clientdp.runs.run_spec import RunSpec
from tff_clientdp.runs.settings import Execution

_MOST_LOSSES = 4


def carry_out(
    load: Loader, jobs: Sequence[Job], folder: Path | None, execution: Execution
) -> Iterator[Trained | Exception]:
    """Yields the jobs' outcomes in order. Each run has a folder of its own inside `folder`."""
    if not (execution.ray and jobs):
        for job in jobs:
            try:
                yield run(load(job.dealing), job, folder and folder / job.name, execution)
            except Exception as error:
                yield error
        return
    if execution.workers is not None:
        warnings.warn("workers is not used: Ray gives each of these runs one core.", stacklevel=2)
    with (
        actors_at(execution.ray, RunnerOnNode, len(jobs)) as actors,
        contextlib.closing(_Dispatcher(actors, load, jobs, folder, execution)) as dispatcher,
    ):
        for number in tqdm(range(len(jobs)), desc="runs", disable=not execution.progress):
            while number not in dispatcher.outcomes:
                dispatcher.step()
            yield dispatcher.outcomes[number]


class RunnerOnNode(Runner):
    """Serves one run after another, and keeps their warnings for the driver."""

    _caught: Sequence[warnings.WarningMessage] = ()

    def receive(self, data: FederatedData, payload: Payload) -> None:
        self._caught = self._resources.enter_context(warnings.catch_warnings(record=True))
        run_spec, execution, saved, model_file = payload.open()
        if model_file is not None:
            model = self._model_here(run_spec.settings.model, model_file)
            run_spec = replace(run_spec, settings=replace(run_spec.settings, model=model))
        self.start(data, run_spec, execution, saved)

    def advance(self, seconds: float | None, label: str, is_saved: bool) -> Stage:
        """Only the first checkpoint carries the frozen weights."""
        is_later, stage = self.has_advanced, super().advance(seconds, label, is_saved)
        if stage.checkpoint and is_later:
            return stage._replace(checkpoint=replace(stage.checkpoint, frozen=()))
        return stage

    def finish(self) -> list[tuple[str, type[Warning]]]:
        """Drops the run, however it ended, and returns its warnings."""
        self.close()
        caught, self._caught, self.has_advanced = self._caught, (), False
        return list(dict.fromkeys((str(each.message), each.category) for each in caught))

    def _model_here(self, reference: str, content: bytes) -> str:
        """Prefers the node's own copy of FILE.py, which may have other files beside it."""
        path, _, name = reference.rpartition(":")
        with contextlib.suppress(OSError):
            if Path(path).read_bytes() == content:
                return reference
        copy = Path(self._resources.enter_context(tempfile.TemporaryDirectory()), Path(path).name)
        copy.write_bytes(content)
        return f"{copy}:{name}"


class _Remote:
    """A `RunnerOnNode` as the loop calls it. Each method returns a pending answer."""

    def __init__(self, actor: Any, send: Callable[[FederatedData, RunSpec], Any]) -> None:
        self._actor, self._send = actor, send
        self.advance, self.model_files = actor.advance.remote, actor.model_files.remote

    def start(self, data: FederatedData, run_spec: RunSpec, *others: Any) -> Any:
        path = run_spec.settings.model_file
        if path and not path.is_file():
            raise InputError(f"The model file {path} doesn't exist.")
        files = [str(path)] if path else []
        payload = Payload.of((run_spec, *others, path and path.read_bytes()), *files)
        return self._actor.receive.remote(self._send(data, run_spec), payload)


class _Call(NamedTuple):
    """What an answer is awaited for. A call without a run asks whether its worker is there."""

    worker: Worker
    run: tuple[int, Steps] | None = None


class _Dispatcher:
    """Serves all the runs from one thread. One whose worker is lost resumes from its folder."""

    def __init__(
        self,
        actors: ActorPool,
        load: Loader,
        jobs: Sequence[Job],
        folder: Path | None,
        execution: Execution,
    ) -> None:
        self.outcomes: dict[int, Trained | Exception] = {}
        self._actors, self._load, self._jobs, self._folder = actors, load, jobs, folder
        self._execution = replace(execution, ray=None, workers=1, progress=False)
        self._waiting = deque(range(len(jobs)))
        self._losses: Counter[int] = Counter()
        self._calls: dict[Any, _Call] = {}
        self._sent: dict[object, Any] = {}

    def step(self) -> None:
        """Waits for one answer, and acts on it."""
        busy = {call.worker for call in self._calls.values()}
        for worker in self._actors.workers if self._waiting else ():
            if worker not in busy:
                self._calls[worker.actor.finish.remote()] = _Call(worker)
        (ready,), _ = self._actors.ray.wait(list(self._calls))
        worker, run = self._calls.pop(ready)
        try:
            answer = self._actors.result(ready)
        except WorkerLostError:
            if run:
                self._put_back(*run)
            self._actors.replace(worker)
            return
        except Exception as error:
            if not run:
                raise
            answer = error
        if run:
            self._go_on(worker, *run, answer)
        elif self._waiting:
            worker.restarts, number = 0, self._waiting.popleft()
            self._go_on(worker, number, self._attempt(worker.actor, self._jobs[number]), None)

    def close(self) -> None:
        for _, loop in filter(None, (call.run for call in self._calls.values())):
            loop.close()

    def _go_on(self, worker: Worker, number: int, loop: Steps, answer: Any) -> None:
        try:
            call = loop.throw(answer) if isinstance(answer, Exception) else loop.send(answer)
            self._calls[call] = _Call(worker, (number, loop))
        except StopIteration as end:
            self.outcomes[number] = end.value, None
        except Exception as error:
            self.outcomes[number] = error

    def _put_back(self, number: int, loop: Steps) -> None:
        loop.close()
        self._losses[number] += 1
        settings = self._jobs[number].settings
        if self._folder is None and parts_of(settings.sampling, settings.choices).noise.by_clients:
            self.outcomes[number] = InputError(
                "The run's Ray worker died, and an untrusted server must not get its rounds twice. "
                "Give out, so that such a run can resume."
            )
        elif self._losses[number] < _MOST_LOSSES:
            self._waiting.appendleft(number)
        else:
            self.outcomes[number] = InterruptionError(
                f"The run's Ray worker died {_MOST_LOSSES} times, as it would for lack of memory. "
                "Start the nodes with a lower --num-cpus, or make the run smaller."
            )

    def _attempt(self, actor: Any, job: Job) -> Steps:
        def send(data: FederatedData, run_spec: RunSpec) -> Any:
            if (key := (job.dealing, run_spec.data, id(data.statistics))) not in self._sent:
                self._sent[key] = self._actors.ray.put(replace(data, source=None, records=None))
            return self._sent[key]

        out, runner = self._folder and self._folder / job.name, _Remote(actor, send)
        try:
            peers, data = len(self._actors.workers), self._load(job.dealing)
            outcome = yield from steps(data, job, out, self._execution, runner, peers)
        except Exception:
            _warn((yield actor.finish.remote()))
            raise
        _warn((yield actor.finish.remote()))
        return outcome


def _warn(noted: list[tuple[str, type[Warning]]]) -> None:
    for text, category in noted:
        warnings.warn(text, category, stacklevel=2)
