"""A wide table's features in sparse form, and a linear model's gradients on any table's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, TypeAlias

import numpy as np
from scipy import sparse

_GROUP_VALUES = 2**19


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A row is `raw`, with its first columns centred and whitened. Indexing gives dense float32.

    Attributes:
        raw: Float32 values in CSR form.
        centre: One float64 value for each of those first columns, the head.
        whitening: A float64 matrix, head × head.
    """

    raw: sparse.csr_matrix
    centre: np.ndarray
    whitening: np.ndarray

    ndim: ClassVar[int] = 2
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)

    @classmethod
    def of(cls, features: Features) -> SparseRows:
        if isinstance(features, SparseRows):
            return features
        rows = features.reshape(len(features), np.prod(features.shape[1:]))
        return cls(sparse.csr_matrix(rows, dtype=np.float32), np.zeros(0), np.zeros((0, 0)))

    @property
    def shape(self) -> tuple[int, int]:
        return self.raw.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, wanted: Any) -> np.ndarray:
        rows, *columns = wanted if isinstance(wanted, tuple) else (wanted,)
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.array(rows)
        numbers = np.flatnonzero(numbers) if numbers.dtype == bool else numbers
        dense, head = self.raw[numbers.ravel()].toarray(), len(self.centre)
        # In float64, so that a row's float32 values don't depend on the rows beside it.
        dense[:, :head] = (dense[:, :head] - self.centre) @ self.whitening
        return dense.reshape(*numbers.shape, self.shape[1])[..., *columns]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def subset(self, rows: np.ndarray | slice) -> SparseRows:
        return replace(self, raw=self.raw[rows])

    def times(self, kernel: np.ndarray) -> np.ndarray:
        """Returns `self[:] @ kernel`."""
        return self.multiplier(kernel)(self)

    def multiplier(self, kernel: np.ndarray) -> Callable[[SparseRows], np.ndarray]:
        """Returns a function that does `times` for any subset, with the shared work done once."""
        head = self.whitening @ kernel[: len(self.centre)]
        unwhitened = np.concatenate([head, kernel[len(head) :]]).astype(np.float32)
        offset = (self.centre @ head).astype(np.float32)
        return lambda rows: rows.raw @ unwhitened - offset

    @property
    def dense_width(self) -> int:
        return len(self.centre)

    def sums(self, picker: sparse.csr_matrix) -> tuple[np.ndarray, sparse.csr_matrix]:
        """Returns `picker @ self[:]` in float64, as its dense head and its sparse tail."""
        # Only the sums are made dense, since one client may hold any number of rows.
        head, tail = picker @ self.raw[:, : len(self.centre)], self.raw[:, len(self.centre) :]
        centres = np.outer(picker @ np.ones(len(self)), self.centre)
        return (head.toarray() - centres) @ self.whitening, picker @ tail


@dataclass(frozen=True, eq=False)
class DenseRows:
    """Does for a narrow table what `SparseRows` does. No row is rounded by its place."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dense_width(self) -> int:
        return self.shape[1]

    def subset(self, rows: np.ndarray | slice) -> DenseRows:
        return DenseRows(self.values[rows])

    def times(self, kernel: np.ndarray) -> np.ndarray:
        return self.multiplier(kernel)(self)

    def multiplier(self, kernel: np.ndarray) -> Callable[[DenseRows], np.ndarray]:
        by_output = np.ascontiguousarray(kernel.T, np.float32)
        return lambda rows: np.einsum("ri,oi->ro", rows.values, by_output)

    def sums(self, picker: sparse.csr_matrix) -> tuple[np.ndarray, sparse.csr_matrix]:
        return picker @ self.values, sparse.csr_matrix((picker.shape[0], 0))


Features: TypeAlias = np.ndarray | SparseRows


def as_rows(features: Features) -> Any:
    """Returns `SparseRows` or `DenseRows`, for a linear model to work on."""
    if isinstance(features, SparseRows):
        return features
    flat = features.reshape(len(features), math.prod(features.shape[1:]))
    return DenseRows(np.ascontiguousarray(flat, np.float32))


def subset(features: Features, rows: np.ndarray | slice) -> Features:
    """Returns some rows, by their numbers or their flags, in the form that they are held in."""
    return features.subset(rows) if isinstance(features, SparseRows) else features[rows]


def stacked(first: Features, second: Features) -> Features:
    """Returns the rows of both. Dense rows that join sparse ones stand for their `raw` values."""
    like = next((part for part in (first, second) if isinstance(part, SparseRows)), None)
    if like is None:
        return np.concatenate([first, second])
    raws = [SparseRows.of(part).raw for part in (first, second)]
    return replace(like, raw=sparse.vstack(raws, "csr"))


def stacked_blocks(
    blocks: Iterable[tuple[slice, sparse.csr_matrix]], shape: tuple[int, int], size: int
) -> sparse.csr_matrix:
    """Stacks blocks of at most `size` values in all, and never holds them beside the result."""
    index = np.int32 if max(size, shape[1]) < 2**31 else np.int64
    values, indices = np.empty(size, np.float32), np.empty(size, index)
    ends = np.zeros(shape[0] + 1, index)
    for rows, block in blocks:
        start = ends[rows.start]
        ends[1:][rows] = start + block.indptr[1:].astype(index)
        stretch = slice(start, start + block.nnz)
        values[stretch], indices[stretch] = block.data, block.indices
    return sparse.csr_matrix((values, indices, ends), shape)


def with_column(features: Features, values: np.ndarray) -> Features:
    """Returns flat rows with one more feature at their end."""
    column = values.astype(np.float32)[:, np.newaxis]
    if isinstance(features, SparseRows):
        return replace(features, raw=sparse.hstack([features.raw, column], "csr"))
    return np.hstack([features.reshape(len(features), -1), column])


def stored_arrays(features: Features) -> list[np.ndarray]:
    if not isinstance(features, SparseRows):
        return [features]
    raw = features.raw
    return [raw.data, raw.indices, raw.indptr, features.centre, features.whitening]


class RowSums:
    """Client c's kernel is Σ rowᵀ · weight over its own rows, and its bias is Σ weight.

    Both are formed, in float64, so their norms need no allowance. A client with a weight that
    isn't finite gets zeros.

    Args:
        rows: One client's after another's, `sizes` of each.
        weights: Row × output.
    """

    def __init__(
        self, rows: SparseRows | DenseRows, weights: np.ndarray, sizes: np.ndarray
    ) -> None:
        (count, outputs), clients = weights.shape, len(sizes)
        owners = np.repeat(np.arange(clients), sizes)
        is_broken = np.bincount(owners, ~np.isfinite(weights).all(axis=1), clients) > 0
        weights = np.where(is_broken[owners, None], 0, weights.astype(float))
        # It has a line for each client and output, and picks out that client's rows alone.
        lines = (outputs * owners[:, None] + np.arange(outputs)).ravel()
        picker = sparse.csc_matrix(
            (weights.ravel(), lines, np.arange(count + 1) * outputs), (clients * outputs, count)
        ).tocsr()
        self._bias, self._outputs = picker @ np.ones(count), outputs
        self._head, self._tail = rows.sums(picker)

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


def spans(
    sizes: np.ndarray, rows: SparseRows | DenseRows, outputs: int
) -> list[tuple[slice, slice]]:
    """Splits clients into groups whose sums take some MB. Each is (clients, rows)."""
    width = rows.dense_width
    values = outputs * (8 * sizes + width + 1) + sizes * width // 2
    # Groups of one size keep the cores equally busy.
    groups = (np.cumsum(values) - values) // (
        values.sum() // (values.sum() // _GROUP_VALUES + 1) + 1
    )
    edges = [*np.unique(groups, return_index=True)[1], len(sizes)]
    starts = np.append(0, np.cumsum(sizes))
    return [(slice(a, b), slice(starts[a], starts[b])) for a, b in pairwise(edges)]
