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

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.sparse_rows import SparseRows
from tff_clientdp.errors import InputError
from tff_clientdp.learning import fingerprint
from tff_clientdp.learning.features import compiled, in_batches, scattered
from tff_clientdp.learning.isolation import TracedStep, refuse_leaky_layers
from tff_clientdp.learning.models import ModelChoice, check_size, model_builder
from tff_clientdp.learning.objective import objective_for
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.scatter import Scattering
from tff_clientdp.learning.task import Task
from tff_clientdp.learning.vectors import flatten

_TRIAL_EXAMPLES = 16


class PreparedModel:
    """A model that fits its data.

    Args:
        isolated: Whether to refuse a model that lets one client change another's update.

    Attributes:
        first_weights: Freshly drawn, as one vector.
        test_features: The test examples as the model takes them.
    """

    def __init__(
        self, data: FederatedData, choice: ModelChoice, cores: Cores, isolated: bool = True
    ) -> None:
        self._data, self._choice, self._cores = data, choice, cores
        if choice.model in ("cnn", "scatter") and data.features.ndim != 4:
            raise InputError(
                f"The {choice.model} model needs images. For this data, use linear or mlp."
            )
        features, self.test_features, partition = data.features, data.test_features, data.partition
        if choice.model == "scatter":
            features, self.test_features, partition = scattered(data, choice.coarse_features, cores)
        width = len(data.classes) if data.classes else 1
        build = model_builder(choice, features.shape[1:], width)
        self._trial = tf.constant(self.test_features[:_TRIAL_EXAMPLES])
        model, sample = _try_out(build, self._trial)
        refuse_leaky_layers(model)
        _check_fit(model, sample, width)
        twin = _twin(build, model, self._trial)
        self.task = Task(
            build,
            features,
            data.labels,
            partition,
            objective_for(data, sample),
            shapes=tuple(tuple(weight.shape) for weight in model.trainable_weights),
            frozen=tuple(weight.numpy() for weight in model.non_trainable_weights),
            trial=self._trial.numpy(),
            is_linear=choice.model == "linear",
            sums_losses=choice.sums_losses,
        )
        self.first_weights: np.ndarray = flatten(model.trainable_weights).numpy()
        self._model, self._given = model, fingerprint.given_weights(model, twin)
        self._step = None if choice.is_built_in else TracedStep(model, self._trial_loss)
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
        return in_batches(self._predict, self.test_features, self._cores)

    def keras(self, weights: np.ndarray) -> tf.keras.Model:
        """Returns the model that takes the data's own features."""
        self.task.assign(self._model, weights)
        if self._choice.model != "scatter":
            return self._model
        images = tf.keras.Input(self._data.features.shape[1:])
        return tf.keras.Sequential([images, Scattering(self._choice.coarse_features), self._model])

    @functools.cached_property
    def _predict(self) -> Callable[[np.ndarray], tf.Tensor]:
        return compiled(lambda x: self._model(x, training=False), self.test_features)

    def _trial_loss(self, model: tf.keras.Model) -> tf.Tensor:
        return self.task.batch_loss(model, self._trial, self._data.test_labels[:_TRIAL_EXAMPLES])


def encoded_for(data: FederatedData, choice: ModelChoice) -> FederatedData:
    """Returns a table in version 0.1.0's encoding, if the user's model takes only that width."""

    def fits(encoded: FederatedData) -> bool:
        build = model_builder(choice, encoded.features.shape[1:], len(data.classes or [0]))
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(InputError):
            return bool(_try_out(build, tf.constant(encoded.test_features[:1])))
        return False

    if fits(data) or not fits(plain := data.as_fitted(None)):
        return data
    print(
        f"note: The model takes {plain.features.shape[1]:,} features, so the table is encoded as "
        "in version 0.1.0. A model function of (input_shape, outputs) gets the better encoding.",
        file=sys.stderr,
    )
    return plain


def _twin(
    build: Callable[[], tf.keras.Model], model: tf.keras.Model, examples: tf.Tensor
) -> tf.keras.Model:
    twin, _ = _try_out(build, examples)
    if set(map(id, model.weights)) & set(map(id, twin.weights)):
        # Clients train side by side, and would then see each other's steps.
        raise InputError(
            "The model function returns the same weights at every call. Build all the layers "
            "inside it; tf.keras.models.clone_model and set_weights copy an existing model."
        )
    return twin


def _try_out(
    build: Callable[[], tf.keras.Model], examples: tf.Tensor
) -> tuple[tf.keras.Model, np.ndarray]:
    try:
        model = build()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model function failed: {error!r}") from error
    if not isinstance(model, tf.keras.Model):
        raise InputError(f"The model function must return a Keras model, not {model!r}.")
    try:
        return model, model(examples, training=False).numpy()
    except Exception as error:
        # A sweep keeps our messages, and this one's text may quote the test data.
        warnings.warn(f"The model failed with: {error}", stacklevel=2)
        raise InputError(
            f"The model must take examples of shape {tuple(examples.shape[1:])} and return one "
            f"tensor. It raised {type(error).__name__}, whose text was shown as a warning."
        ) from error


def _check_fit(model: tf.keras.Model, sample: np.ndarray, width: int) -> None:
    if sample.shape[1:] != (width,):
        raise InputError(
            f"The model's output has shape {sample.shape[1:]}, but this data needs ({width},): "
            f"one value for each class, or one for regression. End it with Dense({width})."
        )
    if not model.trainable_weights:
        raise InputError("The model has no trainable weights.")
    for weight in model.trainable_weights:
        if tf.as_dtype(weight.dtype) != tf.float32:
            raise InputError(f"The model's weight {weight.name} must be float32.")
    check_size(sum(int(np.prod(weight.shape)) for weight in model.trainable_weights))
