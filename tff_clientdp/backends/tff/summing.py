"""How clipped updates and statistics are summed. No sum may let a client move it past its bound."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.errors import InputError

_AGGREGATORS = tff.aggregators
_TFF = "tensorflow_federated."
# These modules' factories add exactly, shorten a vector, or turn it and turn the sum back.
_NEVER_ENLARGE = {"sum_factory", "robust", "rotation", "concat", "measurements"}
# A secure sum rounds each float to the nearest of this many steps between its bounds.
_SECURE_STEPS = 2**32 - 1


class Summing:
    """A `sum_factory`, checked through all the factories that it wraps.

    Attributes:
        unchecked: The name of a factory in it that isn't TFF's, and so is taken on trust.
    """

    def __init__(self, factory: Any) -> None:
        self._factory = _AGGREGATORS.SumFactory() if factory is None else factory
        if not isinstance(self._factory, _AGGREGATORS.UnweightedAggregationFactory):
            raise InputError(
                "sum_factory must be an unweighted aggregation factory, such as "
                f"tff.aggregators.SecureSumFactory(1.0), not {factory!r}."
            )
        parts = list(_parts(self._factory))
        for part in parts:
            _check(part)
        secure = [part for part in parts if isinstance(part, _AGGREGATORS.SecureSumFactory)]
        self._is_secure = bool(secure)
        self._step = max(map(_rounding_step, secure), default=0.0)
        if secure == [self._factory] and not self._step:
            raise InputError("sum_factory sums floats, so write its bounds as 1.0, not as 1.")
        self.unchecked = next((type(part).__name__ for part in parts if not _is_tffs(part)), None)

    def create(self, vector_type: tff.TensorType) -> tff.templates.AggregationProcess:
        return self._factory.create(vector_type)

    def leave_room(self, clipped: tf.Tensor, clip_norm: tf.Tensor) -> tf.Tensor:
        """Shortens a clipped update so that it is still within `clip_norm` once it is rounded."""
        if not self._step:
            return clipped
        # Each value moves by at most half a step, and at most doubles. A rotation pads the vector.
        padded_size = 2 * (clipped.shape.num_elements() + 1)
        limit = tf.maximum(clip_norm - math.sqrt(padded_size) * self._step / 2, clip_norm / 2)
        exact = tf.cast(clipped, tf.float64)
        return tf.cast(exact / tf.maximum(tf.norm(exact) / limit, 1), clipped.dtype)

    def sum_statistics(self, statistics: tff.Value) -> tff.Value:
        """Sums float64 vectors of norm at most 1, securely if the updates are summed so."""
        if not self._is_secure:
            return tff.federated_sum(statistics)
        # This leaves more room than rounding takes.
        room = 4 * math.sqrt(statistics.type_signature.member.shape[0]) / _SECURE_STEPS
        shrink = tff.tensorflow.computation(lambda vector: vector * (1 - room))
        return _AGGREGATORS.secure_quantized_sum(
            tff.federated_map(shrink, statistics), np.float64(-1), np.float64(1)
        )


def _parts(part: Any) -> Iterator[Any]:
    """Yields a factory and the factories and estimates in it. TFF keeps some in closures."""
    members = []
    if isinstance(part, tff.templates.EstimationProcess):
        yield part
    elif isinstance(part, _AGGREGATORS.UnweightedAggregationFactory):
        yield part
        members = [type(part).create, *vars(part).values()]
    elif inspect.isfunction(part) and part.__module__.startswith(_TFF):
        members = list(inspect.getclosurevars(part).nonlocals.values())
    for member in members:
        yield from _parts(member)


def _is_tffs(part: Any) -> bool:
    return type(part).__module__.startswith(_TFF)


def _check(part: Any) -> None:
    if isinstance(part, tff.templates.EstimationProcess):
        if tff.structure.flatten(part.state_type.member):
            raise InputError(
                "sum_factory learns a threshold from the clients, which no ε covers. "
                "Give it a constant."
            )
    elif isinstance(part, _AGGREGATORS.SecureSumFactory):
        lower, upper = _bounds(part)
        if not -math.inf < lower <= 0 <= upper < math.inf:
            raise InputError(
                f"sum_factory's bounds, {lower:g} and {upper:g}, must be finite and have 0 "
                "between them, or they would enlarge an update."
            )
    elif _is_tffs(part) and type(part).__module__.rpartition(".")[2] not in _NEVER_ENLARGE:
        raise InputError(
            f"sum_factory can't use {type(part).__name__}: with it one client could move the sum "
            "by more than the clip norm. Use SumFactory or SecureSumFactory."
        )


def _bounds(secure: Any) -> tuple[float, float]:
    lower, upper = secure._lower_bound_threshold, secure._upper_bound_threshold
    if isinstance(upper, tff.templates.EstimationProcess):
        raise InputError(
            "sum_factory learns its bounds from the clients, which no ε covers. "
            "Give SecureSumFactory a constant, such as the largest clip norm that you expect."
        )
    return -upper if lower is None else lower, upper


def _rounding_step(secure: Any) -> float:
    """Returns 0 for a sum of integers, such as a wrapper's count of the clients that it clipped."""
    lower, upper = _bounds(secure)
    return 0.0 if isinstance(upper, int | np.integer) else float(upper - lower) / _SECURE_STEPS
