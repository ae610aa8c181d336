"""Builds and checks a run's model, tells it from others, and keeps the server's copy."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.backends.keras.compiled import client_settings, own_loss, with_labels_as_given
from tff_clientdp.backends.keras.isolation import TracedStep, refuse_leaky_layers, refuse_lost_state
from tff_clientdp.backends.keras.layers import WithCurves, all_layers, frozen_weights, with_probe
from tff_clientdp.backends.keras.model_file import SavedKeras, load_weights
from tff_clientdp.backends.keras.normalisation import (
    MovingStatistics,
    moving_in_training,
)
from tff_clientdp.backends.keras.objective import objective_for
from tff_clientdp.backends.keras.scoring import Scoring
from tff_clientdp.backends.keras.task import (
    Task,
    as_tensors,
    compiled,
    fixed_features,
    in_batches,
    penalty,
)
from tff_clientdp.backends.protocol import Network, check_weight_count, image_input
from tff_clientdp.data.arrays import parts_of, shape_of
from tff_clientdp.data.baseline import ByClient
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.errors import InputError
from tff_clientdp.jsonable import as_json
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runtime import Cores, digest, flatten, unflatten
from tff_clientdp.tables.sparse_rows import subset
from tff_clientdp.tables.table import not_private, warn

layers = tf.keras.layers


def architecture(model: tf.keras.Model) -> list[str]:
    """Describes each layer in a line that is the same in every process and Keras version."""
    return [
        _describe(layer)
        for layer in all_layers(model)
        if not isinstance(layer, tf.keras.Model | layers.InputLayer)
    ] + [f"weights of shapes {[tuple(weight.shape) for weight in model.trainable_weights]}"]


def _describe(layer: tf.keras.layers.Layer) -> str:
    names = ("units", "filters", "kernel_size", "pool_size", "strides", "activation", "rate")
    values = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    plain = {name: getattr(value, "__name__", value) for name, value in values.items()}
    shown = [f"{n}={v}" for n, v in plain.items() if isinstance(v, str | int | float | tuple)]
    return f"{type(layer).__name__}({', '.join(shown)})"


def given_weights(model: tf.keras.Model, twin: tf.keras.Model) -> dict[str, str]:
    """Returns a digest of each weight that isn't random, as two builds agree on it."""
    # An unseeded initialiser that the builds share repeats its draw, but only in this process.
    shared = set(_unseeded_initialisers(all_layers(twin)))
    drawn = {
        id(weight)
        for layer in all_layers(model)
        if shared.intersection(_unseeded_initialisers([layer]))
        for weight in layer.weights
    }
    return {
        f"{role} weight {index + 1}, of shape {tuple(ours.shape)}": digest([ours.numpy()])
        for role, pairs in {
            "trainable": zip(model.trainable_weights, twin.trainable_weights, strict=False),
            "frozen": zip(frozen_weights(model), frozen_weights(twin), strict=False),
        }.items()
        for index, (ours, theirs) in enumerate(pairs)
        if id(ours) not in drawn and np.array_equal(ours.numpy(), theirs.numpy())
    }


def probe_weights(size: int) -> np.ndarray:
    return (0.1 * np.sin(np.arange(size) ** 2.0 % 1009)).astype(np.float32)


def responses(model: tf.keras.Model, examples: tf.Tensor, step: TracedStep) -> dict[str, list]:
    """Returns what the model computes, which shows an edit that its layers' names don't."""
    outputs = model(examples, training=False)
    found = {
        "outputs": np.concatenate([np.ravel(each)[:64] for each in tf.nest.flatten(outputs)]),
        "penalties": [float(penalty(model))],
        # Each version of Keras has random layers draw in its own way.
        f"losses in training, on TensorFlow {tf.__version__}": [step.loss()],
    }
    return {name: np.nan_to_num(np.array(values, float)).tolist() for name, values in found.items()}


def _unseeded_initialisers(some: list[tf.keras.layers.Layer]) -> list[int]:
    return [
        id(part)
        for layer in some
        for part in vars(layer).values()
        if isinstance(part, tf.keras.initializers.Initializer) and hasattr(part, "seed")
        if getattr(part, "_init_seed", part.seed) is None
    ]


_LARGE_FEATURES = 20


def twin_of(
    build: Callable[[], tf.keras.Model], model: tf.keras.Model, examples: tf.Tensor
) -> tf.keras.Model:
    twin, _ = try_out(build, examples)
    if set(map(id, model.weights)) & set(map(id, twin.weights)):
        # Clients train side by side, and would then see each other's steps.
        raise InputError(
            "The model function returns the same weights at every call. Build all the layers "
            "inside it; tf.keras.models.clone_model and set_weights copy an existing model."
        )
    return twin


def try_out(build: Callable[[], tf.keras.Model], examples: tf.Tensor) -> tuple[tf.keras.Model, Any]:
    try:
        model = build()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model function failed: {error!r}") from error
    if not isinstance(model, tf.keras.Model):
        raise InputError(
            f"The model function must return a Keras model or a torch.nn.Module, not {model!r}."
        )
    try:
        return model, model(examples, training=False)
    except Exception as error:
        shapes = tf.nest.map_structure(lambda part: str(tuple(part.shape[1:])), examples)
        # A sweep keeps our messages, and this one's text may quote the test data.
        warnings.warn(f"The model failed with: {error}", stacklevel=2)
        raise InputError(
            f"The model must take examples of shape {shapes} and return "
            f"tensors. It raised {type(error).__name__}, whose text was shown as a warning."
        ) from error


def warn_of_large_features(data: FederatedData) -> None:
    with not_private():
        is_raw = len(data.features) and not (data.encoding or data.vocabulary)
        if is_raw and data.features[:1000].std() > _LARGE_FEATURES:
            warn(
                f"The features are as large as {np.abs(data.features).max():g}, but the built-in "
                "models are tuned for ones near 1. Scale them: divide bytes by 255."
            )


def check_inputs(model: tf.keras.Model, examples: Any) -> None:
    """Keras would cast the examples, or drop some of them, with no error."""
    declared, given = getattr(model, "inputs", None) or [], tf.nest.flatten(examples)
    if declared and len(declared) < len(given):
        raise InputError(f"The model takes {len(declared)} inputs, but the data has {len(given)}.")
    exact = sum(tf.as_dtype(each.dtype) in (tf.int32, tf.int64, tf.float64) for each in declared)
    if declared and exact < sum(each.dtype == tf.int64 for each in given):
        raise InputError(
            "The features are integers that float32 would round. Declare their Input with "
            'dtype="int64".'
        )


def probed(model: tf.keras.Model, examples: Any) -> Any:
    """Returns the outputs under large weights of both signs. Only probabilities stay in [0, 1]."""
    found, first, weights = [], model.get_weights(), model.trainable_weights
    for scale, last in ((30, None), (-30, None), (0, 30.0), (0, -30.0)):
        for weight in weights:
            values = probe_weights(math.prod(weight.shape) + 1)[1:].reshape(weight.shape)
            # The last weight is mostly the output's bias.
            weight.assign(scale * values + (last or 0) * (weight is weights[-1]))
        found.append(model(examples, training=False))
    model.set_weights(first)
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts).astype(np.float32), *found)


def check_weights(model: tf.keras.Model) -> None:
    if not model.trainable_weights:
        raise InputError("The model has no trainable weights.")
    for weight in model.trainable_weights:
        if tf.as_dtype(weight.dtype) != tf.float32:
            raise InputError(f"The model's weight {weight.name} must be float32.")
    check_weight_count(sum(int(np.prod(weight.shape)) for weight in model.trainable_weights))


def traced(model: tf.keras.Model, loss: Callable[[tf.keras.Model], tf.Tensor]) -> TracedStep:
    try:
        (step := TracedStep(model, loss)).loss()
    except InputError:
        raise
    except Exception as error:
        warnings.warn(f"A training step failed with: {error}", stacklevel=2)
        raise InputError(
            "The model or its compiled loss fails in a training step, on these labels and "
            "weights; its error was shown as a warning. Both must run inside tf.function. Compile "
            "with a loss that takes the labels as they are, or pass --loss standard."
        ) from error
    return step


_TRIAL_EXAMPLES = 16
_CLIENTS_A_TRY = 256


class PreparedModel:
    """A model that fits its data.

    Args:
        plan: If it clips, a model that lets one client change another's update is refused.
        first: A build that has been made already.

    Attributes:
        data: With its labels as the model takes them.
        first_weights: Freshly drawn, as one vector.
        test_features: The test examples as the model takes them.
        twin: A second build, whose weights mean nothing.
    """

    is_pretrained = False

    def __init__(
        self,
        data: FederatedData,
        network: Network,
        cores: Cores,
        settings: Any,
        plan: Plan,
        first: Any = None,
    ) -> None:
        self._network, self._cores = network, cores
        if network.is_built_in:
            warn_of_large_features(data)
        features, self.test_features, partition = data.features, data.test_features, data.partition
        if network.fixed_features:
            layer = network.fixed_features()
            features, self.test_features, partition = fixed_features(data, layer, cores)
        if network.curves:
            features, self.test_features = map(
                network.curves.appended_to, (features, self.test_features)
            )
        build = network.builder(shape_of(features), data.outputs)
        self._trial = trial = as_tensors(self.test_features[:_TRIAL_EXAMPLES])
        model, sample = try_out(build if first is None else lambda: first, trial)
        check_weights(model)
        check_inputs(model, trial)
        self.twin = twin = twin_of(build, model, trial)
        self._model, self._given = model, given_weights(model, twin)
        if data.parent:
            load_weights(self._as_saved(data), data.parent.archive)
        refuse_leaky_layers(twin)
        own = own_loss(model, sample, data.padding) if settings.loss == "compiled" else None
        probes, weights = probed(twin, trial), example_weights(data, settings.class_weight)
        self.data = with_labels_as_given(data, own, tf.nest.flatten(probes)[0]) if own else data
        normalising = moving_in_training(twin, trial)
        moving = MovingStatistics(model, normalising)
        tensors = [*model.trainable_weights, *([flatten(moving.variables)] if normalising else [])]
        is_clipped = plan.clipping.bounds_updates
        self.task = Task(
            features=features,
            labels=self.data.labels,
            weights=weights,
            partition=partition,
            build=build,
            objective=objective_for(self.data, model, probes, own),
            shapes=tuple(tuple(tensor.shape) for tensor in tensors),
            frozen=tuple(weight.numpy() for weight in frozen_weights(model)),
            trial=self.test_features[:_TRIAL_EXAMPLES],
            is_linear=network.is_linear,
            sums_losses=settings.client_loss == "sum",
            normalising=normalising,
            # Under noise, the server alone decides how fast the statistics move.
            pace=(float(np.mean(plan.clients_per_round)), 0.5 if is_clipped else 1.0),
        )
        self.first_weights: np.ndarray = flatten(tensors).numpy()
        self.tracked, self._step = moving.size, None
        if not (network.is_built_in and network.is_dense):
            step = traced(model, self._trial_loss)
            self.task = replace(self.task, traits=step.traits)
            self._step = None if network.is_built_in else step
        if self._step is not None:
            if is_clipped:
                self._step.refuse_shared_state()
                # Zeros among the first weights would hide what comes before them.
                self._assign_probe()
                self._step.refuse_unlike(traced(twin, self._trial_loss))
            refuse_lost_state(twin, trial, self.task.moving(twin).variables)
            if data.client_ids is not None or data.protected:
                self.task = replace(self.task, partition=self._without_failing_clients())

    @property
    def is_stateless(self) -> bool:
        return not self.task.traits.writes_variables

    def client_settings(self) -> dict[str, Any]:
        return client_settings(self.twin)

    def with_probe(self, basis: np.ndarray, blocks: int, output: int) -> Callable[[], Any]:
        return with_probe(self.task.build, self.task.features.shape[1:], basis, blocks, output)

    def constrained(self, weights: np.ndarray) -> np.ndarray:
        if not self.task.traits.has_constraints:
            return weights
        values = unflatten(weights, self.task.shapes)
        for number, variable in enumerate(self._model.trainable_weights):
            if variable.constraint is not None:
                once = variable.constraint(values[number])
                # One that only nudges a weight has had its say at the clients.
                if np.allclose(variable.constraint(once), once, atol=1e-6):
                    values[number] = once
        return flatten(values).numpy()

    def use_frozen(self, frozen: tuple[np.ndarray, ...]) -> None:
        if [value.shape for value in frozen] == [value.shape for value in self.task.frozen]:
            self.task = replace(self.task, frozen=frozen)
            self.task.restore_frozen(self._model)

    def fingerprint(self) -> dict[str, Any]:
        found = {"layers": architecture(self._model), "given weights": self._given}
        if self._step is not None:
            self._assign_probe()
            found["responses"] = responses(self._model, self._trial, self._step)
        return found

    @property
    def for_statistics(self) -> ByClient:
        """The data's, as the trained layers take them."""
        features = self.task.features if self.data.protected else self.test_features
        return replace(self.data.for_statistics, features=features)

    @functools.cached_property
    def scoring(self) -> Scoring:
        data, apart = self.data, self.data.protected is not None
        features = self.task.features if apart else self.test_features
        weights, models = data.weights if apart else data.test_weights, (self._model, self.twin)
        return Scoring(*models, self.task, data.scored, features, weights, apart, self._cores)

    def saved(self, weights: np.ndarray) -> SavedKeras:
        """Returns the model that takes the data's own features."""
        self.task.assign(self._model, weights)
        return SavedKeras(self._as_saved(self.data))

    def _as_saved(self, data: FederatedData) -> tf.keras.Model:
        if self._network.curves:
            rows = tf.keras.Input(data.features.shape[1:])
            return tf.keras.Sequential(
                [rows, WithCurves(as_json(self._network.curves)), self._model]
            )
        if self._network.fixed_features is None:
            return self._model
        images = image_input(data.features.shape[1:])
        return tf.keras.Sequential([*images, self._network.fixed_features(), self._model])

    def _without_failing_clients(self) -> Partition:
        """Empties each client on whose examples the model fails, so that none can stop the run."""
        task, partition = self.task, self.task.partition

        def loss(features: Any, labels: Any) -> tf.Tensor:
            outputs = self.twin(features, training=False)
            return task.objective.batch_loss(labels, outputs)[tf.newaxis]

        losses, failure = compiled(loss, task.trial, task.labels), None

        def fails(clients: np.ndarray) -> bool:
            nonlocal failure
            try:
                if len(rows := partition.rows(clients)):
                    in_batches(losses, self._cores, subset(task.features, rows), task.labels[rows])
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

    def _assign_probe(self) -> None:
        values = probe_weights(self.task.size)
        values[self.task.size - self.tracked :] += 1
        self.task.assign(self._model, values)

    def _trial_loss(self, model: tf.keras.Model) -> tf.Tensor:
        labels, given = as_tensors(self.data.test_labels[:_TRIAL_EXAMPLES]), self.task.weights
        weights = None if given is None else tf.ones([len(self.task.trial), *given.shape[1:]])
        return self.task.batch_loss(model, self._trial, labels, weights)


def example_weights(data: FederatedData, class_weight: Any) -> np.ndarray | None:
    if data.weights is not None:
        for labels in parts_of(data.labels).values():
            if labels.shape[1 : data.weights.ndim] != data.weights.shape[1:]:
                raise InputError(
                    f"An example's weights have the shape {data.weights.shape[1:]}, and its labels "
                    f"{labels.shape[1:]}. Give one weight for each example, or for each token."
                )
    if class_weight is None:
        return data.weights
    by_class = data.class_weights(class_weight).astype(np.float32)
    weights = by_class[data.labels if data.classes else data.labels.argmax(axis=-1)]
    return weights if data.weights is None else (data.weights.T * weights).T
