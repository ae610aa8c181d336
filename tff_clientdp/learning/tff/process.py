"""Turns a model function and either kind of optimiser into a TFF learning process."""

import collections
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.errors import InputError
from tff_clientdp.learning.tff.models import as_tff_model_fn
from tff_clientdp.learning.tff.worker import take_over_workers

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
    return _KerasOptimizer(lambda: type(optimizer).from_config(dict(config)))


class _KerasOptimizer(tff.learning.optimizers.Optimizer):
    """Each step loads all of Keras's variables from TFF's state, so none outlasts a client."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build

    def initialize(self, specs: Any) -> list[tf.Tensor]:
        _, _, slots = self._new_variables(specs)
        return [slot.read_value() for slot in slots]

    def next(self, state: list[tf.Tensor], weights: Any, gradients: Any) -> tuple[Any, Any]:
        optimizer, copies, slots = self._new_variables(weights)
        for variable, value in zip(slots + copies, tf.nest.flatten([state, weights]), strict=True):
            variable.assign(value)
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
