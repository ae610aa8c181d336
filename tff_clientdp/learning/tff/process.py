"""Turns a model function into a TFF learning process."""

import collections
from collections.abc import Callable
from typing import Any

import tensorflow_federated as tff

from tff_clientdp.errors import InputError
from tff_clientdp.learning.tff.default_workers import take_over_workers
from tff_clientdp.learning.tff.models import as_tff_model_fn
from tff_clientdp.learning.tff.optimizers import as_tff_optimizer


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
