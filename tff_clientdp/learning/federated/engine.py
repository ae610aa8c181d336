"""The TFF engine: each round is one step of a real `tff.learning` process."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.errors import InputError
from tff_clientdp.learning.engine import Cohort, State, Training
from tff_clientdp.learning.federated.factory import ClientDPFactory
from tff_clientdp.learning.federated.process import build_learning_process
from tff_clientdp.learning.optimizer import OptimizerState, ServerOptimizer
from tff_clientdp.learning.task import Task
from tff_clientdp.learning.vectors import flatten, unflatten

# TFF's own limits on what it serialises.
_MAX_CLIENT_BYTES = 100 * 2**20
_MAX_COHORT_BYTES = 1_900_000_000


class TffEngine:
    """Runs rounds in the current TFF context; see `tff_worker`."""

    def __init__(self, task: Task, training: Training) -> None:
        self._task, self._training, rules = task, training, training.mechanism
        aggregator = (
            ClientDPFactory(rules.noise_multipliers, rules.clients_per_round, rules.clipping)
            if rules.clipping
            else tff.aggregators.UnweightedMeanFactory()
        )
        self._process = build_learning_process(
            self._model,
            self._dataset(np.zeros(0, int)).element_spec,
            _MeanLoss(task),
            aggregator,
            server_optimizer=_ServerOptimizer(training.server, task),
        )
        self._blank = self._process.initialize()
        # Building in TFF's graphs has switched the layers' classes to Keras's legacy base, under
        # the models that exist already. Building one eagerly switches them back.
        task.new_model()

    def step(self, state: State, cohort: Cohort) -> tuple[State, dict[str, float]]:
        self._check_size(cohort)
        datasets = [self._dataset(rows) for rows in cohort.rows_by_client()]
        output = self._process.next(self._to_tff(state), datasets)
        weights = flatten(output.state.global_model_weights.trainable)
        mechanism, measured = (
            state.mechanism._replace(rounds_done=state.mechanism.rounds_done + 1),
            {},
        )
        if self._training.mechanism.clipping:
            mechanism, measured = output.state.aggregator.mechanism, output.metrics["aggregator"]
        state = State(weights, output.state.finalizer, mechanism)
        measurements = {name: float(value) for name, value in measured.items()}
        return tf.nest.map_structure(tf.convert_to_tensor, state), measurements

    def _to_tff(self, state: State) -> tff.learning.templates.LearningAlgorithmState:
        aggregator = self._blank.aggregator
        if self._training.mechanism.clipping:
            aggregator = aggregator._replace(mechanism=state.mechanism)
        learning_rate = np.float32(self._training.learning_rate_at(state))
        return self._blank._replace(
            global_model_weights=tff.learning.models.ModelWeights(
                unflatten(state.weights, self._task.shapes), list(self._task.frozen)
            ),
            client_work=collections.OrderedDict(learning_rate=learning_rate),
            aggregator=aggregator,
            finalizer=state.optimizer,
        )

    def _model(self) -> tf.keras.Model:
        model = self._task.build()
        if not model.built:
            model(tf.keras.Input(self._task.features.shape[1:]))
        return model

    def _dataset(self, rows: np.ndarray) -> tf.data.Dataset:
        examples = self._task.features[rows], self._task.labels[rows]
        batches = tf.data.Dataset.from_tensor_slices(examples).batch(self._training.batch_size)
        return batches.repeat(self._training.local_epochs)

    def _check_size(self, cohort: Cohort) -> None:
        sizes = cohort.sizes * (self._task.features[0].nbytes + 4)
        if sizes.max(initial=0) > _MAX_CLIENT_BYTES or sizes.sum() > _MAX_COHORT_BYTES:
            raise InputError(
                "TFF takes at most 100 MiB of examples for a client and 1.9 GB for a cohort. "
                "Use the fast engine, which has neither limit."
            )


class _MeanLoss(tf.keras.losses.Loss):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self._task = task

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self._task.losses(y_true, y_pred)


class _ServerOptimizer(tff.learning.optimizers.Optimizer):
    """Gives TFF the fast engine's optimiser, so that both keep the same state."""

    def __init__(self, optimizer: ServerOptimizer, task: Task) -> None:
        self._optimizer, self._task = optimizer, task

    def initialize(self, specs: Any) -> OptimizerState:
        return self._optimizer.initial_state(self._task.size)

    def next(self, state: OptimizerState, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, moved = self._optimizer.step(state, flatten(weights), flatten(gradients))
        return state, unflatten(moved, self._task.shapes)
