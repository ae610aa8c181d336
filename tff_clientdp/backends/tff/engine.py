"""The TFF engine: each round is one step of a real `tff.learning` process."""

import collections
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.backends.keras.isolation import ClientStream, step_key
from tff_clientdp.backends.keras.layers import frozen_weights
from tff_clientdp.backends.keras.task import Task, spec_of
from tff_clientdp.backends.optimizers import ClientOptimizer, OptimizerState, ServerOptimizer
from tff_clientdp.backends.protocol import Algorithm, Cohort, State
from tff_clientdp.backends.tff.factory import ClientDPFactory
from tff_clientdp.backends.tff.process import federated_averaging
from tff_clientdp.data.arrays import unpacked
from tff_clientdp.errors import ClientFailure, InputError
from tff_clientdp.privacy.mechanisms.gaussian import Mechanism, MechanismState, Release
from tff_clientdp.runtime import flatten, unflatten


class TaskModel(tff.learning.models.VariableModel):
    """The task's model and loss, with no metrics."""

    def __init__(self, task: Task, batch: Any) -> None:
        self._task, self._batch, self._keras = task, batch, task.build()
        if not self._keras.built:
            self._keras(tf.nest.map_structure(_as_input, spec_of(task.trial)))
        self._stream, self._moving = ClientStream(self._keras), task.moving(self._keras)
        self._moving.keep_pace(*task.pace)
        # TFF sends how far each trainable variable fell. So one that starts at 0 carries the moves
        # of the moving statistics, and a frozen one holds those that the round started with.
        zeros = [np.zeros(self._moving.size, np.float32)] * bool(self._moving.size)
        self._moves, self._first = ([tf.Variable(each) for each in zeros] for _ in range(2))

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        return [*self._keras.trainable_weights, *self._moves]

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        moving = set(map(id, self._moving.variables))
        frozen = [each for each in frozen_weights(self._keras) if id(each) not in moving]
        return [*frozen, *self._moving.variables, *self._first]

    @property
    def local_variables(self) -> list[tf.Variable]:
        return [self._stream.position]

    @property
    def input_spec(self) -> Any:
        return self._batch

    def forward_pass(self, batch_input: Any, training: bool = True) -> Any:
        if self._task.traits.is_random:
            batch_input, key = batch_input
            self._stream.start(key)
        features, labels, weights = batch_input
        weights = None if self._task.weights is None else weights
        with self._stream.capturing():
            loss = self._task.batch_loss(self._keras, features, labels, weights)
        for moves, first in zip(self._moves, self._first, strict=True):
            moves.assign(-self._moving.moved_from(first))
        return tff.learning.models.BatchOutput(
            loss, None, tf.size(tf.nest.flatten(batch_input)[-1])
        )

    def predict_on_batch(self, batch_input: Any, training: bool = True) -> tf.Tensor:
        return self._keras(batch_input, training=training)

    def report_local_unfinalized_metrics(self) -> collections.OrderedDict:
        return collections.OrderedDict()

    def metric_finalizers(self) -> collections.OrderedDict:
        return collections.OrderedDict()

    def reset_metrics(self) -> None:
        pass


class AtServer(tff.learning.optimizers.Optimizer):
    """Gives TFF the fast engine's optimiser, so that both keep the same state."""

    def __init__(self, optimizer: ServerOptimizer, task: Task) -> None:
        self._optimizer, self._task = optimizer, task

    def initialize(self, specs: Any) -> OptimizerState:
        return self._optimizer.initial_state(self._task.size)

    def next(self, state: OptimizerState, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, moved = self._optimizer.step(state, flatten(weights), flatten(gradients))
        return state, unflatten(moved, self._task.shapes)


class AtClient(tff.learning.optimizers.Optimizer):
    """TFF makes the state anew for each client, and sets the round's learning rate in it.

    It steps one weight for each of the `constraints`, which may be None, and leaves any others.
    """

    def __init__(self, optimizer: ClientOptimizer, constraints: list[Any]) -> None:
        self._optimizer, self._constraints = optimizer, constraints

    def initialize(self, specs: Any) -> Any:
        shapes = [spec.shape for spec in tf.nest.flatten(specs)][: len(self._constraints)]
        return np.float32(0), self._optimizer.initial_state(shapes)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        (rate, own), count = state, len(self._constraints)
        pairs = zip(weights[:count], gradients, strict=False)
        own, deltas = self._optimizer.deltas(
            own, [0 * w if g is None else g for w, g in pairs], rate
        )
        moved = map(tf.subtract, weights, deltas)
        kept = [keep(w) if keep else w for keep, w in zip(self._constraints, moved, strict=True)]
        return (rate, own), (*kept, *map(tf.identity, weights[count:]))

    def get_hparams(self, state: Any) -> collections.OrderedDict:
        return collections.OrderedDict(learning_rate=state[0])

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return hparams["learning_rate"], state[1]


def _in_one_step(next_round: tff.Computation) -> tff.Computation:
    """Has TFF join all that a client does into one graph, so that no dataset is serialised."""
    form = tff.backends.mapreduce.get_map_reduce_form_for_computation(next_round)
    joined = tff.backends.mapreduce.get_computation_for_map_reduce_form(form)
    return tff.framework.ConcreteComputation(
        computation_proto=tff.framework.ConcreteComputation.get_proto(joined),
        context_stack=tff.framework.get_context_stack(),
        # Its result would lose its Python classes.
        annotated_type=tff.FunctionType(
            joined.type_signature.parameter, tuple(next_round.type_signature.result)
        ),
    )


def _as_input(spec: tf.TensorSpec) -> Any:
    return tf.keras.Input(spec.shape[1:], dtype=spec.dtype)


# TFF's own limit on what it serialises.
_MAX_COHORT_BYTES = 1_900_000_000


class TffEngine:
    """Runs rounds in the current TFF context; see `tff_worker`."""

    def __init__(self, task: Task, algorithm: Algorithm) -> None:
        self._task, self._algorithm = task, algorithm
        ones = np.ones(len(task.labels), np.float32)
        self._weights = ones if task.weights is None else task.weights
        # Datasets are slow to send, so the worker makes them from arrays.
        to_dataset = tff.tensorflow.computation(
            lambda features, labels, weights, key: self._dataset(features, labels, weights, key),
            *(map(spec_of, (task.trial, task.labels, self._weights))),
            tf.TensorSpec([2], tf.int64),
        )
        batch = self._dataset(*self._examples(slice(0)), np.zeros(2, np.int64)).element_spec
        model, optimizer = task.new_model(), algorithm.client_optimizer
        moving = task.moving(model).variables
        self._moving_shapes = [tuple(each.shape) for each in moving]
        frozen = zip(frozen_weights(model), task.frozen, strict=True)
        self._frozen = [value for each, value in frozen if id(each) not in map(id, moving)]
        constraints = [weight.constraint for weight in model.trainable_weights]
        is_plain = optimizer.is_plain and not (moving or any(constraints))
        try:
            averaging = federated_averaging(
                lambda: TaskModel(task, batch),
                _Transparent(algorithm.mechanism),
                None if is_plain else AtClient(optimizer, constraints),
                AtServer(algorithm.server, task),
            )
        except Exception as error:
            warnings.warn(f"TFF failed to build the model with: {error}", stacklevel=2)
            raise InputError(
                "TFF builds the model inside a graph, where it failed; its error was shown as a "
                "warning. adapt() and set_weights() can't run there, so pass a layer its "
                "vocabulary, its mean and variance or an initialiser. Or use the fast engine."
            ) from error
        process = tff.simulation.compose_dataset_computation_with_learning_process(
            to_dataset, averaging
        )
        asks_twice = algorithm.mechanism.clipping.reads_norms
        self._next = process.next if asks_twice else _in_one_step(process.next)
        self._blank = process.initialize()
        # Building in TFF's graphs has switched the layers' classes to Keras's legacy base, under
        # the models that exist already. Building one eagerly switches them back.
        task.new_model()

    def step(
        self, state: State, cohort: Cohort, draws: Callable[[], tf.Tensor], source: object = None
    ) -> tuple[State, Release]:
        """It takes the draws even beside a source, so it serves no real site."""
        self._check_size(cohort)
        clients = [
            (*self._examples(rows), key)
            for rows, key in zip(cohort.rows_by_client(), cohort.keys, strict=True)
        ]
        try:
            moved, metrics = self._next(self._to_tff(state, draws()), clients)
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
        trainable, frozen = unflatten(state.weights, self._task.shapes), list(self._frozen)
        if self._moving_shapes:
            frozen += [*unflatten(trainable[-1], self._moving_shapes), trainable[-1]]
            trainable[-1] = tf.zeros_like(trainable[-1])
        return self._blank._replace(
            global_model_weights=tff.learning.models.ModelWeights(trainable, frozen),
            client_work=collections.OrderedDict(learning_rate=learning_rate),
            aggregator=aggregator,
            finalizer=state.optimizer,
        )

    def _examples(self, rows: np.ndarray | slice) -> tuple[Any, Any, Any]:
        task = self._task
        return unpacked(task.features[rows]), unpacked(task.labels[rows]), self._weights[rows]

    def _dataset(self, features: Any, labels: Any, weights: Any, key: Any) -> tf.data.Dataset:
        """Returns a client's batches, each with its step's key if the model needs one."""
        examples = tf.data.Dataset.from_tensor_slices((features, labels, weights))
        batches = examples.batch(self._algorithm.batch_size).repeat(self._algorithm.local_epochs)
        batches = batches.take(self._algorithm.max_steps or -1)
        if self._task.traits.is_random:
            batches = batches.enumerate().map(lambda step, batch: (batch, step_key(key, step)))
        # Tuning so short a pipeline takes longer than running it.
        plain = tf.data.Options()
        plain.autotune.enabled = plain.experimental_optimization.apply_default_optimizations = False
        return batches.with_options(plain)

    def _check_size(self, cohort: Cohort) -> None:
        if len(cohort.rows) * (self._task.trial[:1].nbytes + 4) > _MAX_COHORT_BYTES:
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
