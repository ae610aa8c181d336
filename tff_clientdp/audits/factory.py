"""Audits any TFF aggregation factory, seeing only the results that it returns."""

import math
from typing import Any

import numpy as np

from tff_clientdp.audits.result import MAX_CANARIES, MIN_CANARIES, WIDTH, Canaries, Evidence
from tff_clientdp.backends.tff.factory import rounds_of
from tff_clientdp.backends.tff.worker import tff_worker
from tff_clientdp.errors import check_count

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
    results = rounds_of(factory, *[[groups[0].blocks, WIDTH]] * 2)

    def cohort(group: Canaries) -> list[tuple[np.ndarray, ...]]:
        joined = group.present[rng.random(len(group.present)) < sampling_rate]
        return [tuple(canary_norm * part for part in group.direction(c)) for c in joined]

    def scores(group: Canaries) -> np.ndarray:
        seen = map(group.project, results(cohort(group) for _ in range(rounds)))
        # A factory's scale is unknown, and may change from round to round.
        return np.sum([each / (each.std() or 1) for each in map(np.nan_to_num, seen)], axis=0)

    with tff_worker():
        present, absent = zip(*(group.split(scores(group)) for group in groups), strict=True)
    return Evidence(
        {"epsilon": claim, "delta": delta, "rounds": rounds},
        np.concatenate(present),
        np.concatenate(absent),
    )
