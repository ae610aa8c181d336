"""Learns the constant guess, and all else that a linear model's training settings follow from."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from tff_clientdp.data.by_client import ByClient
from tff_clientdp.data.sparse_rows import RowSums
from tff_clientdp.privacy.allocation import CONSTANT, NORMS, SIZES, Allocation
from tff_clientdp.privacy.statistics import Histogram, bound_for, learn_cap, octaves

# The target's centre is usually within this many deviations of its mean.
_CENTRE_DOUBT = 0.3


class Baseline(NamedTuple):
    """The best guess that ignores the features. A client weighs its rows over `cap`, at most 1.

    Attributes:
        outputs: The guess: the logarithms of the classes' shares, or the target's mean.
        weight: That of all clients.
        bound: For a client's weighted mean error.
        doubt: The deviation of the noise in the guess's mean error.
    """

    outputs: list[float]
    cap: float
    weight: float
    bound: float
    doubt: float

    @property
    def shares(self) -> np.ndarray:
        return np.exp(self.outputs)


class Survey(NamedTuple):
    """What a table's recipe needs to know. For values, the loss is ½ error².

    Attributes:
        top: The largest eigenvalue of the rows' second moment, with a bias. `trace` is its trace.
        norms: How the norms of the clients' summed gradients at the constant are spread, in log₂.
        mean_size: A client's usual number of rows.
    """

    top: float
    trace: float
    norms: Histogram
    mean_size: float

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Survey:
        return cls(**stored | {"norms": Histogram(*map(np.array, stored["norms"]))})

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"norms": [each.tolist() for each in self.norms]}


def learn_baseline(examples: ByClient, allocation: Allocation) -> Baseline:
    sums, index, name, cost = (
        allocation.sums,
        examples.index,
        CONSTANT.name,
        allocation.cost(CONSTANT),
    )
    cap = learn_cap(sums, SIZES.name, allocation.cost(SIZES), index.sizes, cost)
    least = allocation.clients / (10 * cap)
    if examples.width > 1:
        found = sums.total(name, cost, index.shares(examples.labels, examples.width, cap))
        # A class that the noise or the sample may hide must not look impossible.
        counts = (found.values + np.hypot(found.values, 2 * max(found.deviation, 1 / cap))) / 2
        weight = max(float(counts.sum()), least)
        outputs = np.log(counts / counts.sum()).tolist()
        return Baseline(outputs, cap, weight, 1.0, found.deviation / weight)
    count = sums.total(name, cost / 5, np.minimum(index.sizes / cap, 1)[:, None])
    weight, parts = max(count.values[0], least, count.deviation), index.means(examples.labels, cap)
    bound = max(bound_for(octaves(sums, name, cost / 5, np.abs(parts), 1), cost), 0.5)
    found = sums.total(name, cost * 3 / 5, parts[:, None], bound)
    noise = found.deviation / weight
    trust = _CENTRE_DOUBT**2 / (_CENTRE_DOUBT**2 + noise**2)
    mean = float(trust * found.values[0] / weight)
    return Baseline([mean], cap, float(weight), bound, float(noise * math.sqrt(trust)))


def learn_survey(
    examples: ByClient, allocation: Allocation, baseline: Baseline, spectrum: list[float] | None
) -> Survey:
    """`spectrum` is what the whitening showed. Exact sums can afford to measure it instead."""
    top, trace = spectrum or _measured_spectrum(examples)
    mean_size = baseline.cap * baseline.weight / allocation.clients
    variance = float(1 - baseline.shares @ baseline.shares) if examples.width > 1 else 1.0
    norms = examples.gradient_norms(examples.errors(examples.everywhere(baseline.outputs)))
    guess = math.sqrt(trace * variance * mean_size)
    spread = octaves(allocation.sums, NORMS.name, allocation.cost(NORMS), norms, guess)
    return Survey(top, trace, spread, mean_size)


def _measured_spectrum(examples: ByClient) -> tuple[float, float]:
    rows, count = examples.sparse_rows, len(examples.labels)

    def second_moment(vector: np.ndarray) -> np.ndarray:
        reach = rows.times(vector[:-1, None]) + vector[-1]
        return RowSums(rows, reach / count, np.array([count])).scaled_sum(np.ones((1, 2)))

    start = np.random.default_rng(0).normal(size=rows.shape[1] + 1)
    operator = LinearOperator((len(start),) * 2, second_moment, dtype=float)
    top = eigsh(operator, 1, v0=start, tol=1e-3, return_eigenvectors=False)[0]
    lengths = examples.gradient_norms(np.ones((count, 1)), np.ones(count, int))
    return float(top), float(np.mean(lengths**2))
