"""A run in memory: its model and engine, advanced one round at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from tff_clientdp.data.population import FederatedData
from tff_clientdp.learning import tf
from tff_clientdp.learning.algorithm import Cohort, State, Algorithm
from tff_clientdp.learning.engines import open_engine
from tff_clientdp.learning.mechanism import Mechanism, Noise, as_noise, draw_noise
from tff_clientdp.learning.models import ModelChoice, ModelFunction, architecture
from tff_clientdp.learning.optimizer import OptimizerState, ServerOptimizer
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.scatter import Scattering
from tff_clientdp.learning.task import Task, compiled, in_batches, prepare
from tff_clientdp.privacy.participation import sample_cohort
from tff_clientdp.runs.storage.checkpoint import Checkpoint, Identity
from tff_clientdp.runs.execution import Execution
from tff_clientdp.runs.resume import check_architecture, for_model
from tff_clientdp.runs.recording import MEASURED
from tff_clientdp.runs.trained_model import TrainedModel

_DEFAULT_EVALUATIONS = 50


def algorithm_for(identity: Identity) -> Algorithm:
    plan, values = identity.plan, identity.values
    return Algorithm(
        Mechanism(plan.clipping, plan.noise_multipliers, plan.clients_per_round),
        ServerOptimizer(
            values["server_optimizer"], values["server_learning_rate"], values["server_momentum"]
        ),
        values["batch_size"],
        values["local_epochs"],
        values["client_learning_rate"],
        values["client_learning_rate_decay"],
    )


def model_choice(model: str | ModelFunction, values: dict[str, Any]) -> ModelChoice:
    return ModelChoice(model, tuple(values["hidden"] or ()), values["coarse_features"])


def draw_cohort(task: Task, identity: Identity, round_index: int) -> Cohort:
    """Returns a round's cohort and batches. They depend on the secret and the round alone."""
    secret, batch_size = identity.secret, identity.values["batch_size"]
    rng = secret.generator(f"round {round_index}")
    slots = sample_cohort(identity.plan, round_index, rng)
    # Every slot is drawn alike, so it doesn't matter which of them the clients fill.
    clients = slots[slots < len(task.partition)]
    cohort = Cohort.of(task.partition, clients, secret.generator(f"clients {round_index}"))
    # A seed's batches are the same in every release, and come from one stream for the cohort.
    shared_stream = secret.seeded and not task.is_random
    return cohort.shuffled(batch_size, rng.random(len(cohort.rows)) if shared_stream else None)


class Simulation:
    def __init__(
        self,
        data: FederatedData,
        model: str | ModelFunction,
        identity: Identity,
        saved: Checkpoint | None,
        execution: Execution,
        resources: contextlib.ExitStack,
    ) -> None:
        self._data, values = data, identity.values
        self._cores = resources.enter_context(Cores(None if execution.ray else execution.workers))
        if values["seed"] is not None:
            tf.keras.utils.set_random_seed(int(identity.secret.generator("model").integers(2**31)))
        self._task, weights, self._test_features = prepare(
            data, model_choice(model, values), self._cores, identity.plan.clipping is not None
        )
        self._identity = for_model(identity, self._task.size)
        self._model = self._task.new_model()
        self._architecture = architecture(self._model)
        self._predict = compiled(lambda x: self._model(x, training=False), self._test_features)
        algorithm = algorithm_for(self._identity)
        self._state = algorithm.initial_state(weights, identity.secret.noise_key())
        self._average = weights.numpy()
        self._history = np.full([identity.plan.rounds, len(MEASURED)], np.nan)
        if saved is not None:
            self._restore(saved)
        self._engine = resources.enter_context(
            open_engine(
                execution.engine,
                self._task,
                algorithm,
                self._cores,
                diagnostics=values["diagnostics"],
                ray=execution.ray,
                workers=execution.workers,
            )
        )

    @property
    def rounds_done(self) -> int:
        return int(self._state.mechanism.rounds_done)

    def run_round(self) -> dict[str, float]:
        """Runs the next round, and returns its measurements."""
        values, rounds, index = self._identity.values, self._identity.plan.rounds, self.rounds_done
        cohort = draw_cohort(self._task, self._identity, index)
        self._state, measured = self._engine.step(self._state, cohort, self._draw_noise)
        # A moving average of released weights costs no privacy, and has less of their noise.
        share = (1 - values["averaging"]) / (1 - values["averaging"] ** (index + 1))
        self._average = (1 - share) * self._average + share * self._state.weights.numpy()
        eval_every = values["eval_every"] or math.ceil(rounds / _DEFAULT_EVALUATIONS)
        if (index + 1) % eval_every == 0 or index + 1 == rounds:
            measured |= self._evaluate()
        self._history[index] = [measured.get(name, np.nan) for name in MEASURED]
        return measured

    def checkpoint(self) -> Checkpoint:
        arrays = {
            "weights": self._state.weights,
            "clip_norm": self._state.mechanism.clip_norm,
            **self._state.optimizer._asdict(),
            "average": self._average,
            "history": self._history[: self.rounds_done],
            **{f"frozen_{index}": value for index, value in enumerate(self._task.frozen)},
        }
        arrays = {name: np.asarray(value) for name, value in arrays.items()}
        return Checkpoint(self._identity, self._architecture, self.rounds_done, arrays)

    def trained_model(self) -> TrainedModel:
        self._task.assign(self._model, self._average)
        model, data = self._model, self._data
        if self._identity.values["model"] == "scatter":
            frontend = Scattering(self._identity.values["coarse_features"])
            images = tf.keras.Input(data.features.shape[1:])
            model = tf.keras.Sequential([images, frontend, model])
        return TrainedModel(model, data.classes, data.encoding, data.target_scale, self.rounds_done)

    def _draw_noise(self) -> Noise:
        secret, size = self._identity.secret, self._task.size
        if secret.seeded:
            return draw_noise(self._state.mechanism, size)
        return as_noise(tf.constant(secret.uniform(f"noise {self.rounds_done}", size + 1)))

    def _evaluate(self) -> dict[str, float]:
        self._task.assign(self._model, self._average)
        outputs = in_batches(self._predict, self._test_features, self._cores)
        if self._data.classes is not None:
            return {"accuracy": float(np.mean(outputs.argmax(axis=1) == self._data.test_labels))}
        errors = outputs[:, 0].astype(float) - self._data.test_labels
        return {"rmse": self._data.target_scale[1] * math.sqrt(np.mean(errors**2))}

    def _restore(self, saved: Checkpoint) -> None:
        check_architecture(saved, self._architecture)
        arrays = saved.arrays
        self._state = State(
            tf.constant(arrays["weights"]),
            OptimizerState(*(tf.constant(arrays[name]) for name in OptimizerState._fields)),
            self._state.mechanism._replace(
                rounds_done=tf.constant(saved.rounds_done, tf.int64),
                clip_norm=tf.constant(arrays["clip_norm"]),
            ),
        )
        self._average = arrays["average"]
        self._history[: saved.rounds_done] = arrays["history"]
        frozen = tuple(arrays[f"frozen_{index}"] for index in range(len(self._task.frozen)))
        self._task = dataclasses.replace(self._task, frozen=frozen)
        self._task.restore_frozen(self._model)
