"""Turns values of rows into one row of values for each client."""

import numpy as np
from scipy import sparse


class Holdings:
    """Whose each row is. A client's result depends on its own rows alone.

    Attributes:
        sizes: Each client's rows. None has 0.
    """

    def __init__(self, owners: np.ndarray) -> None:
        _, self.owners, self.sizes = np.unique(owners, return_inverse=True, return_counts=True)

    def means(self, values: np.ndarray | sparse.spmatrix, cap: float = 1.0) -> np.ndarray:
        """Returns each client's mean. That of one with under `cap` rows shrinks in proportion."""
        rows, weights = len(self.owners), 1 / np.maximum(self.sizes, cap)[self.owners]
        shape = len(self.sizes), rows
        return sparse.csr_matrix((weights, (self.owners, np.arange(rows))), shape) @ values

    def shares(self, codes: np.ndarray, width: int, cap: float = 1.0) -> sparse.csr_matrix:
        """Returns the share of each client's rows that has each code. A negative code is none."""
        rows = np.flatnonzero(codes >= 0)
        flags = sparse.csr_matrix((np.ones(len(rows)), (rows, codes[rows])), (len(codes), width))
        return self.means(flags, cap)

    def ranks(self) -> np.ndarray:
        """Returns each row's number among its client's rows."""
        order, ranks = np.argsort(self.owners, kind="stable"), np.empty(len(self.owners), int)
        starts = self.sizes.cumsum() - self.sizes
        ranks[order] = np.arange(len(order)) - starts.repeat(self.sizes)
        return ranks
