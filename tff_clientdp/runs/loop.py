"""Carries one run from its settings, or its last checkpoint, to its last round."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.sealed import SealedTable
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.spending import warn_if_weak
from tff_clientdp.runs.everyone.opening import open_sealed
from tff_clientdp.runs.execution import Execution
from tff_clientdp.runs.identity import Identity, identify
from tff_clientdp.runs.settings import MODELS, Settings
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.folder import RUN_FILES, load_checkpoint, locked, save_run
from tff_clientdp.runs.storage.records import DESCRIPTION_FILE, RunRecord, read_json, read_run
from tff_clientdp.runs.trained_model import TrainedModel

_SECONDS_BETWEEN_SAVES = 0.5
# Saving may take at most about a twentieth of the time.
_WORK_PER_SAVE = 20


def run(
    data: FederatedData | SealedTable,
    settings: Settings,
    out: Path | None,
    execution: Execution,
    label: str,
) -> tuple[RunRecord, TrainedModel | None]:
    """Trains, or resumes the run in `out`. A run that diverges stops there, and has no model.

    A round is shown only once it is saved. So whatever a crash loses, nobody has seen, and
    running those rounds again spends nothing.
    """
    with contextlib.ExitStack() as resources:
        clients, identity, saved = resources.enter_context(opened(data, settings, out, execution))

        # Only now is TensorFlow imported, so that bad settings are refused at once.
        from tff_clientdp.runs.progress import Progress
        from tff_clientdp.runs.simulation import Simulation

        simulation = resources.enter_context(Simulation(clients, identity, execution, saved))
        if identity.books and not saved:
            # What was learnt of the table is a release too, and so is shown only once it is saved.
            if out is not None:
                save_run(out, simulation.checkpoint(), simulation.record(label, out))
            for notice in clients.notices:
                print(f"note: {notice}", file=sys.stderr)
        logs = out / "tensorboard" if out and execution.tensorboard else None
        rounds = identity.plan.rounds
        progress = resources.enter_context(
            Progress(label, simulation.rounds_done, rounds, execution.progress, logs)
        )
        pause = pause_after(0)
        while True:
            due = time.monotonic() + pause
            while not simulation.is_over and time.monotonic() < due:
                simulation.run_round()
            record, began = simulation.record(label, out), time.monotonic()
            if out is not None:
                save_run(out, simulation.checkpoint(), record)
            pause = pause_after(time.monotonic() - began)
            progress.show(record)
            if simulation.is_over:
                break
        if simulation.has_diverged:
            return record, None
        model = simulation.trained_model()
        if out is not None:
            model.save(out)
    return record, model


@contextlib.contextmanager
def opened(
    data: FederatedData | SealedTable, settings: Settings, out: Path | None, execution: Execution
) -> Iterator[tuple[FederatedData, Identity, Checkpoint | None]]:
    """Holds the run's folder, and yields what the run starts or resumes from."""
    if execution.tensorboard and out is None:
        raise InputError("tensorboard logs go into the run's folder. Give out.")
    if execution.tensorboard and isinstance(data, SealedTable):
        raise InputError(
            "TensorBoard logs how long the rounds take, which follows the exact number of rows. "
            "Leave out --tensorboard (tensorboard=), or leave out --protect-everyone."
        )
    with locked(out, *RUN_FILES) if out else contextlib.nullcontext():
        saved = load_checkpoint(out) if out else None
        if isinstance(data, SealedTable):
            data, identity = open_sealed(data, settings, saved)
        else:
            data = _encoded(data, settings, saved)
            identity = identify(data, settings, saved)
        warn_if_weak(identity.plan)
        yield data, identity, saved


def _encoded(data: FederatedData, settings: Settings, saved: Checkpoint | None) -> FederatedData:
    if saved:
        return data.as_fitted(saved.fitted)
    if data.encoding and settings.model not in MODELS:
        from tff_clientdp.learning.preparation import ModelChoice, encoded_for

        return encoded_for(data, ModelChoice(settings.model))
    return data


def pause_after(seconds_saving: float) -> float:
    """Returns how many seconds to train before the next save."""
    return max(_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * seconds_saving)


def finished_record(
    data: FederatedData, settings: Settings, out: Path, label: str
) -> RunRecord | None:
    """Returns the run in `out` if it has done all that `settings` ask, and refuses another run."""
    if (saved := load_checkpoint(out)) is None:
        return None
    data = data.as_fitted(saved.fitted)
    identity, model = identify(data, settings, saved), out / DESCRIPTION_FILE
    if settings.model not in MODELS:
        from tff_clientdp.runs.simulation import Simulation

        # Only building the user's model shows whether it is still the same.
        Simulation(data, identity, Execution(), saved).close()
    # The model is written last. One that lists what is now withheld is written again.
    expected = {"rounds": identity.plan.rounds, **data.shareable}
    if identity.settings.loss == "compiled":
        expected.pop("target_scale", None)
    done = model.exists() and expected.items() <= read_json(model).items()
    return read_run(out, label) if done else None
