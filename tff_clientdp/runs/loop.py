"""Carries one run from its settings, or its last checkpoint, to its last round."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.sources import Loaded
from tff_clientdp.errors import InputError
from tff_clientdp.models import MODELS
from tff_clientdp.privacy.accounting.spending import warn_if_weak
from tff_clientdp.privacy.plan import Search
from tff_clientdp.runs.protection import as_stored, prepared
from tff_clientdp.runs.run_spec import RunSpec, identify
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.folder import (
    RUN_FILES,
    finish_run,
    has_model,
    load_checkpoint,
    locked,
    save_run,
)
from tff_clientdp.runs.storage.records import (
    DESCRIPTION_FILE,
    MODEL_FILE,
    RunRecord,
    read_json,
    read_run,
)
from tff_clientdp.runs.trained_model import TrainedModel

_SECONDS_BETWEEN_SAVES = 0.5
# Saving may take at most about a twentieth of the time.
_WORK_PER_SAVE = 20


def run(
    data: Loaded,
    settings: Settings,
    out: Path | None,
    execution: Execution,
    label: str,
    search: Search | None = None,
) -> tuple[RunRecord, TrainedModel | None]:
    """Trains, or resumes the run in `out`. A run that diverges stops there, and has no model.

    A round is shown only once it is saved. So whatever a crash loses, nobody has seen, and
    running those rounds again spends nothing.
    """
    with contextlib.ExitStack() as resources:
        clients, run_spec, saved = resources.enter_context(
            opened(data, settings, out, execution, search)
        )

        # Only now is TensorFlow imported, so that bad settings are refused at once.
        from tff_clientdp.runs.progress import Progress
        from tff_clientdp.runs.simulation import Simulation

        simulation = resources.enter_context(Simulation(clients, run_spec, execution, saved))
        if saved and out and _is_finished(clients, run_spec, out):
            # Someone may have signed for these files, so they stay as they are.
            model = simulation.trained_model()
            model.keras.load_weights(out / MODEL_FILE)
            return read_run(out, label), model
        if out is not None and run_spec.plan.noise.by_clients:
            save_run(out, simulation.checkpoint(), simulation.record(label, out))
        logs = out / "tensorboard" if out and execution.tensorboard else None
        rounds = run_spec.plan.rounds
        progress = resources.enter_context(
            Progress(label, simulation.rounds_done, rounds, execution.progress, logs)
        )
        pause = pause_after(0)
        while True:
            simulation.advance(pause)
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
            record = finish_run(out, record, model.files())
    return record, model


@contextlib.contextmanager
def opened(
    data: Loaded, settings: Settings, out: Path | None, execution: Execution, search: Search | None
) -> Iterator[tuple[FederatedData, RunSpec, Checkpoint | None]]:
    """Holds the run's folder, and yields what the run starts or resumes from."""
    if execution.tensorboard and out is None:
        raise InputError("tensorboard logs go into the run's folder. Give out.")
    with locked(out, *RUN_FILES) if out else contextlib.nullcontext():
        saved = load_checkpoint(out) if out else None
        data = as_stored(data, saved) if saved else prepared(data, [settings], out)
        run_spec = identify(data, settings, saved, search)
        warn_if_weak(run_spec.plan)
        if data.protected and settings.eval_every:
            unused = "eval_every is not used: protected clients give scores only at the end."
            warnings.warn(unused, stacklevel=2)
        yield data, run_spec, saved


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
        expected.pop("target_scale", None)
    return has_model(out) and expected.items() <= read_json(out / DESCRIPTION_FILE).items()
