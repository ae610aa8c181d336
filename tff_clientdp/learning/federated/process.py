"""Turns a Keras model function into a TFF learning process."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.learning.task import refuse_leaky_layers


def build_learning_process(
    model_fn: Callable[[], tf.keras.Model],
    input_spec: Any,
    loss: tf.keras.losses.Loss,
    aggregator: tff.aggregators.UnweightedAggregationFactory,
    *,
    client_optimizer: tff.learning.optimizers.Optimizer | None = None,
    server_optimizer: tff.learning.optimizers.Optimizer | None = None,
    not_private_metrics: Callable[[], Sequence[tf.keras.metrics.Metric]] | None = None,
) -> tff.learning.templates.LearningProcess:
    """Returns unweighted federated averaging that releases only what `aggregator` does.

    Args:
        model_fn: Builds a new, uncompiled Keras model.
        input_spec: The `element_spec` of a client's batched dataset.
        aggregator: Usually a `ClientDPFactory`.
        client_optimizer: By default SGD at 0.1.
        server_optimizer: By default SGD at 1, which adds the mean update.
        not_private_metrics: TFF's training metrics are exact, so outside the guarantee, and off.
            Given a function that returns Keras metrics, they are reported with the loss and the
            example counts under the key `not_private`.
    """

    def tff_model() -> tff.learning.models.VariableModel:
        refuse_leaky_layers(model := model_fn())
        metrics = list(not_private_metrics()) if not_private_metrics else None
        return tff.learning.models.from_keras_model(model, loss, input_spec, metrics=metrics)

    report = _labelled_metrics if not_private_metrics else _no_metrics
    return federated_averaging(tff_model, aggregator, client_optimizer, server_optimizer, report)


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
