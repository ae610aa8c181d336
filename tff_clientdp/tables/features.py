"""How one column becomes features. Each row's features depend on that row alone."""

from __future__ import annotations

import itertools
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
from scipy import sparse

from tff_clientdp.errors import InputError
from tff_clientdp.tables import cells
from tff_clientdp.tables.table import Table

MAX_DEVIATIONS = 100
MAX_MAGNITUDE = 1e100
READERS = {"number": cells.read_number, "date": cells.read_date}
# Format 1 took these for categories, so a cell that doesn't fit must not stop a run.
FORGIVING_READERS: dict[str, Callable[[object, str | None], float]] = {
    "measure": cells.read_measure,
    "moment": cells.read_moment,
    "time": cells.read_time,
}
_REMEDIES = {
    "number": "Correct it, leave it blank if it is missing, or state the decimal mark (decimal)",
    "date": "Correct it, leave it blank if it is missing, or state the date order (date_order)",
}

_UNREAD = {
    "measure": ("number", " If the decimal mark is the cause, state it with --decimal (decimal=)."),
    "moment": ("date", " If the order is the cause, state it with --date-order (date_order=)."),
    "time": ("time", ""),
}
_READERS_CENTURY, CENTURY_FROM, _DAYS_A_CENTURY = 69, 35, 36_525
# How often each wave of a timestamp repeats in a day.
_CYCLES = (1, 2, 3, 1 / 7, 2 / 7, 3 / 7)


def _days_until(year: int) -> int:
    return (date(year, 1, 1) - date(1970, 1, 1)).days


@dataclass(frozen=True)
class NumericColumn:
    """A column of numbers or dates.

    Attributes:
        kind: The name of its reader. A measure's unit follows, as in "measure:kg".
        notation: Its decimal mark or date order, if known.
        century_from: The least year of two digits that is taken as 19xx.
    """

    name: str
    kind: str
    notation: str | None
    mean: float = 0.0
    scale: float = 1.0
    flags_missing: bool = False
    century_from: int = _READERS_CENTURY

    def read(self, table: Table) -> np.ndarray:
        """Returns the column as float64, with NaN where it is missing."""
        kind, _, unit = self.kind.partition(":")
        values = table.numbers(self.name, (READERS | FORGIVING_READERS)[kind], self.notation)
        unreadable = np.abs(values) > MAX_MAGNITUDE
        if kind in READERS:
            table.refuse(self.name, unreadable, self._unreadable(kind))
            return values
        if unit:
            unreadable |= table.map(self.name, lambda c: cells.unit_of(c) not in ("", unit), bool)
        if not self.reads_words:
            what, remedy = _UNREAD[kind]
            problem = f"is not a {what}{unit and f' in {unit}'}, and counts as missing.{remedy}"
            table.warn(self.name, unreadable, problem)
        values = self._in_their_century(table, values) if kind == "moment" else values
        return np.where(unreadable, math.nan, values)

    def standardize(self, table: Table, values: np.ndarray) -> np.ndarray:
        scaled = (values - self.mean) / self.scale
        table.warn(
            self.name,
            np.abs(scaled) > MAX_DEVIATIONS,
            f"is over {MAX_DEVIATIONS} deviations from the column's mean, and is cut.",
        )
        return scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def find_missing(self, table: Table, values: np.ndarray) -> np.ndarray:
        missing = np.isnan(values)
        blank = missing.copy()  # An unreadable cell has had its warning.
        blank[missing] = table.only(self.name, missing).map(self.name, cells.is_missing, bool)
        table.warn(self.name, blank, "is a missing value, and takes the column's mean.")
        return missing

    @property
    def reads_words(self) -> bool:
        """Whether a cell that is no quantity still counts, as a category."""
        return False

    def _in_their_century(self, table: Table, days: np.ndarray) -> np.ndarray:
        """The reader takes two digits as 1969 to 2068, which puts births in the future."""
        first = 1900 + self.century_from
        in_doubt = np.isfinite(days) & (
            days >= _days_until(min(first + 100, date.today().year + 1))
        )
        if self.century_from == _READERS_CENTURY or not in_doubt.any():
            return days
        in_doubt &= ~table.matches(self.name, r"\d{4}")
        problem = f"has a two-digit year, taken as {first} to {first + 99}. To be sure, write four."
        table.warn(self.name, in_doubt, problem)
        return days - _DAYS_A_CENTURY * (in_doubt & (days >= _days_until(first + 100)))

    def _unreadable(self, kind: str) -> str:
        style = f" in the notation {self.notation!r}" if self.notation else " with one reading"
        return (
            f"is not a finite {kind}{style}. {_REMEDIES[kind]}. If the column holds "
            "categories, list it among the categorical columns."
        )


CUT = 3
# Features and the whitening are whole multiples of 1 / STEPS. Their products then add up without
# rounding in float64, so every machine gets the same features, whichever rows lie beside them.
STEPS = 2**16
EXCESS_WEIGHT = 0.1
_WORD = re.compile(r"\w+")


def on_grid(values: np.ndarray) -> np.ndarray:
    return np.rint(values * STEPS) / STEPS


def words(cell: object) -> list[str]:
    return _WORD.findall(cells.fold(cell))


@dataclass(frozen=True, eq=False)
class Lookup:
    """Row r is `distinct[codes[r]]`, so that a cell that repeats is held once."""

    codes: np.ndarray
    distinct: sparse.csr_matrix

    @classmethod
    def of(cls, codes: np.ndarray, found: Iterable[Iterable[str]]) -> tuple[Lookup, list[str]]:
        """Returns rows of length 1 over the tokens of each distinct cell, and those tokens."""
        positions: dict[str, int] = defaultdict(itertools.count().__next__)
        indices, ends = array("i"), array("q", [0])
        for tokens in found:
            indices.extend(map(positions.__getitem__, dict.fromkeys(tokens)))
            ends.append(len(indices))
        counts = np.diff(ends)
        weights = on_grid(1 / np.sqrt(np.maximum(counts, 1))).astype(np.float32).repeat(counts)
        distinct = sparse.csr_matrix((weights, indices, ends), (len(counts), len(positions)))
        return cls(codes.astype(np.min_scalar_type(len(counts))), distinct), list(positions)

    @property
    def size(self) -> int:
        return int(np.diff(self.distinct.indptr)[self.codes].sum())

    def moved(self, places: np.ndarray, width: int, scale: float = 1.0) -> Lookup:
        """Moves each token to its place among `width` features, or drops it if that is -1."""
        kept = np.flatnonzero(places >= 0)
        weights = np.full(len(kept), scale, np.float32)
        move = sparse.csr_matrix((weights, (kept, places[kept])), (len(places), width))
        return Lookup(self.codes, self.distinct @ move)


def read_tokens(
    table: Table, name: str, kind: str, merges_missing: bool
) -> tuple[Lookup, list[str]]:
    """A text's tokens are its words. Any other cell is one token, and so is a blank."""
    codes, distinct = table.distinct(name)
    return Lookup.of(codes, map(tokens_of(kind, merges_missing), distinct))


def tokens_of(kind: str, merges_missing: bool = True) -> Callable[[object], list[str]]:
    if kind == "text":
        return lambda cell: [] if merges_missing and cells.is_missing(cell, True) else words(cell)
    read = cells.code if kind == "code" else cells.token if merges_missing else cells.category
    return lambda cell: [read(cell)]


def id_tokens(values: np.ndarray) -> tuple[Lookup, list[str]]:
    codes, distinct = pd.factorize(values)
    found = itertools.chain([""], map(cells.as_text, distinct.tolist()))
    return Lookup.of(codes + 1, ([token] for token in found))


@dataclass(frozen=True)
class TokenFeatures:
    """A column of categories, ids or text. Each listed token has a feature of its own.

    Any other adds `scale` to one of `buckets` shared features, if there are any.

    Attributes:
        merges_missing: Whether all spellings of a missing value are one token.
    """

    name: str
    kind: str
    listed: list[str]
    buckets: int
    scale: float
    merges_missing: bool = False

    @property
    def width(self) -> int:
        return len(self.listed) + self.buckets

    def encode(self, table: Table, rows: Lookup, tokens: list[str]) -> tuple[Lookup, Lookup]:
        """Returns the listed tokens' features, and the buckets."""
        positions = {token: position for position, token in enumerate(self.listed)}
        places = np.array([positions.get(token, -1) for token in tokens], np.intp)
        hashes = np.full(len(tokens), -1)
        unlisted = np.flatnonzero(places < 0)
        if self.buckets:
            hashes[unlisted] = [cells.text_hash(tokens[i]) % self.buckets for i in unlisted]
        elif self.kind == "category":
            lost = (places < 0) & np.array(list(map(bool, tokens)))
            problem = "is a rare category, so it sets no feature."
            table.warn(self.name, lost[rows.distinct.indices][rows.codes], problem)
        return rows.moved(places, len(self.listed)), rows.moved(hashes, self.buckets, self.scale)


@dataclass(frozen=True)
class AsinhTransform:
    """Makes a long tail act like its logarithm, and standardises the result."""

    centre: float
    width: float
    mean: float = 0.0
    scale: float = 1.0

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (np.arcsinh((values - self.centre) / self.width) - self.mean) / self.scale


@dataclass(frozen=True)
class NumericFeatures(NumericColumn):
    """A quantity as features. With `ids`, its values are categories as well.

    With `has_cycles`, it is a timestamp whose hour and weekday are features too. `quantiles` are
    evenly spaced, and show a model where its values lie.
    """

    bend: AsinhTransform | None = None
    ids: TokenFeatures | None = None
    has_cycles: bool = False
    quantiles: list[float] | None = None

    @property
    def reads_words(self) -> bool:
        return self.ids is not None and self.ids.kind == "code"

    @property
    def width(self) -> int:
        return (3 if self.bend else 1) + self.flags_missing + 2 * len(_CYCLES) * self.has_cycles

    def encode(self, table: Table, values: np.ndarray) -> np.ndarray:
        """Returns the cut value; for a long tail, its bent form and what was cut; and any flag."""
        missing = self.find_missing(table, values)
        scaled = self.standardize(table, values)
        forms = [scaled.clip(-CUT, CUT)]
        if self.bend:
            forms += [self.bend(values).clip(-CUT, CUT), EXCESS_WEIGHT * (scaled - forms[0])]
        for cycles in _CYCLES if self.has_cycles else ():
            # A week's cycles follow the day alone, and together tell each day from the others.
            turns = cycles * (values if cycles >= 1 else np.floor(values))
            forms += [np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)]
        forms = [np.where(missing, 0, on_grid(form)) for form in forms]
        return np.array(forms + [missing] * self.flags_missing, np.float32).T


@dataclass(frozen=True)
class VectorFeatures:
    """An array in each cell, beside other columns. It is flattened, and multiplied by `scale`."""

    name: str
    kind: str
    width: int
    scale: float

    def encode(self, table: Table) -> Lookup:
        rows = table.arrays(self.name).reshape(len(table), -1)
        if rows.shape[1] != self.width:
            raise InputError(
                f"The arrays in the column {self.name!r} have {rows.shape[1]:,} values, but the "
                f"model takes {self.width:,}."
            )
        scaled = on_grid((self.scale * rows.astype(float)).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))
        return Lookup(np.arange(len(rows)), sparse.csr_matrix(scaled, dtype=np.float32))
