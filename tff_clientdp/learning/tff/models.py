"""The models, losses and metrics that TFF's tutorials pass, as the one kind that we train."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.errors import InputError
from tff_clientdp.learning.tff.random_layers import isolated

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
