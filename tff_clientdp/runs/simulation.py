"""A run in memory: its model and engine, advanced one round at a time."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import tree

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.learning.algorithm import Algorithm
from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.learning.draws import Drawer
from tff_clientdp.learning.engines import Engine, open_engine
from tff_clientdp.learning.fingerprint import digest
from tff_clientdp.learning.mechanism import Mechanism, Release
from tff_clientdp.learning.models import ModelChoice
from tff_clientdp.learning.optimizer import ServerOptimizer
from tff_clientdp.learning.preparation import PreparedModel
from tff_clientdp.learning.runtime import Cores, seed_models
from tff_clientdp.runs.execution import Execution
from tff_clientdp.runs.identity import Identity, check_model
from tff_clientdp.runs.recording import Subject, rounds_table, summarise
from tff_clientdp.runs.scoring.appraisal import appraise, as_json
from tff_clientdp.runs.scoring.predictions import Predictions, predictions_for
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.records import RunRecord
from tff_clientdp.runs.trained_model import TrainedModel
from tff_clientdp.runs.tuning import Course, Tuning

_DEFAULT_EVALUATIONS = 50
_WILD_OUTPUT = 1e5


class Simulation(contextlib.ExitStack):
    """Use it in a `with` block, which ends its threads and its engine."""

    def __init__(
        self,
        data: FederatedData,
        identity: Identity,
        execution: Execution,
        saved: Checkpoint | None = None,
    ) -> None:
        super().__init__()
        self._data, self._execution, settings = data, execution, identity.settings
        self._cores = self.enter_context(Cores(None if execution.ray else execution.workers))
        if settings.seed is not None:
            seed_models(int(identity.secret.generator("model").integers(2**31)))
        choice = ModelChoice(
            settings.model,
            tuple(settings.hidden or ()),
            settings.coarse_features,
            settings.client_loss == "sum",
        )
        self.model = PreparedModel(data, choice, self._cores, identity.plan.clipping.bounds_updates)
        if saved is not None:
            self.model.use_frozen(saved.frozen)
        task, self._fingerprint = self.model.task, self.model.fingerprint()
        self._frozen_file = f"frozen-{digest(task.frozen)}.npz" if task.frozen else None
        self.identity = identity.for_model(task.size)
        self.algorithm = _algorithm(self.identity, len(task.shapes))
        size = task.size + self.algorithm.mechanism.statistics
        self._drawer = Drawer(identity.secret, size, self._cores)
        self._tuning = Tuning(data, self.identity)
        self._course = Course(self._tuning.first_weights(self.model.first_weights))
        self._server = self.algorithm.initial_state(self._course.average)
        self._history: dict[str, np.ndarray] = defaultdict(
            lambda: np.full(identity.plan.rounds, np.nan)
        )
        if saved is not None:
            self._restore(saved)

    @property
    def rounds_done(self) -> int:
        return int(self._server.mechanism.rounds_done)

    @property
    def has_diverged(self) -> bool:
        return bool((self._history["diverged"] == 1).any())

    @property
    def is_over(self) -> bool:
        return self.has_diverged or self.rounds_done == self.identity.plan.rounds

    @property
    def weights(self) -> np.ndarray:
        """Those that are scored and saved."""
        return self._tuning.model_weights(self._course, self._server)

    def run_round(self) -> Release:
        settings, rounds, index = (
            self.identity.settings,
            self.identity.plan.rounds,
            self.rounds_done,
        )
        self._drawer.start(index)
        draws = functools.partial(self._drawer.take, index)
        stepped, release = self._engine.step(self._server, self._cohort(index), draws)
        self._course, self._server = self._tuning.follow(self._course, self._server, stepped)
        eval_every = settings.eval_every or math.ceil(rounds / _DEFAULT_EVALUATIONS)
        is_scored = (index + 1) % eval_every == 0 or index + 1 == rounds
        scores = self._scores() if is_scored or not np.isfinite(self._server.weights).all() else {}
        for name, value in (release.measurements | scores).items():
            self._history[name][index] = value
        return release

    def checkpoint(self) -> Checkpoint:
        identity, plan = self.identity, self.identity.plan
        state = {
            "server": self._server,
            "course": self._course,
            "history": self._history_so_far(),
        }
        return Checkpoint(
            asked=identity.asked,
            settings=identity.settings.as_json(),
            clients=plan.clients,
            clients_per_round=plan.clients_per_round,
            noise_multipliers=plan.noise_multipliers,
            data=identity.data,
            fitted=self._data.fitted,
            model=self._fingerprint,
            frozen_file=self._frozen_file,
            state={"/".join(path): leaf for path, leaf in tree.flatten_with_path(state)},
            frozen=self.model.task.frozen,
        )

    def record(self, label: str, folder: Path | None) -> RunRecord:
        task, bound = self.model.task, self.algorithm.mechanism.statistic_bound
        facts = (*self._data.public_facts, task.objective.sentence, *self._tuning.facts)
        rounds = rounds_table(self.identity, self.rounds_done, self._history_so_far())
        scores: dict[str, Any] = {"diverged": self.has_diverged}
        if self.is_over and not self.has_diverged:
            scores |= appraise(self._predictions(self.weights), self._data.test_owners)
        else:
            scores["constant"] = as_json(self._constant.scores())
        subject = Subject(self._data.name, facts, task.size, bound)
        return RunRecord(label, summarise(self.identity, subject, rounds, scores), rounds, folder)

    def trained_model(self) -> TrainedModel:
        data, keras = self._data, self.model.keras(self.weights)
        return TrainedModel(
            keras, data.classes, data.encoding, data.target_scale, self.rounds_done, data.shareable
        )

    @functools.cached_property
    def _engine(self) -> Engine:
        engine = open_engine(
            self._execution.engine,
            self.model.task,
            self.algorithm,
            self._cores,
            diagnostics=self.identity.settings.diagnostics,
            ray=self._execution.ray,
            workers=self._execution.workers,
        )
        return self.enter_context(engine)

    @functools.cached_property
    def _constant(self) -> Predictions:
        blank = np.zeros((len(self._data.test_labels), len(self._data.classes or [0])), np.float32)
        return predictions_for(self._data, blank).constant()

    def _predictions(self, weights: np.ndarray) -> Predictions:
        return predictions_for(self._data, self.model.test_outputs(weights))

    def _scores(self) -> dict[str, float]:
        outputs = self.model.test_outputs(self.weights)
        if not self._is_tame(outputs):
            return {"diverged": 1}
        return predictions_for(self._data, outputs).scores()

    def _is_tame(self, outputs: np.ndarray) -> bool:
        """Outputs are logits, or values in units of the test labels' deviation."""
        size = _typical_size(outputs) if np.isfinite(self._server.weights).all() else math.inf
        return size < _WILD_OUTPUT or (
            size < _WILD_OUTPUT * _typical_size(self.model.test_outputs(self.model.first_weights))
        )

    def _cohort(self, index: int) -> Cohort:
        """Returns a round's cohort and batches. They depend on the secret and the round alone."""
        plan, secret, task = self.identity.plan, self.identity.secret, self.model.task
        rng = secret.generator(f"round {index}")
        slots = plan.participation.draw(plan.clients, plan.clients_per_round[index], rng)
        # Every slot is drawn alike, so it doesn't matter which of them the clients fill.
        clients = slots[slots < len(task.partition)]
        cohort = Cohort.of(task.partition, clients, secret.generator(f"clients {index}"))
        # A seed's batches are the same in every release, and come from one stream for the cohort.
        draws = (
            rng.random(len(cohort.rows)) if secret.seeded and not task.traits.is_random else None
        )
        return cohort.shuffled(self.algorithm.batch_size, draws)

    def _history_so_far(self) -> dict[str, np.ndarray]:
        return {name: values[: self.rounds_done] for name, values in self._history.items()}

    def _restore(self, saved: Checkpoint) -> None:
        check_model(saved.model, self._fingerprint)
        if saved.frozen_file not in (None, self._frozen_file):
            raise InputError(
                f"The run's frozen weights, in private/{saved.frozen_file}, are gone, and the "
                "model function gives others. Restore that file, or choose another folder."
            )
        stored = tree.map_structure_with_path(
            lambda path, _: np.asarray(saved.state["/".join(path)]),
            {"server": self._server, "course": self._course},
        )
        self._server, self._course = stored["server"], stored["course"]
        for path, values in saved.state.items():
            if path.startswith("history/"):
                self._history[path.removeprefix("history/")][: len(values)] = values


def _typical_size(outputs: np.ndarray) -> float:
    return float(np.abs(outputs).mean(dtype=float))


def _algorithm(identity: Identity, layers: int) -> Algorithm:
    plan, settings = identity.plan, identity.settings
    return Algorithm(
        Mechanism(
            plan.clipping, plan.noise_multipliers, plan.clients_per_round, layers, plan.noise
        ),
        ServerOptimizer(
            settings.server_optimizer, settings.server_learning_rate, settings.server_momentum or 0
        ),
        settings.batch_size,
        settings.local_epochs,
        settings.client_learning_rate,
        settings.client_learning_rate_decay,
    )
