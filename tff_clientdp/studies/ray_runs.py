"""The driver's half of runs on Ray. It alone holds, reads and writes their folders."""

import contextlib
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from tff_clientdp.cluster.actor_pool import ActorPool, Worker, WorkerLostError, actors_at
from tff_clientdp.cluster.payload import Payload
from tff_clientdp.data.sources import Loaded
from tff_clientdp.errors import InputError
from tff_clientdp.models import MODELS
from tff_clientdp.privacy.choices import parts_of
from tff_clientdp.privacy.plan import Search
from tff_clientdp.runs.loop import opened, pause_after
from tff_clientdp.runs.run_spec import RunSpec
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.records import RunRecord
from tff_clientdp.studies.runner import Runner

_MOST_LOSSES = 4

# It yields each call that it makes to its worker, and is sent the answer.
_Steps = Generator[Any, Any, RunRecord]


class Order(NamedTuple):
    """One run. Orders with equal `dealing` load the same data."""

    load: Callable[[], Loaded]
    dealing: object
    settings: Settings
    out: Path | None
    label: str
    search: Search | None = None


def run_on_ray(orders: Sequence[Order], execution: Execution) -> Iterator[RunRecord | Exception]:
    """Gives each run a core, and yields their outcomes in order."""
    with (
        actors_at(execution.ray or "local", Runner, len(orders)) as actors,
        contextlib.closing(_Dispatcher(actors, orders, execution)) as dispatcher,
    ):
        for number in tqdm(range(len(orders)), desc="runs", disable=not execution.progress):
            while number not in dispatcher.outcomes:
                dispatcher.step()
            yield dispatcher.outcomes[number]


class _Call(NamedTuple):
    """What an answer is awaited for. A call without a run asks whether its worker is there."""

    worker: Worker
    run: tuple[int, _Steps] | None = None


class _Dispatcher:
    """Serves all the runs from one thread. One whose worker is lost resumes from its folder."""

    def __init__(self, actors: ActorPool, orders: Sequence[Order], execution: Execution) -> None:
        self.outcomes: dict[int, RunRecord | Exception] = {}
        self._actors, self._orders = actors, orders
        self._execution = replace(execution, ray=None, workers=1, progress=False)
        self._waiting = deque(range(len(orders)))
        self._losses: Counter[int] = Counter()
        self._calls: dict[Any, _Call] = {}
        self._data: dict[object, Any] = {}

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
            self._go_on(worker, number, self._attempt(worker.actor, self._orders[number]), None)

    def close(self) -> None:
        for _, steps in filter(None, (call.run for call in self._calls.values())):
            steps.close()

    def _go_on(self, worker: Worker, number: int, steps: _Steps, answer: Any) -> None:
        try:
            call = steps.throw(answer) if isinstance(answer, Exception) else steps.send(answer)
            self._calls[call] = _Call(worker, (number, steps))
        except StopIteration as end:
            self.outcomes[number] = end.value
        except Exception as error:
            self.outcomes[number] = error

    def _put_back(self, number: int, steps: _Steps) -> None:
        steps.close()
        self._losses[number] += 1
        order = self._orders[number]
        if (
            order.out is None
            and parts_of(order.settings.sampling, order.settings.choices).noise.by_clients
        ):
            self.outcomes[number] = InputError(
                "The run's Ray worker died, and an untrusted server must not get its rounds twice. "
                "Give out, so that such a run can resume."
            )
        elif self._losses[number] < _MOST_LOSSES:
            self._waiting.appendleft(number)
        else:
            self.outcomes[number] = InputError(
                f"The run's Ray worker died {_MOST_LOSSES} times, as it would for lack of memory. "
                "Start the nodes with a lower --num-cpus, or make the run smaller."
            )

    def _attempt(self, runner: Any, order: Order) -> _Steps:
        try:
            record = yield from self._run(runner, order)
        except Exception:
            _warn((yield runner.finish.remote()))
            raise
        _warn((yield runner.finish.remote()))
        return record

    def _run(self, runner: Any, order: Order) -> _Steps:
        """As `runs.loop.run`: a round is shown only once it is saved here."""
        out, execution = order.out, self._execution
        with (
            opened(order.load(), order.settings, out, execution, order.search) as (
                data,
                run_spec,
                saved,
            ),
            _board(order, execution, run_spec, saved) as show,
        ):
            if (key := (order.dealing, run_spec.data, id(data.statistics))) not in self._data:
                self._data[key] = self._actors.ray.put(replace(data, refit=None, records=None))
            yield runner.start.remote(self._data[key], _parcel(run_spec, execution, saved))
            # What an untrusted server will see is recorded before it is sent.
            pause = None if run_spec.plan.noise.by_clients else pause_after(0)
            frozen, is_over = (), False
            while not is_over:
                checkpoint, record, is_over = yield runner.advance.remote(
                    pause, order.label, out is not None
                )
                began = time.monotonic()
                if out is not None:
                    frozen = frozen or checkpoint.frozen
                    storage.save_run(out, replace(checkpoint, frozen=frozen), record)
                # The driver saves for every worker.
                pause = pause_after((time.monotonic() - began) * len(self._actors.workers))
                show(record)
            if out is not None and not record.summary["diverged"]:
                record = storage.finish_run(out, record, (yield runner.model_files.remote()))
        return replace(record, folder=out)


def _parcel(run_spec: RunSpec, execution: Execution, saved: Checkpoint | None) -> Payload:
    model = run_spec.settings.model
    if not isinstance(model, str) or model in MODELS:
        return Payload.of((run_spec, execution, saved, None))
    path = Path(model.rpartition(":")[0])
    if not path.is_file():
        raise InputError(f"The model file {path} doesn't exist.")
    return Payload.of((run_spec, execution, saved, path.read_bytes()), str(path))


@contextlib.contextmanager
def _board(
    order: Order, execution: Execution, run_spec: RunSpec, saved: Checkpoint | None
) -> Iterator[Callable[[RunRecord], None]]:
    """The driver imports TensorFlow only if it is to write TensorBoard's logs."""
    if order.out is None or not execution.tensorboard:
        yield lambda record: None
        return
    from tff_clientdp.runs.progress import Progress

    done, logs = saved.rounds_done if saved else 0, order.out / "tensorboard"
    with Progress(order.label, done, run_spec.plan.rounds, False, logs) as progress:
        yield progress.show


def _warn(noted: list[tuple[str, type[Warning]]]) -> None:
    for text, category in noted:
        warnings.warn(text, category, stacklevel=2)
