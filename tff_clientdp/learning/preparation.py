"""Builds and checks the model that a run trains, and keeps the server's copy of it."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.data.fields import shape_of
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.data.sparse_rows import subset
from tff_clientdp.data.tables.table import not_private, warn
from tff_clientdp.learning import checks, fingerprint
from tff_clientdp.learning.compiled import own_loss
from tff_clientdp.learning.features import compiled, fixed_features, in_batches
from tff_clientdp.learning.isolation import TracedStep, refuse_leaky_layers
from tff_clientdp.learning.models import Network, image_input
from tff_clientdp.learning.objective import objective_for
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.scoring import Scoring
from tff_clientdp.learning.task import Task, as_tensors
from tff_clientdp.learning.vectors import flatten

_TRIAL_EXAMPLES = 16
_CLIENTS_A_TRY = 256


class PreparedModel:
    """A model that fits its data.

    Args:
        isolated: Whether to refuse a model that lets one client change another's update.

    Attributes:
        first_weights: Freshly drawn, as one vector.
        test_features: The test examples as the model takes them.
        twin: A second build, whose weights mean nothing.
    """

    def __init__(
        self,
        data: FederatedData,
        network: Network,
        cores: Cores,
        isolated: bool = True,
        sums_losses: bool = False,
        takes_compiled_loss: bool = False,
    ) -> None:
        self._data, self._network, self._cores = data, network, cores
        if network.is_built_in:
            checks.warn_of_large_features(data)
        features, self.test_features, partition = data.features, data.test_features, data.partition
        if network.fixed_features:
            features, self.test_features, partition = fixed_features(
                data, network.fixed_features(), cores
            )
        build = network.builder(shape_of(features), data.outputs)
        self._trial = as_tensors(self.test_features[:_TRIAL_EXAMPLES])
        model, sample = checks.try_out(build, self._trial)
        checks.check_weights(model)
        checks.check_inputs(model, self._trial)
        self.twin = twin = checks.twin_of(build, model, self._trial)
        self._model, self._given = model, fingerprint.given_weights(model, twin)
        refuse_leaky_layers(twin, self._trial)
        own = own_loss(model, sample, data.target_scale) if takes_compiled_loss else None
        objective = objective_for(data, model, checks.probed(twin, self._trial), own)
        self.task = Task(
            build,
            features,
            data.labels,
            partition,
            objective,
            shapes=tuple(tuple(weight.shape) for weight in model.trainable_weights),
            frozen=tuple(weight.numpy() for weight in model.non_trainable_weights),
            trial=self.test_features[:_TRIAL_EXAMPLES],
            is_linear=network.is_linear,
            sums_losses=sums_losses,
        )
        self.first_weights: np.ndarray = flatten(model.trainable_weights).numpy()
        if own is not None:
            checks.check_loss(lambda: self._trial_loss(twin))
        self._step = None if network.is_built_in else TracedStep(model, self._trial_loss)
        if not network.is_dense:
            self.task = replace(self.task, traits=TracedStep(model, self._trial_loss).traits)
        if self._step is not None:
            self.task = replace(self.task, traits=self._step.traits)
            if isolated:
                self._step.refuse_shared_state()
                # Zeros among the first weights would hide what comes before them.
                self.task.assign(model, fingerprint.probe_weights(self.task.size))
                self._step.refuse_unlike(TracedStep(twin, self._trial_loss))
            if data.client_ids is not None or data.protected:
                self.task = replace(self.task, partition=self._without_failing_clients())

    def use_frozen(self, frozen: tuple[np.ndarray, ...]) -> None:
        """Takes a stored run's frozen weights, which may have been drawn at random."""
        if [value.shape for value in frozen] == [value.shape for value in self.task.frozen]:
            self.task = replace(self.task, frozen=frozen)
            self.task.restore_frozen(self._model)

    def fingerprint(self) -> dict[str, Any]:
        """Returns, as JSON values, what tells this model from any other."""
        found = {"layers": fingerprint.architecture(self._model), "given weights": self._given}
        if self._step is not None:
            self.task.assign(self._model, fingerprint.probe_weights(self.task.size))
            found["responses"] = fingerprint.responses(self._model, self._trial, self._step)
        return found

    @functools.cached_property
    def scoring(self) -> Scoring:
        data, apart = self._data, self._data.protected is not None
        features = self.task.features if apart else self.test_features
        return Scoring(self._model, self.twin, self.task, data.scored, features, apart, self._cores)

    def keras(self, weights: np.ndarray) -> tf.keras.Model:
        """Returns the model that takes the data's own features."""
        self.task.assign(self._model, weights)
        if self._network.fixed_features is None:
            return self._model
        images = image_input(self._data.features.shape[1:])
        return tf.keras.Sequential([*images, self._network.fixed_features(), self._model])

    def _without_failing_clients(self) -> Partition:
        """Empties each client on whose examples the model fails, so that none can stop the run."""
        task, partition = self.task, self.task.partition

        def loss(features: Any, labels: Any) -> tf.Tensor:
            outputs = self.twin(features, training=False)
            return task.objective.batch_loss(labels, outputs)[tf.newaxis]

        traced, failure = compiled(loss, task.trial, task.labels), None

        def fails(clients: np.ndarray) -> bool:
            nonlocal failure
            try:
                if len(rows := partition.rows(clients)):
                    in_batches(traced, self._cores, subset(task.features, rows), task.labels[rows])
            except tf.errors.OpError as error:
                failure = error.message[-300:]
                return True
            return False

        everyone, lengths = np.arange(len(partition)), partition.lengths.copy()
        for some in filter(fails, np.array_split(everyone, len(everyone) // _CLIENTS_A_TRY + 1)):
            lengths[[client for client in some if fails(np.array([client]))]] = 0
        if failure:
            with not_private():
                warn(
                    f"The model fails on the examples of {(lengths != partition.lengths).sum():,} "
                    f"clients, who therefore count as empty. TensorFlow says: {failure}"
                )
        return replace(partition, lengths=lengths)

    def _trial_loss(self, model: tf.keras.Model) -> tf.Tensor:
        return self.task.batch_loss(
            model, self._trial, as_tensors(self._data.test_labels[:_TRIAL_EXAMPLES])
        )
