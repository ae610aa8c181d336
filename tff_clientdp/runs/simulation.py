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
from tff_clientdp.data.sealed import Unsealed
from tff_clientdp.errors import InputError
from tff_clientdp.learning.algorithm import Algorithm
from tff_clientdp.learning.client_optimizer import ClientOptimizer
from tff_clientdp.learning.compiled import client_settings
from tff_clientdp.learning.drawer import Drawer
from tff_clientdp.learning.engines import Engine, open_engine
from tff_clientdp.learning.mechanism import Release
from tff_clientdp.learning.models import ModelChoice
from tff_clientdp.learning.noising import mechanism_for
from tff_clientdp.learning.optimizer import ServerOptimizer
from tff_clientdp.learning.preparation import PreparedModel
from tff_clientdp.learning.runtime import Cores, seed_models
from tff_clientdp.learning.vectors import digest
from tff_clientdp.runs.cohorts import Cohorts
from tff_clientdp.runs.everyone.scorer import PrivateScorer
from tff_clientdp.runs.everyone.tuning import PrivateTuning
from tff_clientdp.runs.execution import Execution
from tff_clientdp.runs.identity import Identity, check_model
from tff_clientdp.runs.recording import Subject, rounds_table, summarise
from tff_clientdp.runs.scoring.scorer import Scorer
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.records import RunRecord
from tff_clientdp.runs.trained_model import TrainedModel
from tff_clientdp.runs.tuning import Course, Tuning

_DEFAULT_EVALUATIONS = 50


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
            settings.normalised_cnn,
            settings.loss == "compiled",
        )
        self.model = PreparedModel(data, choice, self._cores, identity.plan.clipping.bounds_updates)
        if saved is not None:
            self.model.use_frozen(saved.frozen)
        task, self._fingerprint = self.model.task, self.model.fingerprint()
        self._frozen_file = f"frozen-{digest(task.frozen)}.npz" if task.frozen else None
        if choice.takes_compiled_loss and identity.asked.get("client_optimizer") is None:
            compiled = client_settings(self.model.twin)
            self._fingerprint["layers"] += [f"{name}={value}" for name, value in compiled.items()]
            identity = identity.with_gaps_filled(compiled)
        self.identity = identity.for_model(task.size)
        self._scorer, self._tuning = self._judges()
        self.algorithm = _algorithm(self.identity, len(task.shapes), task.size)
        self._drawer = Drawer(identity.secret, self.algorithm.mechanism, self._cores)
        self.cohorts = Cohorts(self.identity, task, saved.state.get("order") if saved else None)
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
        cohort = self.cohorts.of_round(index)
        draws = self._drawer.start(index, len(cohort))
        stepped, release = self._engine.step(self._server, cohort, draws)
        self._course, self._server = self._tuning.follow(self._course, self._server, stepped)
        eval_every = settings.eval_every or math.ceil(rounds / _DEFAULT_EVALUATIONS)
        is_scored = (index + 1) % eval_every == 0 or index + 1 == rounds
        is_scored |= not np.isfinite(self._server.weights).all()
        scores = self._scorer.in_training(self.weights) if is_scored else {}
        for name, value in (release.measurements | scores).items():
            self._history[name][index] = value
        return release

    def checkpoint(self) -> Checkpoint:
        identity, plan = self.identity, self.identity.plan
        state = {
            "server": self._server,
            "course": self._course,
            "history": self._history_so_far(),
            "order": self.cohorts.sampler.order,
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
            books=identity.books.to_json() if identity.books else None,
        )

    def record(self, label: str, folder: Path | None) -> RunRecord:
        task, bound = self.model.task, self.algorithm.mechanism.statistic_bound
        facts = (*self._data.public_facts, task.objective.sentence, *self._tuning.facts)
        rounds = rounds_table(self.identity, self.rounds_done, self._history_so_far())
        scores: dict[str, Any] = {"diverged": self.has_diverged}
        if self.is_over and not self.has_diverged:
            scores |= self._scorer.at_the_end(self.weights)
        else:
            scores |= self._scorer.before_the_end
        subject = Subject(self._data.name, facts, task.size, bound)
        return RunRecord(label, summarise(self.identity, subject, rounds, scores), rounds, folder)

    def trained_model(self) -> TrainedModel:
        data, keras, objective = (
            self._data,
            self.model.keras(self.weights),
            self.model.task.objective,
        )
        scale = (0.0, 1.0) if objective.own else data.target_scale
        shareable = data.shareable | ({"target_scale": list(scale)} if objective.own else {})
        heads = [
            [name, head and head.kind, bool(head and head.has_probabilities)]
            for name, head in objective.heads.items()
        ]
        return TrainedModel(
            keras,
            data.classes,
            data.encoding,
            scale,
            self.rounds_done,
            shareable,
            heads,
            data.vocabulary,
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

    def _judges(self) -> tuple[Scorer | PrivateScorer, Tuning | PrivateTuning]:
        data, identity, books = self._data, self.identity, self.identity.books
        if books is None:
            return Scorer(data, self.model), Tuning(data, identity)
        assert isinstance(data, Unsealed)
        scorer = PrivateScorer(data, identity, books, lambda: self.rounds_done)
        return scorer, PrivateTuning(data, identity, books)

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


def _algorithm(identity: Identity, layers: int, size: int) -> Algorithm:
    plan, settings = identity.plan, identity.settings
    return Algorithm(
        mechanism_for(plan.noise)(
            plan.clipping, plan.noise_multipliers, plan.clients_per_round, layers, plan.noise, size
        ),
        ServerOptimizer(
            settings.server_optimizer, settings.server_learning_rate, settings.server_momentum or 0
        ),
        settings.batch_size,
        settings.local_epochs,
        settings.client_learning_rate,
        settings.client_learning_rate_decay,
        ClientOptimizer(settings.client_optimizer, settings.client_momentum, settings.fedprox),
        settings.max_steps,
    )
