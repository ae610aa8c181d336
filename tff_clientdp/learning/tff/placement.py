"""A round's steps as TFF's federated operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.learning.mechanism import Mechanism, Sums, norm, whole
from tff_clientdp.learning.tff.adapters import Layout
from tff_clientdp.learning.tff.summing import Summing
from tff_clientdp.learning.vectors import flatten
from tff_clientdp.privacy.clipping.rule import Released

_NORMS = tff.TensorType(np.float64, [None])


@dataclass
class InTff:
    """One round's placement. `sums` moves `sum_state`, the state of `summation`, on.

    `client_key` gives a fresh key at each call, where clients draw noise of their own.
    """

    mechanism: Mechanism
    layout: Layout
    summing: Summing
    summation: tff.templates.AggregationProcess
    draw: Callable[..., tf.Tensor]
    client_key: Callable[[], tf.Tensor] | None
    values: tff.Value
    sum_state: tff.Value

    def norms(self) -> tff.Value:
        @tff.tensorflow.computation(self.values.type_signature.member)
        def norm_list(value: Any) -> tf.Tensor:
            return norm(flatten(self.layout.to_layers(value), tf.float64), keepdims=True)

        return tff.federated_aggregate(
            tff.federated_map(norm_list, self.values),
            zero=tff.tensorflow.computation(lambda: tf.zeros([0], tf.float64))(),
            accumulate=merge_norms,
            merge=merge_norms,
            report=tff.tensorflow.computation(lambda norms: tf.identity(norms), _NORMS),
        )

    def sums(self, state: tff.Value) -> tff.Value:
        @tff.tensorflow.computation
        def contribution(value: Any, rounds_done: tf.Tensor, clip_norm: tf.Tensor) -> Any:
            layers, released = self.layout.to_layers(value), Released(rounds_done, clip_norm)
            norms = tf.stack([norm(layer) for layer in layers])
            scales, statistics = self.mechanism.weigh(released, norms)
            scaled = map(tf.math.multiply_no_nan, layers, tf.unstack(scales))
            vector = self.summing.leave_room(flatten(scaled, self.layout.dtype), whole(clip_norm))
            message = self.mechanism.message(released, Sums(vector, statistics))
            if self.client_key is not None:
                message = self.mechanism.with_share(released, message, self.client_key())
            return tuple(message)

        released = map(tff.federated_broadcast, (state.rounds_done, state.clip_norm))
        updates, statistics = tff.federated_map(contribution, (self.values, *released))
        if modulus := self.mechanism.modulus:
            total = tff.backends.mapreduce.federated_secure_modular_sum(updates, np.int64(modulus))
            return tff.federated_zip(Sums(total, tff.federated_value((), tff.SERVER)))
        summed = self.summation.next(self.sum_state, updates)
        self.sum_state = summed.state
        return tff.federated_zip(Sums(summed.result, self.summing.sum_statistics(statistics)))

    def draws(self, state: tff.Value) -> tff.Value:
        return self.at_server(self.draw, state)

    def at_server(self, function: Callable[..., Any], *values: tff.Value) -> tff.Value:
        together = tff.federated_zip(values)
        computation = tff.tensorflow.computation(
            lambda given: function(*given), together.type_signature.member
        )
        return tff.federated_map(computation, together)


@tff.tensorflow.computation(_NORMS, _NORMS)
def merge_norms(some: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.concat([some, others], axis=0)
