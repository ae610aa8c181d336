"""The TFF engine: each round is one step of a real `tff.learning` process."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.data.fields import unpacked
from tff_clientdp.errors import ClientFailure, InputError
from tff_clientdp.learning.algorithm import Algorithm, State
from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.learning.mechanism import Mechanism, MechanismState, Release
from tff_clientdp.learning.randomness import step_key
from tff_clientdp.learning.task import Task, spec_of
from tff_clientdp.learning.tff.adapters import AtClient, AtServer, TaskModel
from tff_clientdp.learning.tff.factory import ClientDPFactory
from tff_clientdp.learning.tff.process import federated_averaging
from tff_clientdp.learning.vectors import flatten, unflatten

# TFF's own limit on what it serialises.
_MAX_COHORT_BYTES = 1_900_000_000


class TffEngine:
    """Runs rounds in the current TFF context; see `tff_worker`."""

    def __init__(self, task: Task, algorithm: Algorithm) -> None:
        self._task, self._algorithm = task, algorithm
        # Datasets are slow to send, so the worker makes them from arrays.
        to_dataset = tff.tensorflow.computation(
            lambda features, labels, key: self._dataset(features, labels, key),
            *map(spec_of, (task.trial, task.labels)),
            tf.TensorSpec([2], tf.int64),
        )
        batch = self._dataset(*self._examples(slice(0)), np.zeros(2, np.int64)).element_spec
        optimizer = algorithm.client_optimizer
        averaging = federated_averaging(
            lambda: TaskModel(task, batch),
            _Transparent(algorithm.mechanism),
            None if optimizer.is_plain else AtClient(optimizer),
            AtServer(algorithm.server, task),
        )
        self._process = tff.simulation.compose_dataset_computation_with_learning_process(
            to_dataset, averaging
        )
        self._blank = self._process.initialize()
        # Building in TFF's graphs has switched the layers' classes to Keras's legacy base, under
        # the models that exist already. Building one eagerly switches them back.
        task.new_model()

    def step(
        self, state: State, cohort: Cohort, draws: Callable[[], tf.Tensor]
    ) -> tuple[State, Release]:
        self._check_size(cohort)
        clients = [
            (*self._examples(rows), key)
            for rows, key in zip(cohort.rows_by_client(), cohort.keys, strict=True)
        ]
        try:
            moved, metrics = self._process.next(self._to_tff(state, draws()), clients)
        except Exception as error:
            # The worker's errors arrive as text.
            if "Failed to run computation" in str(error):
                raise ClientFailure(str(error)) from error
            raise
        weights = flatten(moved.global_model_weights.trainable)
        state = State(weights, moved.finalizer, moved.aggregator.mechanism._replace(key=()))
        return tf.nest.map_structure(np.asarray, (state, metrics["aggregator"]))

    def _to_tff(
        self, state: State, draws: tf.Tensor
    ) -> tff.learning.templates.LearningAlgorithmState:
        aggregator = self._blank.aggregator._replace(mechanism=state.mechanism._replace(key=draws))
        learning_rate = np.float32(self._algorithm.learning_rate_at(state))
        return self._blank._replace(
            global_model_weights=tff.learning.models.ModelWeights(
                unflatten(state.weights, self._task.shapes), list(self._task.frozen)
            ),
            client_work=collections.OrderedDict(learning_rate=learning_rate),
            aggregator=aggregator,
            finalizer=state.optimizer,
        )

    def _examples(self, rows: np.ndarray | slice) -> tuple[Any, Any]:
        return unpacked(self._task.features[rows]), unpacked(self._task.labels[rows])

    def _dataset(self, features: Any, labels: Any, key: Any) -> tf.data.Dataset:
        """Returns a client's batches, each with its step's key if the model needs one."""
        examples = tf.data.Dataset.from_tensor_slices((features, labels))
        batches = examples.batch(self._algorithm.batch_size).repeat(self._algorithm.local_epochs)
        batches = batches.take(self._algorithm.max_steps or -1)
        if self._task.traits.is_random:
            batches = batches.enumerate().map(lambda step, batch: (batch, step_key(key, step)))
        # Tuning so short a pipeline takes longer than running it.
        plain = tf.data.Options()
        plain.autotune.enabled = plain.experimental_optimization.apply_default_optimizations = False
        return batches.with_options(plain)

    def _check_size(self, cohort: Cohort) -> None:
        if len(cohort.rows) * (self._task.trial[0].nbytes + 4) > _MAX_COHORT_BYTES:
            raise InputError(
                "TFF takes at most 1.9 GB of examples for a cohort. Use the fast engine, which "
                "has no such limit."
            )


class _Transparent(ClientDPFactory):
    """Reports its whole release, and takes each round's draws in its key's place.

    TFF's runtime has no cryptographic generator of its own. So the draws also stand for the sum of
    any clients' shares.
    """

    _clients_draw = False

    def __init__(self, mechanism: Mechanism) -> None:
        super().__init__(mechanism.noise_multipliers, mechanism.clients_per_round)
        self._mechanism = mechanism

    def _first_key(self, size: int) -> tf.Tensor:
        return tf.zeros([size], tf.float64)

    def _draws(self, state: MechanismState, size: int) -> tf.Tensor:
        return state.key

    def _measurements(self, release: Release) -> Release:
        return release
