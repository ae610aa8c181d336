"""A node's half of a run on Ray: it trains and reports, and neither saves nor shows."""

import contextlib
import gc
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tff_clientdp.cluster.payload import Payload
from tff_clientdp.data.population import FederatedData
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.records import RunRecord


class Stage(NamedTuple):
    """A run after some rounds. Only its first checkpoint carries the frozen weights."""

    checkpoint: Checkpoint | None
    record: RunRecord
    is_over: bool


class Runner:
    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self._warnings: list[tuple[str, type[Warning]]] = []

    def start(self, data: FederatedData, payload: Payload) -> None:
        from tff_clientdp.runs.simulation import Simulation

        self._scratch = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        identity, execution, saved, model_file = payload.open()
        if model_file is not None:
            model = self._model_here(identity.settings.model, model_file)
            identity = replace(identity, settings=replace(identity.settings, model=model))
        with self._noting_warnings():
            simulation = Simulation(data, identity, execution, saved)
        self._simulation, self._is_first = self._resources.enter_context(simulation), True

    def advance(self, seconds: float | None, label: str, is_saved: bool) -> Stage:
        """With no `seconds`, it only reports."""
        simulation = self._simulation
        with self._noting_warnings():
            if seconds is not None:
                simulation.advance(seconds)
            record = simulation.record(label, None)
        checkpoint = simulation.checkpoint() if is_saved else None
        if checkpoint and not self._is_first:
            checkpoint = replace(checkpoint, frozen=())
        self._is_first = False
        return Stage(checkpoint, record, simulation.is_over and seconds is not None)

    def model_files(self) -> dict[str, bytes]:
        return self._simulation.trained_model().files()

    def finish(self) -> list[tuple[str, type[Warning]]]:
        """Drops the run, however it ended, and returns its warnings."""
        self._resources.close()
        vars(self).pop("_simulation", None)
        # A run's graphs hold its copy of the examples in cycles, which would pile up.
        gc.collect()
        noted, self._warnings = self._warnings, []
        return list(dict.fromkeys(noted))

    def _model_here(self, reference: str, content: bytes) -> str:
        """Prefers the node's own copy of FILE.py, which may have other files beside it."""
        path, _, name = reference.rpartition(":")
        with contextlib.suppress(OSError):
            if Path(path).read_bytes() == content:
                return reference
        (copy := self._scratch / Path(path).name).write_bytes(content)
        return f"{copy}:{name}"

    @contextlib.contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            try:
                yield
            finally:
                self._warnings += [(str(each.message), each.category) for each in caught]
