"""Examples in order of client, from which the parts of a sum are made."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from scipy import special

from tff_clientdp.data.sparse_rows import Features, RowSums, SparseRows, spans, subset
from tff_clientdp.privacy.statistics import ClientIndex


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
    def sparse_rows(self) -> SparseRows:
        return SparseRows.of(subset(self.features, self.rows))

    def dense_outputs(self, tensors: list[np.ndarray]) -> np.ndarray:
        """Takes the kernels and biases of ReLU layers, and of a last one without an activation.

        It avoids BLAS, which may round a row by its place among others.
        """
        outputs = self.sparse_rows.times(tensors[0]) + tensors[1]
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
        sizes, rows = self.index.sizes if sizes is None else sizes, self.sparse_rows
        by_layer = [
            RowSums(rows.subset(span), errors[span], sizes[clients]).norms()
            for clients, span in spans(sizes, rows, errors.shape[1])
        ]
        return np.linalg.norm(np.concatenate([np.zeros((0, 2)), *by_layer]), axis=1)
