"""Each client's rows, weighted and added up: the gradient of a linear model, kept sparse."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from tff_clientdp.data.sparse_rows import SparseRows


class RowSums:
    """Client c's kernel is Σ rowᵀ · weight over its own rows, and its bias is Σ weight.

    Both are formed, in float64, so their norms need no allowance. A client with a weight that
    isn't finite gets zeros.

    Args:
        rows: One client's after another's, `sizes` of each.
        weights: Row × output.
    """

    def __init__(self, rows: SparseRows, weights: np.ndarray, sizes: np.ndarray) -> None:
        (count, outputs), clients, head = weights.shape, len(sizes), len(rows.centre)
        owners = np.repeat(np.arange(clients), sizes)
        is_broken = np.bincount(owners, ~np.isfinite(weights).all(axis=1), clients) > 0
        weights = np.where(is_broken[owners, None], 0, weights.astype(float))
        # It has a line for each client and output, and picks out that client's rows alone.
        lines = (outputs * owners[:, None] + np.arange(outputs)).ravel()
        picker = sparse.csc_matrix(
            (weights.ravel(), lines, np.arange(count + 1) * outputs), (clients * outputs, count)
        ).tocsr()
        sums, self._outputs = picker @ rows.raw, outputs
        self._bias = picker @ np.ones(count)
        self._head = (sums[:, :head].toarray() - np.outer(self._bias, rows.centre)) @ rows.whitening
        self._tail = sums[:, head:]

    def norms(self) -> np.ndarray:
        """Returns client × (kernel, bias)."""
        tail = self._tail.power(2) @ np.ones(self._tail.shape[1])
        squares = [np.einsum("ij,ij->i", self._head, self._head) + tail, self._bias**2]
        return np.sqrt(np.reshape(squares, (2, -1, self._outputs)).sum(axis=2)).T

    def scaled_sum(self, scales: np.ndarray) -> np.ndarray:
        """Returns the kernel and the bias as one vector. `scales` is client × (kernel, bias)."""
        by_line = sparse.kron(scales[:, 0], sparse.identity(self._outputs), "csr")
        kernel = np.hstack([by_line @ self._head, (by_line @ self._tail).toarray()])
        return np.append(kernel.T, scales[:, 1] @ self._bias.reshape(-1, self._outputs))


def spans(sizes: np.ndarray, rows: SparseRows, outputs: int) -> list[tuple[slice, slice]]:
    """Splits clients into groups whose sums take some tens of MB. Each is (clients, rows)."""
    groups = np.cumsum(outputs * (8 * sizes + len(rows.centre) + 1)) // 2**20
    edges = [*np.unique(groups, return_index=True)[1], len(sizes)]
    starts = np.append(0, np.cumsum(sizes))
    return [(slice(a, b), slice(starts[a], starts[b])) for a, b in pairwise(edges)]
