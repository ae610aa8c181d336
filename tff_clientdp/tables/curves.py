"""Curves of a table's quantities, and products of two columns, as further features of its rows.

They follow from the encoding alone, so they cost no privacy. A quantity's curves are cosines of
its values' ranks, made orthonormal under its quantiles, which lets the noise harm them least.
A stored run builds its curves again from their number, so no constant here may change.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from tff_clientdp.tables.embedded import Embedded
from tff_clientdp.tables.encoding import Encoding
from tff_clientdp.tables.features import STEPS, NumericFeatures, TokenFeatures
from tff_clientdp.tables.sparse_rows import Features, SparseRows, stacked_blocks
from tff_clientdp.tables.table import Table

MAX_CURVES = 512
# The shares of a label's variance that the bends and the products are expected to explain, and
# how fast that falls with their order. Among many pairs of columns, few interact.
_BENDS, _BEND_DECAY = 0.3, 1.5
_PRODUCTS, _PRODUCT_DECAY, _MOST_PRODUCT_ORDER = 2.0, 2.0, 32
# A curve that is far more promising than the first one left out has a scale near 1.
_TAPER = 0.3
_LEAST_CATEGORY, _LEAST_BEND, _CLOSEST_KNOTS, _HIGHEST_PEAK = 0.05, 0.1, 0.02, 2.5
# Beyond this many, a pair is never promising enough to be worth listing.
_MOST_PAIRED = 64
_ROWS_PER_BLOCK = 8192


@dataclass(frozen=True, eq=False)
class Spline:
    """Functions of one feature, as it is before whitening. They are straight between the knots.

    Attributes:
        place: The feature's, in a row.
        unwhitening: With `centre`, it gives the feature back from the whitened ones.
        values: Knot × function.
    """

    place: int
    unwhitening: np.ndarray
    centre: float
    knots: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Curves:
    """Curve j is `scales[j]` times the functions numbered `left[j]` and `right[j]`.

    Function 0 is the constant 1, and those of the splines follow in order.

    Attributes:
        start: The place of the first whitened feature.
    """

    start: int
    splines: list[Spline]
    left: list[int]
    right: list[int]
    scales: list[float]

    def appended_to(self, features: Features) -> Features:
        """Returns the rows with their curves at the end. Each depends on its own row alone."""
        starts = range(0, len(features), _ROWS_PER_BLOCK)
        blocks = (slice(start, start + _ROWS_PER_BLOCK) for start in starts)
        curves = ((rows, self._of(self._unwhitened(features, rows)).T) for rows in blocks)
        shape = len(features), features.shape[1] + len(self.scales)
        if isinstance(features, SparseRows):
            raw, size = features.raw, features.raw.nnz + len(features) * len(self.scales)
            joined = (
                (rows, sparse.hstack([raw[rows], sparse.csr_matrix(each)], "csr"))
                for rows, each in curves
            )
            return replace(features, raw=stacked_blocks(joined, shape, size))
        found = np.empty(shape, np.float32)
        for rows, each in curves:
            found[rows] = np.hstack([features[rows], each])
        return found

    def as_ramps(self) -> dict[str, np.ndarray]:
        """Returns the same functions as a graph computes them, from the whitened features x.

        They are first + clip(x @ slopes + offsets, 0, 1) @ rises, with a ramp between two knots.
        """
        gaps = [np.diff(each.knots) for each in self.splines]
        pairs = list(zip(self.splines, gaps, strict=True))
        rises = sparse.block_diag([np.diff(each.values, axis=0) for each in self.splines])
        return {
            "slopes": np.hstack([np.outer(each.unwhitening, 1 / gap) for each, gap in pairs]),
            "offsets": np.hstack([(each.centre - each.knots[:-1]) / gap for each, gap in pairs]),
            "rises": np.pad(rises.toarray(), [(0, 0), (1, 0)]),
            "first": np.hstack([1, *(each.values[0] for each in self.splines)]),
        }

    def _unwhitened(self, features: Features, rows: slice) -> np.ndarray:
        if isinstance(features, SparseRows):
            return features.raw[rows][:, [each.place for each in self.splines]].toarray().T
        matrix = np.array([each.unwhitening for each in self.splines])
        whitened = features[rows, self.start : self.start + matrix.shape[1]].astype(float)
        # BLAS may round a row by its place among others.
        return np.einsum("fw,rw->fr", matrix, whitened) + [[each.centre] for each in self.splines]

    def _of(self, inputs: np.ndarray) -> np.ndarray:
        functions = [np.ones((1, inputs.shape[1]))]
        for values, spline in zip(inputs, self.splines, strict=True):
            place = np.interp(values, spline.knots, np.arange(len(spline.knots)))
            below = np.minimum(place.astype(int), len(spline.knots) - 2)
            low, high = spline.values[below].T, spline.values[below + 1].T
            functions.append(low + (place - below) * (high - low))
        joined = np.concatenate(functions)
        return joined[self.left] * joined[self.right] * np.array(self.scales)[:, None]


class _Feature(NamedTuple):
    """One that can have curves.

    Attributes:
        weight: How much it is expected to matter, where a quantity has 1.
        waves: Knot × function. They are orthonormal, and the smoothest comes first.
        bends: The same, less what the column's own features express already.
        bend_sizes: The variances that those have left.
    """

    column: str
    place: int
    weight: float
    knots: np.ndarray
    waves: np.ndarray
    bends: np.ndarray
    bend_sizes: np.ndarray


class _Term(NamedTuple):
    """One bend, or two waves to multiply. Each part is a feature's number and a function's."""

    promise: float
    size: float
    parts: tuple[tuple[int, int], ...]


class Candidates:
    """The curves that an encoding allows, the most promising first.

    Attributes:
        promises: The share of the label's variance that each is expected to explain.
    """

    def __init__(self, encoding: Encoding) -> None:
        self._encoding, self._features = encoding, list(_features(encoding))
        terms = itertools.chain(_bends(self._features), _products(self._features))
        self._terms = heapq.nlargest(MAX_CURVES + 1, terms, key=lambda term: term.promise)
        self.promises = np.array([term.promise for term in self._terms[:MAX_CURVES]])

    def scales(self, count: int) -> np.ndarray:
        """Returns those of the first curves, if the rest are left out."""
        promises = self.promises[:count]
        # Equally promising curves must not all get a scale of 0.
        least = promises.min(initial=np.inf)
        cut = next((each.promise for each in self._terms[count:] if each.promise < least), 0)
        return np.sqrt(1 - (cut / promises) ** _TAPER)

    def variance(self, count: int) -> float:
        """Returns what the first curves add to a row's squared length."""
        scales = self.scales(count)
        return float(scales**2 @ [term.size for term in self._terms[: len(scales)]])

    def first(self, count: int) -> Curves | None:
        if not (terms := self._terms[: min(count, MAX_CURVES)]):
            return None
        used = sorted({(*part, len(term.parts)) for term in terms for part in term.parts})
        numbers = {key: number for number, key in enumerate(used, 1)}
        start = sum(c.width for c in self._encoding.columns if isinstance(c, Embedded))
        unwhitening = np.linalg.pinv(np.array(self._encoding.whitening) / STEPS)
        splines = []
        for number, keys in itertools.groupby(used, lambda key: key[0]):
            each = self._features[number]
            values = [(each.bends if parts == 1 else each.waves)[:, k] for _, k, parts in keys]
            back = unwhitening[:, each.place], self._encoding.centre[each.place] / STEPS
            splines.append(Spline(start + each.place, *back, each.knots, np.column_stack(values)))
        sides = [[*(numbers[*part, len(t.parts)] for part in t.parts), 0] for t in terms]
        left, right = ([side[n] for side in sides] for n in (0, 1))
        return Curves(start, splines, left, right, self.scales(count).tolist())


def _features(encoding: Encoding) -> Iterator[_Feature]:
    """In a row, the listed tokens come first, and then the quantities."""
    place, means = 0, np.array(encoding.centre) / STEPS
    for column in encoding.columns:
        tokens = column.ids if isinstance(column, NumericFeatures) else column
        count = len(tokens.listed) if isinstance(tokens, TokenFeatures) else 0
        # Of two categories, the second says nothing more.
        shares = means[place : place + (1 if count == 2 else count) * (tokens is column)]
        for number, share in enumerate(shares, place):
            if _LEAST_CATEGORY < share < 1 - _LEAST_CATEGORY:
                weight = 4 * share * (1 - share) / math.sqrt(max(count - 1, 1))
                masses = np.array([1 - share, share])
                yield _feature(column.name, number, weight, masses, np.array([[0.0], [1.0]]), 0)
        place += count
    for column in (each for each in encoding.columns if isinstance(each, NumericFeatures)):
        # A long tail is spread best by its bent form, which is its second feature.
        form, values = int(column.bend is not None), np.array(column.quantiles or [])
        if len(values) and place + form < len(means):
            forms = column.encode(Table("", pd.DataFrame({column.name: values})), values)
            cells = np.rint(forms[:, form] / _CLOSEST_KNOTS)
            _, firsts, counts = np.unique(cells, return_index=True, return_counts=True)
            if len(firsts) > 1:
                own = forms[firsts, : 1 + 2 * form].astype(float)
                yield _feature(column.name, place + form, 1.0, counts / counts.sum(), own, form)
        place += column.width


def _feature(
    column: str, place: int, weight: float, masses: np.ndarray, own: np.ndarray, form: int
) -> _Feature:
    """`own` are the column's features at the knots, which are those of the one numbered `form`."""
    ranks, roots = masses.cumsum() - masses / 2, np.sqrt(masses)[:, None]
    axes, steps = np.linalg.qr(roots * np.cos(np.pi * np.outer(ranks, np.arange(len(ranks)))))
    waves = (axes * np.sign(np.diag(steps)) / roots)[:, 1:]
    # A rare value must not make its row so long that it is always clipped.
    waves /= np.maximum(np.abs(waves).max(axis=0) / _HIGHEST_PEAK, 1)
    centred = own - masses @ own
    weighted = centred.T * masses
    gram = weighted @ centred + 0.01 * np.eye(own.shape[1])
    bends = waves - centred @ np.linalg.solve(gram, weighted @ waves)
    # Rounding keeps the last bits, which differ by machine, from deciding the order.
    return _Feature(column, place, weight, own[:, form], waves, bends, (masses @ bends**2).round(4))


def _bends(features: list[_Feature]) -> Iterator[_Term]:
    worth = sum(each.weight for each in features)
    for number, each in enumerate(features):
        for order, size in enumerate(each.bend_sizes.tolist()):
            if size > _LEAST_BEND:
                promise = _BENDS / worth * size / (order + 1) ** _BEND_DECAY
                yield _Term(promise, size, ((number, order),))


def _products(features: list[_Feature]) -> Iterator[_Term]:
    numbered = list(enumerate(features)) if len(features) <= _MOST_PAIRED else []
    pairs = [(a, b) for a, b in itertools.combinations(numbered, 2) if a[1].column != b[1].column]
    worth = sum(one.weight * other.weight for (_, one), (_, other) in pairs)
    worth = max(worth, sum(each.weight for each in features), 3)
    for (first, one), (second, other) in pairs:
        share = _PRODUCTS * one.weight * other.weight / worth**2
        for left in range(one.waves.shape[1]):
            for right in range(min(other.waves.shape[1], _MOST_PRODUCT_ORDER // (left + 1))):
                promise = share / ((left + 1) * (right + 1)) ** _PRODUCT_DECAY
                yield _Term(promise, 1.0, ((first, left), (second, right)))
