"""Runs any TFF aggregation factory on values that are given as arrays."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow_federated as tff

from tff_clientdp.errors import InputError

Cohorts = Iterable[list[tuple[np.ndarray, ...]]]


def rounds_of(factory: Any, *shapes: list[int]) -> Callable[[Cohorts], Iterator[Any]]:
    """Returns a function that starts the aggregator afresh, and yields each cohort's result."""
    if isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
        factory = tff.aggregators.as_weighted_aggregator(factory)
    if not isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        raise InputError(f"factory must be a TFF aggregation factory, not {factory!r}.")
    value_type = tff.to_type(tuple(tff.TensorType(np.float32, shape) for shape in shapes))
    process = factory.create(value_type, tff.TensorType(np.float32))

    def results(cohorts: Cohorts) -> Iterator[Any]:
        state = process.initialize()
        for values in cohorts:
            output = process.next(state, values, [1.0] * len(values))
            state = output.state
            yield output.result

    return results
