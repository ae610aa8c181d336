"""A linear model on the unprotected test data. Whatever is tuned here costs no privacy."""

from collections.abc import Callable

import numpy as np
from scipy import special

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.row_sums import RowSums, spans
from tff_clientdp.data.sparse_rows import SparseRows

_SCALES = np.linspace(0, 1.5, 16)


class HeldOut:
    """Weights are the kernel and then the bias, as one vector. For values, the loss is ½ error².

    Attributes:
        sizes: Each test client's rows. Where the test data has no ids, each row is a client.
        constant: The weights of the best guess that ignores the features.
        curvature: The largest eigenvalue of the loss's Hessian in the outputs, at the constant.
        total_curvature: Its trace.
    """

    def __init__(self, data: FederatedData) -> None:
        owners = np.arange(len(data.test_labels)) if data.test_owners is None else data.test_owners
        order = np.argsort(owners, kind="stable")
        self.rows, self._labels = (
            SparseRows.of(data.test_features).subset(order),
            data.test_labels[order],
        )
        self.sizes = np.unique(owners, return_counts=True)[1]
        self.outputs = len(data.classes) if data.classes else 1
        bias, self.curvature, self.total_curvature = self._labels.mean(keepdims=True), 1.0, 1.0
        if data.classes:
            shares = np.bincount(self._labels, minlength=self.outputs) + 1.0
            shares /= shares.sum()
            bias, self.total_curvature = np.log(shares), float(1 - shares @ shares)
            self.curvature = _top_eigenvalue(lambda v: shares * (v - shares @ v), self.outputs)
        self.constant = np.pad(bias, (self.rows.shape[1] * self.outputs, 0)).astype(np.float32)
        self.constant_loss = self.loss(self.constant)

    def loss(self, weights: np.ndarray) -> float:
        return self._loss(self._logits(weights))

    def gradient_norms(self, weights: np.ndarray) -> np.ndarray:
        """Returns the norm of each client's summed gradient, over a mean client's rows."""
        return self._norms(self._errors(self._logits(weights)))

    def spread(self) -> tuple[float, float]:
        """Returns the largest eigenvalue and the trace of the rows' second moment, with a bias."""
        count = len(self.rows)

        def second_moment(vector: np.ndarray) -> np.ndarray:
            reach = self.rows.times(vector[:-1, None]) + vector[-1]
            return RowSums(self.rows, reach / count, np.array([count])).scaled_sum(np.ones((1, 2)))

        lengths = self._norms(np.ones((count, 1)), np.ones(count, int))
        return _top_eigenvalue(second_moment, self.rows.shape[1] + 1), float(np.mean(lengths**2))

    def with_bias_restored(self, weights: np.ndarray, clip_norm: float) -> np.ndarray:
        """Gives the bias what clipping to `clip_norm` takes from the test clients' mean error."""
        errors = self._errors(logits := self._logits(weights))
        kept = np.repeat(1 / np.maximum(self._norms(errors) / clip_norm, 1), self.sizes)
        gap = errors.mean(axis=0)
        # Never past the test data's own mean, which is itself noisy.
        cut = np.clip(gap - np.average(errors, 0, kept), np.minimum(gap, 0), np.maximum(gap, 0))
        shift = -cut
        if self.outputs > 1:
            shift = np.log1p(-cut / (special.softmax(logits, 1).mean(axis=0) + 1 / len(errors)))
        return weights + np.pad(shift, (len(weights) - self.outputs, 0)).astype(np.float32)

    def rescaled(self, weights: np.ndarray, may_stretch: bool) -> np.ndarray:
        """Returns the best point on the line from the constant through `weights`."""
        bias = self.constant[-self.outputs :]
        learnt, scales = self._logits(weights) - bias, _SCALES[may_stretch | (_SCALES <= 1)]
        best = min(scales, key=lambda scale: self._loss(bias + np.float32(scale) * learnt))
        return (
            self.constant + np.float32(best) * (weights - self.constant) if best else self.constant
        )

    def _logits(self, weights: np.ndarray) -> np.ndarray:
        kernel, bias = np.split(weights, [-self.outputs])
        # By columns, since NumPy is slow to reduce along rows of two or three values.
        return np.asfortranarray(self.rows.times(kernel.reshape(-1, self.outputs)) + bias)

    def _loss(self, logits: np.ndarray) -> float:
        if self.outputs == 1:
            return float(np.mean(np.square(logits[:, 0] - self._labels, dtype=float))) / 2
        lowered = logits - logits.max(axis=1, keepdims=True)
        right = lowered[np.arange(len(logits)), self._labels]
        return float(np.mean(np.log(np.exp(lowered).sum(axis=1)) - right, dtype=float))

    def _errors(self, logits: np.ndarray) -> np.ndarray:
        if self.outputs == 1:
            return logits - self._labels[:, None]
        return special.softmax(logits, 1) - (self._labels[:, None] == np.arange(self.outputs))

    def _norms(self, errors: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
        sizes = self.sizes if sizes is None else sizes
        by_layer = [
            RowSums(self.rows.subset(rows), errors[rows], sizes[clients]).norms()
            for clients, rows in spans(sizes, self.rows, errors.shape[1])
        ]
        return np.linalg.norm(np.concatenate(by_layer), axis=1) / sizes.mean()


def _top_eigenvalue(times: Callable[[np.ndarray], np.ndarray], size: int) -> float:
    """Twenty power steps are close enough for a step size, and the same in every run."""
    vector = np.random.default_rng(0).normal(size=size)
    for _ in range(20):
        vector = times(vector / np.linalg.norm(vector))
    return float(np.linalg.norm(vector))
