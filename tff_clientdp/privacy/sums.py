"""The one way to learn of clients outside a training round: ask for a sum over them.

A caller makes one row for each client, from that client's records and from earlier answers alone.
`ExactSums` answers for public test data, and `NoisedSums` for protected clients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from scipy import sparse, special

from tff_clientdp.privacy.secret import Secret

# However large the budget, a name needs more clients than this.
FEW_CLIENTS = 4
# Costs are shares of an allowance, and their sum may pass it in the last bits.
_ROUNDING = 1 + 1e-12

Key = TypeVar("Key")
Parts: TypeAlias = np.ndarray | sparse.spmatrix
# The rows of all clients, or those of one group of clients after another.
AnyParts: TypeAlias = Parts | Iterator[Parts]
# Some rows, and how many rows the client of each has in all.
Blocks: TypeAlias = Iterable[tuple[np.ndarray, np.ndarray]]


class Noised(NamedTuple):
    """Sums, and the standard deviation of the noise in each."""

    values: np.ndarray
    deviation: float


class Sums:
    """Answers with sums over clients.

    Each request has a name, for the ledger, and a cost, which is 1/z² for the noise multiplier z.

    Attributes:
        allowance: The cost that all requests together may have.
        is_exact: Whether the clients are public. Then nothing is clipped or noised, the allowance
            is infinite, and a caller may ask for more detail than noise would leave.
        gain: The noise's variance, over the one that a request's cost pays for.
    """

    allowance: float
    is_exact: bool
    gain = 1.0

    def total(self, name: str, cost: float, parts: AnyParts, bound: float = 1.0) -> Noised:
        """Adds up one row for each client. A protected one is first cut to the norm `bound`."""
        raise NotImplementedError

    def names(
        self, name: str, cost: float, votes: Parts, keys: Sequence[Key], most: int, delta: float
    ) -> dict[Key, float]:
        """Returns the keys that may be published, with their votes. Each key names a column.

        The keys may come from the records, and must be sorted. A protected client keeps its `most`
        largest votes. That a key of one such client alone is returned has a chance of `delta`.
        """
        raise NotImplementedError

    def products(self, name: str, cost: float, blocks: Blocks, width: int, bound: float) -> Noised:
        """Adds up each client's mean of its rows' outer products. `bound` is for each row."""
        raise NotImplementedError


class ExactSums(Sums):
    """Answers without clipping or noise, so it is only for public data or a run without privacy."""

    allowance, is_exact = math.inf, True

    def total(self, name: str, cost: float, parts: AnyParts, bound: float = 1.0) -> Noised:
        sums = (np.asarray(each.sum(axis=0, dtype=float)).ravel() for each in _groups(parts))
        return Noised(functools.reduce(np.add, sums), 0.0)

    def names(
        self, name: str, cost: float, votes: Parts, keys: Sequence[Key], most: int, delta: float
    ) -> dict[Key, float]:
        # Rounding keeps the order of the clients from breaking ties.
        totals = self.total(name, cost, votes).values.round(9).tolist()
        return {key: total for key, total in zip(keys, totals, strict=True) if total > 0}

    def products(self, name: str, cost: float, blocks: Blocks, width: int, bound: float) -> Noised:
        return Noised(_outer_products(blocks, width, None), 0.0)


class NoisedSums(Sums):
    """Clips each client's part itself, and adds Gaussian noise. It can't be overdrawn.

    Costs add up, even where each is chosen by the answers before it, as long as they keep to an
    allowance that was fixed first (Smith and Thakurta, arXiv 2210.17520).

    Attributes:
        costs: What has been spent, by the name of the request.
        names_delta: What is left of the chance that a name of one client alone is published.
    """

    is_exact = False

    def __init__(
        self, secret: Secret, purpose: str, allowance: float, names_delta: float = 0.0
    ) -> None:
        self._secret, self._purpose, self._draws = secret, purpose, 0
        self.allowance, self.names_delta = allowance, names_delta * _ROUNDING
        self.costs: dict[str, float] = {}

    def total(self, name: str, cost: float, parts: AnyParts, bound: float = 1.0) -> Noised:
        sums = (_clipped_sum(each, bound) for each in _groups(parts))
        return self.release(name, cost, functools.reduce(np.add, sums), bound)

    def names(
        self, name: str, cost: float, votes: Parts, keys: Sequence[Key], most: int, delta: float
    ) -> dict[Key, float]:
        if not 0 < delta <= self.names_delta:
            raise RuntimeError(f"Releasing {name} would pass the allowance of δ.")
        self.names_delta -= delta
        sums = _clipped_sum(_largest(sparse.csr_matrix(votes), most), 1.0)
        totals, deviation = self.release(name, cost, sums, 1.0)
        threshold = FEW_CLIENTS - deviation * special.ndtri(delta / most)
        # A key without a vote is no candidate, or one client could bring any number of them.
        passed = np.flatnonzero((totals > threshold) & (sums > 0))
        return {keys[column]: float(totals[column]) for column in passed}

    def products(self, name: str, cost: float, blocks: Blocks, width: int, bound: float) -> Noised:
        found = self.release(name, cost, _outer_products(blocks, width, bound), bound**2)
        return Noised((found.values + found.values.T) / 2, found.deviation / math.sqrt(2))

    def release(self, name: str, cost: float, sums: np.ndarray, bound: float) -> Noised:
        """Noises sums that one client can move by a norm of at most `bound`."""
        if not 0 < cost <= self.allowance * _ROUNDING - sum(self.costs.values()):
            raise RuntimeError(f"Releasing {name} would pass the allowance.")
        self.costs[name] = self.costs.get(name, 0.0) + cost
        self._draws += 1
        return self.noised(f"{self._purpose} {self._draws}", cost, sums, bound)

    def noised(self, label: str, cost: float, sums: np.ndarray, bound: float) -> Noised:
        """Adds the noise of a release that has been charged. No label comes twice."""
        deviation = bound / math.sqrt(cost)
        return Noised(
            sums + deviation * self.normal(label, sums.size).reshape(sums.shape), deviation
        )

    def normal(self, label: str, size: int) -> np.ndarray:
        return self._secret.normal(label, size)


def pure_count(clients: int, epsilon: float, rng: np.random.Generator) -> int:
    """Adds discrete Laplace noise, which hides one client more or less at `epsilon`, with no δ."""
    up, down = rng.geometric(-math.expm1(-epsilon), 2).tolist()
    return clients + up - down


def _groups(parts: AnyParts) -> Iterable[Parts]:
    return parts if isinstance(parts, Iterator) else [parts]


def _clipped_sum(parts: Parts, bound: float) -> np.ndarray:
    parts = sparse.csr_matrix(parts, dtype=float, copy=True)
    parts.sum_duplicates()
    parts.data = _finite(parts.data)
    norms = np.sqrt(parts.power(2) @ np.ones(parts.shape[1]))
    return parts.T @ _scales(norms, bound)


def _outer_products(blocks: Blocks, width: int, bound: float | None) -> np.ndarray:
    sums = np.zeros((width, width))
    for rows, sizes in blocks:
        rows = _finite(rows)
        scales = 1.0 if bound is None else _scales(np.linalg.norm(rows, axis=1), bound)
        rows *= (scales / np.sqrt(sizes))[:, None]
        sums += rows.T @ rows
    return sums


def _finite(values: np.ndarray) -> np.ndarray:
    """Returns float64 values whose squares can't overflow."""
    return np.nan_to_num(values.astype(float)).clip(-1e100, 1e100)


def _scales(norms: np.ndarray, bound: float) -> np.ndarray:
    return bound / np.maximum(norms, bound)


def _largest(votes: sparse.csr_matrix, most: int) -> sparse.csr_matrix:
    """Keeps each client's `most` largest votes. Among equal ones, the earlier columns stay."""
    cells = votes.tocoo()
    cells.sum_duplicates()
    order = np.lexsort((cells.col, -cells.data, cells.row))
    rows = cells.row[order]
    kept = order[np.arange(len(rows)) - np.searchsorted(rows, rows) < most]
    return sparse.csr_matrix((cells.data[kept], (cells.row[kept], cells.col[kept])), votes.shape)


# Labels, categories or words, and units each get an equal share of the δ that pays for names.
# So do any groups.
_LISTS_OF_NAMES = 3


class Share(NamedTuple):
    """A statistic wants the clients to number `signal` deviations of its noise, for each column.

    It gets between the shares `least` and `most` of the budget.
    """

    name: str
    signal: float
    least: float
    most: float

    def of(self, capacity: float, clients: float, columns: float = 1) -> float:
        """Returns its cost, where one client can bear the cost `capacity` in all."""
        wanted = columns * (self.signal / clients) ** 2
        return min(max(wanted, self.least * capacity), self.most * capacity)


# The largest shares that one kind of data can take add up to under 0.9, so training gets some.
KINDS = Share("the columns' kinds", 14, 0.001, 0.08)
UNITS = Share("the columns' units", 10, 0.001, 0.01)
CLASSES = Share("the label set", 400, 0.005, 0.16)
UNNAMED = Share("the share of other labels", 60, 0.001, 0.06)
TARGET = Share("the target's scale", 60, 0.005, 0.2)
SCALES = Share("the centres and scales", 80, 0.01, 0.16)
TOKENS = Share("the categories and words", 700, 0.01, 0.06)
GROUPS = Share("the groups' names", 300, 0.005, 0.05)
TEXT_CENTRES = Share("the encoders' centres", 300, 0.005, 0.03)
VECTORS = Share("the vectors' lengths", 30, 0.001, 0.02)
WHITENING = Share("the whitening", 100, 0.01, 0.06)
VOCABULARY = Share("the vocabulary", 4000, 0.01, 0.25)
FORMS = Share("the types of the features and labels", 30, 0.002, 0.15)
SIZES = Share("the clients' sizes", 60, 0.002, 0.02)
CONSTANT = Share("the constant guess", 400, 0.01, 0.1)
NORMS = Share("the clip norm", 200, 0.008, 0.03)
CALIBRATION = Share("the model's scale and bias", 700, 0.03, 0.1)


@dataclass(frozen=True)
class Allocation:
    """A source of sums, and what each statistic may cost there.

    Attributes:
        clients: Their number, as far as it is known.
        capacity: The cost that one client can bear in all, in training too.
        limits: The most that each statistic may cost. They follow from the count and the header.
        names_delta: What pays for the chance that a name of one client alone is published.
    """

    sums: Sums
    clients: int
    capacity: float
    limits: Mapping[Share, float]
    names_delta: float

    @classmethod
    def exact(cls, clients: int) -> Allocation:
        return cls(ExactSums(), clients, math.inf, {}, 0.0)

    @property
    def delta_a_list(self) -> float:
        return self.names_delta / (_LISTS_OF_NAMES + (GROUPS in self.limits))

    @property
    def signal(self) -> float:
        """The clients, in deviations of the noise of a count that took the whole budget."""
        return self._worth * math.sqrt(self.capacity)

    def cost(self, share: Share, columns: float = 1) -> float:
        if self.sums.is_exact:
            return math.inf
        return min(share.of(self.capacity, self._worth, columns), self.limits[share])

    def signal_of(self, share: Share, columns: float = 1) -> float:
        """Returns the signal that a statistic would reach with the share that it gets."""
        return self._worth * math.sqrt(self.cost(share, columns) / columns)

    @property
    def _worth(self) -> float:
        return self.clients / math.sqrt(self.sums.gain)
