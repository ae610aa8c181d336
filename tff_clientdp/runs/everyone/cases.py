"""Protected examples, by client. Nothing that is computed here may be shown without noise."""

import numpy as np
from scipy import sparse, special

from tff_clientdp.data.row_sums import RowSums, spans
from tff_clientdp.data.sealed import Unsealed
from tff_clientdp.data.sparse_rows import SparseRows, subset
from tff_clientdp.runs.everyone.holdings import Holdings


class Cases:
    """All clients' examples, or only the held-out clients'."""

    def __init__(self, data: Unsealed, held_out: bool = False) -> None:
        order = np.argsort(data.owners, kind="stable")
        order = order[data.is_held_out[order]] if held_out else order
        self._rows, self.labels = SparseRows.of(subset(data.features, order)), data.labels[order]
        self.holdings = Holdings(data.owners[order])
        self.width = len(data.classes or [0])

    def outputs(self, weights: np.ndarray, hidden: tuple[int, ...] = ()) -> np.ndarray:
        """Applies the linear model or the mlp.

        Products are sparse, since a dense one may round a row by its place among the others.
        """
        values, inputs = np.zeros(0), self._rows.shape[1]
        for layer, width in enumerate((*hidden, self.width)):
            kernel, bias, weights = np.split(weights, np.cumsum([inputs * width, width]))
            kernel, inputs = kernel.reshape(inputs, width), width
            values = (
                sparse.csr_matrix(values.clip(0)) @ kernel if layer else self._rows.times(kernel)
            )
            values = values + bias.astype(float)
        return values

    def errors(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the loss's slopes in the outputs. For values, the loss is ½ error²."""
        if self.width == 1:
            return outputs - self.labels[:, None]
        return probabilities(outputs) - (self.labels[:, None] == np.arange(self.width))

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the squared error or the log loss."""
        if self.width == 1:
            return np.square(outputs[:, 0] - self.labels)
        return -np.log(probabilities(outputs)[np.arange(len(outputs)), self.labels] + 1e-30)

    def everywhere(self, outputs: np.ndarray) -> np.ndarray:
        return np.tile(outputs, (len(self.labels), 1))

    def gradient_norms(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the norm of each client's summed gradient in the linear model."""
        errors, sizes = self.errors(outputs), self.holdings.sizes
        by_layer = [
            RowSums(self._rows.subset(rows), errors[rows], sizes[clients]).norms()
            for clients, rows in spans(sizes, self._rows, self.width)
        ]
        return np.linalg.norm(np.concatenate([np.zeros((0, 2)), *by_layer]), axis=1)


def probabilities(logits: np.ndarray) -> np.ndarray:
    return special.softmax(logits, 1) if len(logits) else logits
