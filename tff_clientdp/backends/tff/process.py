"""Turns the models, losses and optimisers that TFF's tutorials pass into a learning process."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.backends.keras.isolation import ClientStream, TracedStep, refuse_leaky_layers
from tff_clientdp.backends.tff.worker import take_over_workers
from tff_clientdp.errors import InputError

_Model: TypeAlias = tff.learning.models.VariableModel


def isolated(build: Callable[[], _Model]) -> Callable[[], _Model]:
    """Returns `build` with each batch's draws keyed by that batch and the weights, or refuses."""
    is_random = None

    def build_isolated() -> _Model:
        nonlocal is_random
        # Built before the one that is inspected, so a seeded script gets the same first weights.
        model = build()
        if is_random is None:
            is_random = _inspected(build).traits.is_random
        if is_random:
            _key_draws_by_batch(model)
        return model

    return build_isolated


def _inspected(build: Callable[[], _Model]) -> TracedStep:
    with tf.Graph().as_default():
        model = build()
        # Without their own functions around them, operations bear the names of their layers.
        for name in ("forward_pass", "predict_on_batch"):
            method = getattr(model, name)
            setattr(model, name, getattr(method, "python_function", method))
        parts = _as_keras(model)
        refuse_leaky_layers(parts, tracks_statistics=False)
        if any(weight.constraint for weight in parts.trainable_weights):
            raise InputError(
                "TFF's optimisers pass over a weight's constraint. Take it out of the model, or "
                "train it with cdp.train, which keeps it."
            )
        step = TracedStep(parts, lambda _: model.forward_pass(_any_batch(model), True).loss)
        step.refuse_shared_state()
        return step


def _as_keras(model: _Model) -> tf.keras.layers.Layer:
    """Returns a layer that holds a TFF model's variables and Keras layers, and computes nothing."""
    holder = tf.keras.layers.Layer()
    holder.held = [
        *(each for each in vars(model).values() if isinstance(each, tf.keras.layers.Layer)),
        *tf.nest.flatten([model.trainable_variables, model.non_trainable_variables]),
        *tf.nest.flatten(model.local_variables),
    ]
    return holder


def _any_batch(model: _Model) -> Any:
    specs = model.input_spec
    if isinstance(specs, tff.Type):
        specs = tff.types.type_to_tf_tensor_specs(specs)
    return tf.nest.map_structure(
        lambda spec: tf.compat.v1.placeholder(spec.dtype, spec.shape), specs, expand_composites=True
    )


def _key_draws_by_batch(model: _Model) -> None:
    stream, forward_pass = ClientStream(_as_keras(model)), model.forward_pass

    def keyed_forward_pass(batch_input: Any, training: bool = True) -> Any:
        # The weights make the draws differ when a batch comes again, in a later epoch or round.
        sums = map(tf.reduce_sum, tf.nest.flatten(model.trainable_variables))
        batch = tf.nest.flatten(batch_input, expand_composites=True)
        stream.start(tf.stack([_fingerprint(batch), _fingerprint(sums)]))
        with stream.capturing():
            return forward_pass(batch_input, training)

    model.forward_pass = keyed_forward_pass


def _fingerprint(tensors: Iterable[tf.Tensor]) -> tf.Tensor:
    each = [tf.fingerprint(tf.reshape(tf.stop_gradient(tensor), [1, -1])) for tensor in tensors]
    return tf.bitcast(tf.fingerprint(tf.concat(each, axis=1))[0], tf.int64)


_MODELS = tff.learning.models


def as_tff_model_fn(
    model_fn: Any, input_spec: Any, loss: Any, metrics: Any
) -> Callable[[], tff.learning.models.VariableModel]:
    """Returns a function that builds a new TFF model in whichever graph TFF calls it."""
    if isinstance(model_fn, tf.keras.Model | _MODELS.VariableModel) or not (
        callable(model_fn) or isinstance(model_fn, _MODELS.FunctionalModel)
    ):
        raise InputError(
            "model_fn must be a function that builds a new model at each call, or a "
            f"FunctionalModel, not a {type(model_fn).__name__}."
        )
    new_metrics = _metric_builder(metrics)

    def build() -> tff.learning.models.VariableModel:
        model = model_fn() if callable(model_fn) else model_fn
        if isinstance(model, tf.keras.Model):
            return _from_keras(model, input_spec, loss, new_metrics())
        if not isinstance(model, _MODELS.VariableModel | _MODELS.FunctionalModel):
            raise InputError(f"model_fn must return a Keras model or a TFF model, not {model!r}.")
        if loss is not None:
            warnings.warn("A TFF model has its own loss, so loss is unused.", stacklevel=1)
        if isinstance(model, _MODELS.FunctionalModel):
            return _MODELS.model_from_functional(model, [_copier(m) for m in new_metrics()])
        if new_metrics():
            raise InputError(
                "A TFF model has its own metrics. Pass not_private_metrics=True to report them."
            )
        return model

    return isolated(build)


def _from_keras(
    model: tf.keras.Model, input_spec: Any, loss: Any, metrics: list[tf.keras.metrics.Metric]
) -> tff.learning.models.VariableModel:
    if input_spec is None or loss is None:
        raise InputError(
            "A Keras model needs a loss, and an input_spec: the element_spec of a client's "
            "batched dataset."
        )
    if model._is_compiled:
        raise InputError(
            "model_fn must not compile its model. Pass the loss, the optimisers and the metrics "
            "to build_learning_process."
        )
    losses = list(map(_as_loss, loss)) if isinstance(loss, list | tuple) else _as_loss(loss)
    return _MODELS.from_keras_model(model, losses, input_spec, metrics=metrics)


def _as_loss(loss: Any) -> tf.keras.losses.Loss:
    if isinstance(loss, tf.keras.losses.Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise InputError(
            "loss must be a Keras loss, such as tf.keras.losses.MeanSquaredError(), or a function "
            f"of the labels and the outputs, not {loss!r}."
        )
    return _MeanOf(loss)


class _MeanOf(tf.keras.losses.Loss):
    def __init__(self, function: Callable[[Any, Any], tf.Tensor]) -> None:
        super().__init__()
        self._function = function

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self._function(y_true, y_pred)


def _metric_builder(given: Any) -> Callable[[], list[tf.keras.metrics.Metric]]:
    """A metric's variables belong to one graph, so each model gets new metrics."""
    if given is None or isinstance(given, bool):
        return list
    if callable(given) and not isinstance(given, tf.keras.metrics.Metric):
        return lambda: [_built(metric) for metric in _listed(given())]
    builders = [_copier(_built(metric)) for metric in _listed(given)]
    return lambda: [build() for build in builders]


def _listed(metrics: Any) -> Sequence[Any]:
    return metrics if isinstance(metrics, list | tuple) else [metrics]


def _built(metric: Any) -> tf.keras.metrics.Metric:
    if isinstance(metric, tf.keras.metrics.Metric):
        return metric
    with contextlib.suppress(TypeError):
        if isinstance(built := metric(), tf.keras.metrics.Metric):
            return built
    raise InputError(
        "not_private_metrics must be True, Keras metrics such as "
        f"[tf.keras.metrics.MeanAbsoluteError()], or a function that returns them, not {metric!r}."
    )


def _copier(metric: tf.keras.metrics.Metric) -> Callable[[], tf.keras.metrics.Metric]:
    return functools.partial(type(metric).from_config, metric.get_config())


_KERAS_OPTIMIZERS = (tf.keras.optimizers.Optimizer, tf.keras.optimizers.legacy.Optimizer)


def as_tff_optimizer(name: str, given: Any) -> tff.learning.optimizers.Optimizer | None:
    """Takes TFF's optimisers, Keras's, and functions that return either. None stays None."""
    optimizer = given() if callable(given) else given
    if given is None or isinstance(optimizer, tff.learning.optimizers.Optimizer):
        return optimizer
    if not isinstance(optimizer, _KERAS_OPTIMIZERS):
        raise InputError(
            f"{name} must be one of tff.learning.optimizers, a Keras optimiser, or a function "
            f"that returns one, not {optimizer!r}."
        )
    config = optimizer.get_config()
    schedule = None
    if isinstance(config["learning_rate"], dict) and not isinstance(
        optimizer, _KERAS_OPTIMIZERS[1]
    ):
        # Keras would start a variable from the schedule, which races with its step counter's start.
        schedule, config["learning_rate"] = optimizer._learning_rate, 1.0
    return _KerasOptimizer(lambda: type(optimizer).from_config(dict(config)), schedule)


class _KerasOptimizer(tff.learning.optimizers.Optimizer):
    """Each step loads all of Keras's variables from TFF's state, so none outlasts a client."""

    def __init__(self, build: Callable[[], Any], schedule: Any) -> None:
        self._build, self._schedule = build, schedule

    def initialize(self, specs: Any) -> list[tf.Tensor]:
        _, _, slots = self._new_variables(specs)
        return [slot.read_value() for slot in slots]

    def next(self, state: list[tf.Tensor], weights: Any, gradients: Any) -> tuple[Any, Any]:
        optimizer, copies, slots = self._new_variables(weights)
        for variable, value in zip(slots + copies, tf.nest.flatten([state, weights]), strict=True):
            variable.assign(value)
        if self._schedule is not None:
            optimizer.learning_rate.assign(
                tf.cast(self._schedule(optimizer.iterations), tf.float32)
            )
        optimizer.apply_gradients(zip(tf.nest.flatten(gradients), copies, strict=True))
        moved = tf.nest.pack_sequence_as(weights, [copy.read_value() for copy in copies])
        return [slot.read_value() for slot in slots], moved

    def _new_variables(self, weights: Any) -> tuple[Any, list[tf.Variable], list[tf.Variable]]:
        # TFF calls from inside functions and loops, where no variable can be made.
        with tf.init_scope():
            copies = [tf.Variable(tf.zeros(w.shape, w.dtype)) for w in tf.nest.flatten(weights)]
            optimizer = self._build()
            if isinstance(optimizer, tf.keras.optimizers.legacy.Optimizer):
                optimizer._create_all_weights(copies)
                return optimizer, copies, list(optimizer.weights)
            optimizer.build(copies)
            return optimizer, copies, list(optimizer.variables)


def build_learning_process(
    model_fn: Any,
    input_spec: Any = None,
    loss: Any = None,
    aggregator: tff.aggregators.UnweightedAggregationFactory | None = None,
    *,
    client_optimizer: Any = None,
    server_optimizer: Any = None,
    not_private_metrics: Any = None,
) -> tff.learning.templates.LearningProcess:
    """Returns unweighted federated averaging that releases only what `aggregator` does.

    Args:
        model_fn: Builds a new, uncompiled Keras model or a new TFF model. Or a `FunctionalModel`.
        input_spec: For a Keras model, the `element_spec` of a client's batched dataset.
        loss: For a Keras model, a Keras loss or a function of the labels and the outputs.
        aggregator: Required. Usually a `ClientDPFactory`.
        client_optimizer: One of `tff.learning.optimizers`, a Keras optimiser, or a function that
            returns either. By default SGD at 0.1. It starts afresh for each client and round.
        server_optimizer: Likewise. By default SGD at 1, which adds the mean update.
        not_private_metrics: TFF's training metrics are exact, so outside the guarantee, and off.
            Given True, Keras metrics or a function that returns them, they are reported with the
            loss and the example counts under the key `not_private`.
    """
    if not isinstance(aggregator, tff.aggregators.UnweightedAggregationFactory):
        raise InputError(
            "aggregator must be an unweighted aggregation factory, such as a ClientDPFactory "
            f"without as_weighted_aggregator around it, not {aggregator!r}."
        )
    take_over_workers()
    return federated_averaging(
        as_tff_model_fn(model_fn, input_spec, loss, not_private_metrics),
        aggregator,
        as_tff_optimizer("client_optimizer", client_optimizer),
        as_tff_optimizer("server_optimizer", server_optimizer),
        _labelled_metrics if not_private_metrics else _no_metrics,
    )


def _no_metrics(finalizers: Any, metrics_type: Any = None) -> Callable[[Any], Any]:
    return lambda client_metrics: tff.federated_value((), tff.SERVER)


def federated_averaging(
    tff_model_fn: Any,
    aggregator: tff.aggregators.UnweightedAggregationFactory,
    client_optimizer: tff.learning.optimizers.Optimizer | None = None,
    server_optimizer: tff.learning.optimizers.Optimizer | None = None,
    metrics_aggregator: Callable[..., Any] = _no_metrics,
) -> tff.learning.templates.LearningProcess:
    """Returns TFF's unweighted federated averaging of a model that is taken as it is."""
    return tff.learning.algorithms.build_unweighted_fed_avg(
        tff_model_fn,
        client_optimizer or tff.learning.optimizers.build_sgdm(0.1),
        server_optimizer or tff.learning.optimizers.build_sgdm(1.0),
        model_aggregator=aggregator,
        metrics_aggregator=metrics_aggregator,
        loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR,
    )


def _labelled_metrics(finalizers: Any, metrics_type: Any = None) -> Callable[[Any], Any]:
    total = tff.learning.metrics.sum_then_finalize(finalizers)
    return lambda metrics: tff.federated_zip(collections.OrderedDict(not_private=total(metrics)))
