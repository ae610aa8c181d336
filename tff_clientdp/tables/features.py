"""How one column becomes features, or labels. What a row gets depends on that row alone."""

from __future__ import annotations

import itertools
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from tff_clientdp.errors import InputError
from tff_clientdp.tables import cells
from tff_clientdp.tables.table import Table, listing, warn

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


@dataclass(frozen=True)
class NumericColumn:
    """A column of numbers or dates.

    Attributes:
        kind: The name of its reader. A measure's unit follows, as in "measure:kg".
        notation: Its decimal mark or date order, if known.
    """

    name: str
    kind: str
    notation: str | None
    mean: float = 0.0
    scale: float = 1.0
    flags_missing: bool = False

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
        problem = f"is not a {kind}{unit and f' in {unit}'}, and counts as missing."
        table.warn(self.name, unreadable, problem)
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
        table.warn(self.name, missing, "is a missing value, and takes the column's mean.")
        return missing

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
_EXCESS_WEIGHT = 0.1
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


def read_tokens(table: Table, name: str, kind: str) -> tuple[Lookup, list[str]]:
    """A text's tokens are its words. Any other cell is one token, and so is a blank."""
    codes, distinct = table.distinct(name)
    return Lookup.of(codes, (words(c) if kind == "text" else [cells.category(c)] for c in distinct))


def id_tokens(values: np.ndarray) -> tuple[Lookup, list[str]]:
    codes, distinct = pd.factorize(values)
    found = itertools.chain([""], map(cells.as_text, distinct.tolist()))
    return Lookup.of(codes + 1, ([token] for token in found))


@dataclass(frozen=True)
class TokenFeatures:
    """A column of categories, ids or text. Each listed token has a feature of its own.

    Any other adds `scale` to one of `buckets` shared features, if there are any.
    """

    name: str
    kind: str
    listed: list[str]
    buckets: int
    scale: float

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
    """A quantity as features. With `ids`, its values are categories as well."""

    bend: AsinhTransform | None = None
    ids: TokenFeatures | None = None

    @property
    def width(self) -> int:
        return (3 if self.bend else 1) + self.flags_missing

    def encode(self, table: Table, values: np.ndarray) -> np.ndarray:
        """Returns the cut value; for a long tail, its bent form and what was cut; and any flag."""
        missing = self.find_missing(table, values)
        scaled = self.standardize(table, values)
        forms = [scaled.clip(-CUT, CUT)]
        if self.bend:
            forms += [self.bend(values).clip(-CUT, CUT), _EXCESS_WEIGHT * (scaled - forms[0])]
        forms = [np.where(missing, 0, on_grid(form)) for form in forms]
        return np.array(forms + [missing] * self.flags_missing, np.float32).T


TASKS = ("classification", "regression")
MAX_CLASSES = 20_000
_MISSING, _UNKNOWN = -1, -2
_LIST_THEM = (
    "Unless they are given, they come from the test data alone. List them all as the classes, or "
    "set the task to regression."
)
_TRUTHS = dict.fromkeys(("no", "false", "0", "n", "f"), False) | dict.fromkeys(
    ("yes", "true", "1", "y", "t"), True
)


@dataclass(frozen=True)
class Labels:
    """Has either `classes`, for classification, or a `target`, for regression."""

    column: str
    classes: tuple[str, ...] | None = None
    target: NumericColumn | None = None
    has_long_tail: bool = False

    @property
    def target_scale(self) -> tuple[float, float]:
        return (self.target.mean, self.target.scale) if self.target else (0.0, 1.0)

    def encode(self, table: Table, lenient: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels of the rows that have one, and which rows those are.

        Args:
            lenient: Whether a label that is not among the classes counts as missing.
        """
        if self.target:
            labels = self.target.standardize(table, self.target.read(table)).astype(np.float32)
            missing = np.isnan(labels)
        else:
            labels = self._positions(table, self.classes or ())
            missing, unknown = labels == _MISSING, labels == _UNKNOWN
            problem = f"is not among the classes {listing(self.classes or ())}"
            if not lenient:
                table.refuse(self.column, unknown, f"{problem}. {_LIST_THEM}")
            table.warn(self.column, unknown, f"{problem}, so the row is left out.")
        table.warn(self.column, missing, "is a missing label, so the row is left out.")
        kept = ~missing if self.target else labels >= 0
        return labels[kept], kept

    def are_unknown(self, table: Table) -> np.ndarray:
        return self._positions(table, self.classes or ()) == _UNKNOWN

    def _positions(self, table: Table, classes: tuple[str, ...]) -> np.ndarray:
        exact = {name: position for position, name in enumerate(classes)}
        loose = dict.fromkeys(cells.MISSING_LABELS, _MISSING)
        sharers = Counter(map(cells.category, classes))
        for name, position in exact.items():
            key = cells.category(name)
            loose[key] = position if sharers[key] == 1 else _UNKNOWN
        truths = list(map(_truth, classes))
        if truths in ([False, True], [True, False]):
            loose |= {word: truths.index(truth) for word, truth in _TRUTHS.items()}

        def find(cell: object) -> int:
            return exact.get(cells.as_text(cell), loose.get(cells.category(cell), _UNKNOWN))

        return table.map(self.column, find, np.int32)


def yes_and_no(classes: Sequence[str], counts: Counter[str]) -> list[str] | None:
    """Returns the commonest no and yes, if the classes are those two in several spellings."""
    words = [name for name in classes if len(name) > 1 and name.isalpha()]
    truths = set(map(_truth, classes))
    # Single letters alone, such as T, F and N, may well be three classes.
    if len(classes) > 2 and truths == {False, True} and words:
        commonest = sorted(classes, key=lambda name: -counts[name])
        pair = [next(n for n in commonest if _truth(n) is truth) for truth in (False, True)]
        warn(
            f"The labels {listing(classes)} are taken as the two classes {listing(pair)}. To keep "
            "them apart, list them all as the classes."
        )
        return pair
    for truth in (False, True):
        if len(alike := [name for name in words if _truth(name) is truth]) > 1:
            warn(f"The labels {listing(alike)} are two classes. Spell them alike if they are one.")
    return None


def _truth(name: str) -> bool | None:
    return _TRUTHS.get(cells.category(name))


def numbers_first(name: str) -> tuple[float, str]:
    number = cells.read_number(name, ".")
    return number if math.isfinite(number) else math.inf, name


def check_classes(classes: Iterable[object]) -> list[str]:
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise InputError(f"classes must be a list of labels, not {classes!r}.")
    names = list(map(cells.as_text, classes))
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"There are {len(names):,} classes, and the limit is {MAX_CLASSES:,}. Check the label "
            "column, or set the task to regression."
        )
    if len(names) < 2 or len(set(names)) < len(names) or "" in names:
        raise InputError(f"classes must be two or more different labels, not [{listing(names)}].")
    return names


def given_classes(classes: Iterable[object] | None) -> list[str] | None:
    return None if classes is None else check_classes(classes)
