"""One class or one value for each example, and how the cells of a label column become those."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tff_clientdp.errors import InputError
from tff_clientdp.tables import cells
from tff_clientdp.tables.features import NumericColumn
from tff_clientdp.tables.table import Table, listing, warn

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
        loose: dict[str, int] = {}
        sharers = Counter(map(cells.category, classes))
        for name, position in exact.items():
            key = cells.category(name)
            loose[key] = position if sharers[key] == 1 else _UNKNOWN
        truths = list(map(_truth, classes))
        if truths in ([False, True], [True, False]):
            loose |= {word: truths.index(truth) for word, truth in _TRUTHS.items()}

        def find(cell: object) -> int:
            otherwise = _MISSING if cells.is_missing(cell) else _UNKNOWN
            return exact.get(cells.as_text(cell), loose.get(cells.category(cell), otherwise))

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
