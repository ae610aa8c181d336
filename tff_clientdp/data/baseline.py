"""Examples by client, and what their sums show: the constant guess, and the gradients' sizes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from scipy import special
from scipy.sparse.linalg import LinearOperator, eigsh

from tff_clientdp.privacy.statistics import ClientIndex, Histogram, bound_for, learn_cap, octaves
from tff_clientdp.privacy.sums import CONSTANT, NORMS, SIZES, Allocation
from tff_clientdp.tables.sparse_rows import Features, RowSums, as_rows, spans, subset


@dataclass(frozen=True, eq=False)
class ByClient:
    """Unless the clients are public, nothing that is computed here may be shown without noise.

    Attributes:
        features: All of the data's, or all of the test data's. These examples are its `rows`.
        width: The number of classes, or 1.
    """

    features: Features
    rows: np.ndarray
    labels: np.ndarray
    index: ClientIndex
    width: int

    @classmethod
    def of(
        cls,
        features: Features,
        labels: np.ndarray,
        owners: np.ndarray,
        width: int,
        kept: np.ndarray | None = None,
    ) -> ByClient:
        rows = np.argsort(owners, kind="stable")
        rows = rows if kept is None else rows[kept[rows]]
        return cls(features, rows, labels[rows], ClientIndex(owners[rows]), width)

    @functools.cached_property
    def matrix(self) -> Any:
        return as_rows(subset(self.features, self.rows))

    def dense_outputs(self, tensors: list[np.ndarray]) -> np.ndarray:
        """Takes the kernels and biases of ReLU layers, and of a last one without an activation.

        It avoids BLAS, which may round a row by its place among others.
        """
        outputs = self.matrix.times(tensors[0]) + tensors[1]
        for kernel, bias in zip(tensors[2::2], tensors[3::2], strict=True):
            outputs = np.einsum("ri,io->ro", np.maximum(outputs, 0), kernel) + bias
        return outputs.astype(float)

    def everywhere(self, outputs: list[float] | np.ndarray) -> np.ndarray:
        return np.tile(outputs, (len(self.labels), 1))

    def errors(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the loss's gradient in the outputs. For values, the loss is ½ error²."""
        if self.width == 1:
            return outputs - self.labels[:, None]
        chances = special.softmax(outputs, 1) if len(outputs) else outputs
        return chances - (self.labels[:, None] == np.arange(self.width))

    def gradient_norms(self, errors: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
        """Returns the norm of each client's summed gradient in the linear model."""
        sizes, rows = self.index.sizes if sizes is None else sizes, self.matrix
        by_layer = [
            RowSums(rows.subset(span), errors[span], sizes[clients]).norms()
            for clients, span in spans(sizes, rows, errors.shape[1])
        ]
        return np.linalg.norm(np.concatenate([np.zeros((0, 2)), *by_layer]), axis=1)


# The target's centre is usually within this many deviations of its mean.
_CENTRE_DEVIATION = 0.3


class Baseline(msgspec.Struct, frozen=True):
    """The best guess that ignores the features. A client weighs its rows over `cap`, at most 1.

    Attributes:
        outputs: The guess: the logarithms of the classes' shares, or the target's mean.
        weight: That of all clients.
        bound: For a client's weighted mean error.
        standard_error: The deviation of the noise in the guess's mean error.
    """

    outputs: list[float]
    cap: float
    weight: float
    bound: float
    standard_error: float = msgspec.field(name="doubt")

    @property
    def shares(self) -> np.ndarray:
        return np.exp(self.outputs)


@dataclass(frozen=True)
class GradientStatistics:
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
    trust = _CENTRE_DEVIATION**2 / (_CENTRE_DEVIATION**2 + noise**2)
    mean = float(trust * found.values[0] / weight)
    return Baseline([mean], cap, float(weight), bound, float(noise * math.sqrt(trust)))


def learn_gradient_statistics(
    examples: ByClient, allocation: Allocation, baseline: Baseline, spectrum: list[float] | None
) -> GradientStatistics:
    """`spectrum` is what the whitening showed. Exact sums can afford to measure it instead."""
    top, trace = spectrum or _measured_spectrum(examples)
    mean_size = baseline.cap * baseline.weight / allocation.clients
    variance = float(1 - baseline.shares @ baseline.shares) if examples.width > 1 else 1.0
    norms = examples.gradient_norms(examples.errors(examples.everywhere(baseline.outputs)))
    guess = math.sqrt(trace * variance * mean_size)
    spread = octaves(allocation.sums, NORMS.name, allocation.cost(NORMS), norms, guess)
    return GradientStatistics(top, trace, spread, mean_size)


def _measured_spectrum(examples: ByClient) -> tuple[float, float]:
    rows, count = examples.matrix, len(examples.labels)

    def second_moment(vector: np.ndarray) -> np.ndarray:
        reach = rows.times(vector[:-1, None]) + vector[-1]
        return RowSums(rows, reach / count, np.array([count])).scaled_sum(np.ones((1, 2)))

    start = np.random.default_rng(0).normal(size=rows.shape[1] + 1)
    operator = LinearOperator((len(start),) * 2, second_moment, dtype=float)
    top = eigsh(operator, 1, v0=start, tol=1e-3, return_eigenvectors=False)[0]
    lengths = examples.gradient_norms(np.ones((count, 1)), np.ones(count, int))
    return float(top), float(np.mean(lengths**2))
