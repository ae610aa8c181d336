"""Builds and checks the model that a run trains, and keeps the server's copy of it."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.data.fields import shape_of
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.sparse_rows import SparseRows
from tff_clientdp.errors import InputError
from tff_clientdp.learning import checks, fingerprint
from tff_clientdp.learning.compiled import own_loss
from tff_clientdp.learning.features import compiled, in_batches, scattered
from tff_clientdp.learning.isolation import TracedStep, refuse_leaky_layers
from tff_clientdp.learning.models import (
    LANGUAGE_MODELS,
    ModelChoice,
    image_input,
    model_builder,
)
from tff_clientdp.learning.objective import objective_for
from tff_clientdp.learning.runtime import Cores, graph
from tff_clientdp.learning.scatter import Scattering
from tff_clientdp.learning.scoring import Scoring
from tff_clientdp.learning.task import Task, as_tensors, spec_of
from tff_clientdp.learning.vectors import flatten

_TRIAL_EXAMPLES = 16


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
        self, data: FederatedData, choice: ModelChoice, cores: Cores, isolated: bool = True
    ) -> None:
        self._data, self._choice, self._cores = data, choice, cores
        checks.check_choice(data, choice)
        features, self.test_features, partition = data.features, data.test_features, data.partition
        if choice.model == "scatter":
            features, self.test_features, partition = scattered(data, choice.coarse_features, cores)
        build = model_builder(choice, shape_of(features), data.outputs)
        self._trial = as_tensors(self.test_features[:_TRIAL_EXAMPLES])
        model, sample = checks.try_out(build, self._trial)
        checks.check_weights(model)
        checks.check_inputs(model, self._trial)
        self.twin = twin = checks.twin_of(build, model, self._trial)
        self._model, self._given = model, fingerprint.given_weights(model, twin)
        refuse_leaky_layers(twin, self._trial)
        own = own_loss(model, sample, data.target_scale) if choice.takes_compiled_loss else None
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
            is_linear=choice.model == "linear",
            sums_losses=choice.sums_losses,
        )
        self.first_weights: np.ndarray = flatten(model.trainable_weights).numpy()
        if own is not None:
            checks.check_loss(lambda: self._trial_loss(twin))
        self._step = None if choice.is_built_in else TracedStep(model, self._trial_loss)
        if choice.model in LANGUAGE_MODELS:
            self.task = replace(self.task, traits=TracedStep(model, self._trial_loss).traits)
        if self._step is not None:
            self.task = replace(self.task, traits=self._step.traits)
            if isolated:
                self._step.refuse_shared_state()
                # Zeros among the first weights would hide what comes before them.
                self.task.assign(model, fingerprint.probe_weights(self.task.size))
                self._step.refuse_unlike(TracedStep(twin, self._trial_loss))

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

    def test_outputs(self, weights: np.ndarray) -> np.ndarray:
        if self.task.is_linear and isinstance(self.test_features, SparseRows):
            kernel, bias = np.split(weights, [-self.task.shapes[1][0]])
            return self.test_features.times(kernel.reshape(self.task.shapes[0])) + bias
        self.task.assign(self._model, weights)
        return in_batches(self._predict, self._cores, self.test_features)

    def test_tallies(self, weights: np.ndarray | None) -> dict[str, np.ndarray]:
        """Returns each test example's sums of scores. None stands for the constant guess."""
        if weights is not None:
            self.task.assign(self._model, weights)
        tally = functools.partial(self._tally, tf.constant(weights is None))
        return in_batches(tally, self._cores, self.test_features, self._data.test_labels)

    def own_scores(self, weights: np.ndarray | None) -> dict[str, float]:
        """Returns the loss and the metrics that the model was compiled with, on the test data."""
        if weights is not None:
            self.task.assign(self._model, weights)
        return self._scoring.own_scores(self.test_features, weights is None)

    def keras(self, weights: np.ndarray) -> tf.keras.Model:
        """Returns the model that takes the data's own features."""
        self.task.assign(self._model, weights)
        if self._choice.model != "scatter":
            return self._model
        images = image_input(self._data.features.shape[1:])
        return tf.keras.Sequential([*images, Scattering(self._choice.coarse_features), self._model])

    @functools.cached_property
    def _scoring(self) -> Scoring:
        return Scoring(
            self._model, self.twin, self.task.objective, self._data.test_labels, self._trial
        )

    @functools.cached_property
    def _tally(self) -> Callable[..., dict[str, tf.Tensor]]:
        specs = tf.TensorSpec([], tf.bool), *map(spec_of, (self.task.trial, self.task.labels))
        return graph(self._scoring.tally, *specs, users_code=True)

    @functools.cached_property
    def _predict(self) -> Callable[[np.ndarray], tf.Tensor]:
        return compiled(lambda x: self._model(x, training=False), self.test_features)

    def _trial_loss(self, model: tf.keras.Model) -> tf.Tensor:
        return self.task.batch_loss(
            model, self._trial, as_tensors(self._data.test_labels[:_TRIAL_EXAMPLES])
        )


def encoded_for(data: FederatedData, choice: ModelChoice) -> FederatedData:
    """Returns a table in version 0.1.0's encoding, if the user's model takes only that width."""

    def fits(encoded: FederatedData) -> bool:
        build = model_builder(choice, encoded.features.shape[1:], len(data.classes or [0]))
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(InputError):
            return bool(checks.try_out(build, tf.constant(encoded.test_features[:1])))
        return False

    if fits(data) or not fits(plain := data.as_fitted(None)):
        return data
    print(
        f"note: The model takes {plain.features.shape[1]:,} features, so the table is encoded as "
        "in version 0.1.0. A model function of (input_shape, outputs) gets the better encoding.",
        file=sys.stderr,
    )
    return plain
