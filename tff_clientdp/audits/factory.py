"""Audits any TFF aggregation factory, seeing only the results that it returns."""

import math
from typing import Any

import numpy as np

from tff_clientdp.errors import InputError, check_count
from tff_clientdp.learning.tff.worker import tff, tff_worker
from tff_clientdp.audits.evidence import Evidence
from tff_clientdp.audits.canaries import MAX_CANARIES, MIN_CANARIES, WIDTH, Canaries

# TFF holds a whole cohort in memory, so the canaries are spread over independent trials.
_CANARIES_PER_TRIAL = 500


def audit_aggregator(
    factory: Any,
    *,
    claim: float,
    delta: float,
    rounds: int,
    sampling_rate: float,
    canaries: int,
    canary_norm: float,
    seed: int | None,
) -> Evidence:
    count = check_count("canaries", canaries, at_least=MIN_CANARIES, at_most=MAX_CANARIES)
    trials, rng = math.ceil(count / _CANARIES_PER_TRIAL), np.random.default_rng(seed)
    groups = [Canaries.draw(math.ceil(count / trials), rng) for _ in range(trials)]
    weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
    if not weighted and not isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
        raise InputError(f"factory must be a TFF aggregation factory, not {factory!r}.")
    as_weighted = factory if weighted else tff.aggregators.as_weighted_aggregator(factory)
    tensor = tff.TensorType(np.float32, [groups[0].blocks, WIDTH])

    def scores(process: tff.templates.AggregationProcess, group: Canaries) -> np.ndarray:
        state, total = process.initialize(), np.zeros(group.blocks * WIDTH)
        for _ in range(rounds):
            cohort = group.present[rng.random(len(group.present)) < sampling_rate]
            values = [tuple(canary_norm * part for part in group.direction(c)) for c in cohort]
            output = process.next(state, values, [1.0] * len(values))
            state, seen = output.state, np.nan_to_num(group.project(output.result))
            # A factory's scale is unknown, and may change from round to round.
            total += seen / (seen.std() or 1)
        return total

    with tff_worker():
        process = as_weighted.create(tff.to_type((tensor, tensor)), tff.TensorType(np.float32))
        present, absent = zip(
            *(group.split(scores(process, group)) for group in groups), strict=True
        )
    return Evidence(
        {"epsilon": claim, "delta": delta, "rounds": rounds},
        np.concatenate(present),
        np.concatenate(absent),
    )
