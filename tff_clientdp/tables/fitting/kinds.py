"""Learns what each column holds, by the clients' votes on their own cells."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.statistics import ClientIndex, poll
from tff_clientdp.privacy.sums import KINDS, UNITS, Allocation, Noised
from tff_clientdp.tables import cells
from tff_clientdp.tables.declared import QUANTITIES, Declared, Options
from tff_clientdp.tables.features import Lookup, words
from tff_clientdp.tables.table import Table

# A cell votes for the first reading that it fits. Only a label's whole numbers vote apart.
_NUMBER, _COMMA, _DATE, _DMY, _MDY, _TIME, _WORD, _PHRASE, _SMALL, _WHOLE = range(10)
# It may also give a hint, which weighs less, of how the column is spelt.
_POINT, _EITHER_MARK, EITHER_ORDER, _UNIT, _CLOCK, _FRACTION = _HINTS = range(10, 16)
_HINT_WEIGHT = 0.3
_THOUSAND_OR_FRACTION = r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$"
_PAST_MIDNIGHT = r"\d[ ,Tt]+(?:0?[1-9]|[12]\d):\d\d"
_ROWS_THAT_VOTE = 20
LARGEST_CLASS = 20
_SHARE_OF_A_UNIT = 0.8
# How many deviations of the noise a vote must have, to overturn the usual reading.
_CLEAR = 3
# And how many to refuse a run, which noise alone must all but never do.
_SURE = 5


class Kind(NamedTuple):
    """`name` is a declarable kind, or "phrase": a category or a text, as its cells repeat or not.

    Attributes:
        notation: A number's decimal mark, or a date's order.
        are_whole: Whether its numbers all are, and `are_small` whether a label's could be classes.
        has_clock: Whether a date has a time of day.
    """

    name: str
    notation: str | None = None
    unit: str = ""
    are_whole: bool = False
    are_small: bool = False
    has_clock: bool = False

    @property
    def reader(self) -> str:
        """A quantity's, as `NumericColumn.kind` names it."""
        return f"{QUANTITIES[self.name]}:{self.unit}".removesuffix(":")


def learn_kinds(
    rows: Table,
    index: ClientIndex,
    allocation: Allocation,
    columns: list[str],
    options: Options,
    declared: Declared,
) -> dict[str, Kind]:
    """What is declared stands. A vote that is free still shows such a column's notation."""
    said, label = dict(declared.kinds), options.label
    if declared.classes or options.task:
        said[label] = "number" if options.task == "regression" else "category"
    kinds = {name: _declared(said[name], options) for name in columns if name in said}
    polled = [
        name
        for name in columns
        if name not in said or (said[name] in QUANTITIES and allocation.sums.is_exact)
    ]
    if not polled:
        return kinds
    voting = index.ranks() < _ROWS_THAT_VOTE
    rows, index = rows.take(voting), ClientIndex(index.owners[voting])
    # Mistaking the label's kind would spoil the whole run.
    weights = {label: max(len(polled) / 2, 2)} if label in polled else {}
    cost = allocation.cost(KINDS, sum(weights.get(name, 1) for name in polled))
    votes = {name: _votes(rows, index, name, options) for name in polled}
    found = poll(allocation.sums, KINDS.name, cost, votes, weights)
    elected = {name: said.get(name) or _elected(found[name], name, options) for name in polled}
    for name, kind in elected.items():
        kinds[name] = _spelt(kind, name, found, elected, options)
    has_unit = [n for n in polled if elected[n] == "number" and _clear(found[n])[_UNIT]]
    units = _learn_units(rows, index, allocation, has_unit) if has_unit else {}
    for name, held in units.items():
        commonest = max(held, key=held.__getitem__)
        is_mixed = held[commonest] < _SHARE_OF_A_UNIT * sum(held.values()) and name not in said
        # An amount in any other unit counts as missing.
        kinds[name] = Kind("category") if is_mixed else kinds[name]._replace(unit=commonest)
    return kinds


def _declared(name: str, options: Options) -> Kind:
    return Kind(name, {"number": options.decimal or ".", "date": options.date_order}.get(name))


def _votes(rows: Table, index: ClientIndex, name: str, options: Options) -> sparse.csr_matrix:
    def reading(cell: object) -> tuple[int, int]:
        if np.isfinite(cells.read_measure(cell, options.decimal or ",")):
            return _COMMA, _UNIT if cells.unit_of(cell) else -1
        dmy, mdy = (cells.read_moment(cell, order) for order in cells.DATE_ORDERS)
        if np.isfinite(dmy) and np.isfinite(mdy):
            return _DATE, -1 if dmy == mdy else EITHER_ORDER
        if np.isfinite(dmy) or np.isfinite(mdy):
            return _DMY if np.isfinite(dmy) else _MDY, -1
        if np.isfinite(cells.read_time(cell)):
            return _TIME, -1
        return _PHRASE if len(words(cell)) > 1 else _WORD, -1

    values = rows.numbers(name, cells.read_measure, options.decimal or ".")
    codes = np.column_stack([np.where(np.isnan(values), -1, _NUMBER), np.full(len(values), -1)])
    if not rows.holds_numbers(name):
        codes[rows.matches(name, r"\.\d") & np.isfinite(values), 1] = _POINT
        codes[rows.matches(name, _THOUSAND_OR_FRACTION), 1] = _EITHER_MARK
        lettered = rows.matches(name, r"[^-+\d.,eE]") & np.isfinite(values)
        has_unit = rows.only(name, lettered).map(name, lambda c: bool(cells.unit_of(c)), bool)
        codes[np.flatnonzero(lettered)[has_unit], 1] = _UNIT
    unread = np.isinf(values)
    codes[unread] = rows.only(name, unread).map(name, reading, (int, 2))
    if name == options.label:
        codes[np.isfinite(values) & (np.round(values) == values), 0] = _WHOLE
        codes[np.isin(values, np.arange(-1, LARGEST_CLASS + 1)), 0] = _SMALL
    is_date = np.isin(codes[:, 0], (_DATE, _DMY, _MDY))
    has_clock = is_date & rows.matches(name, _PAST_MIDNIGHT) if is_date.any() else is_date
    is_fraction = np.isfinite(values) & (np.round(values) != values)
    more = np.select([has_clock, is_fraction], [_CLOCK, _FRACTION], -1)
    readings, *hints = (index.shares(each, _HINTS.stop) for each in (*codes.T, more))
    # A client's blanks abstain, and leave its other cells the whole vote.
    whole = sparse.diags(1 / np.maximum(readings.sum(axis=1).A1, 1e-9))
    return whole @ (readings + _HINT_WEIGHT * sum(hints))


def _clear(found: Noised) -> np.ndarray:
    """The rarer readings count only where they are clear, so that their noise can't add up."""
    return np.where(found.values > _CLEAR * found.deviation, found.values, 0)


def _elected(found: Noised, name: str, options: Options) -> str:
    votes, clear = found.values, _clear(found)
    numbers = [_NUMBER, _SMALL, _WHOLE] if name == options.label else [_NUMBER]
    texts = [] if name in options.numeric else [_WORD, _PHRASE]

    def total(readings: list[int]) -> float:
        ranked = sorted(readings, key=votes.__getitem__)
        return votes[ranked[-1]] + clear[ranked[:-1]].sum() if ranked else -np.inf

    totals = {
        "number": total(numbers) + clear[_COMMA],
        "phrase" if votes[_PHRASE] > votes[_WORD] else "category": total(texts),
        "date": clear[[_DATE, _DMY, _MDY]].sum() or -np.inf,
        "time": clear[_TIME] or -np.inf,
    }
    return max(totals, key=totals.__getitem__)


def _spelt(
    kind: str, name: str, found: Mapping[str, Noised], elected: Mapping[str, str], options: Options
) -> Kind:
    """A column that doesn't show its notation takes that of the others."""
    own, deviation = _clear(found[name]), found[name].deviation
    alike = np.sum([_clear(found[each]) for each in found if elected[each] == kind], axis=0)
    if kind == "date":
        order = options.date_order or _order(own) or _order(alike)
        if not order and own[EITHER_ORDER] > _SURE * deviation:
            raise InputError(
                f"The dates in the column {name!r} could have the day or the month first. State "
                "which, with --date-order dmy or mdy (date_order=)."
            )
        return Kind(kind, order, has_clock=bool(own[_CLOCK]))
    if kind != "number":
        return Kind(kind)
    mark = options.decimal or _mark(own) or _mark(alike)
    numbers = own[[_NUMBER, _SMALL, _WHOLE]].sum()
    # If all are like 1.234, the two readings differ by a factor that scaling removes.
    is_mixed = own[_EITHER_MARK] / _HINT_WEIGHT < 0.9 * numbers or name == options.label
    if not mark and is_mixed and own[_EITHER_MARK] > 100 * deviation:
        raise InputError(
            f"The column {name!r} has numbers like 1,234 or 1.234, and nothing shows whether they "
            "are thousands or fractions. State the decimal mark with --decimal (decimal=)."
        )
    votes, margin = found[name].values, _CLEAR * deviation
    whole, fractions = votes[[_SMALL, _WHOLE]].max(), votes[_NUMBER] + own[_COMMA]
    are_whole = bool(fractions <= min(margin, whole))
    if name != options.label:
        return Kind(kind, mark or ".", are_whole=not own[_FRACTION])
    are_small = are_whole and bool(votes[_WHOLE] <= min(margin, votes[_SMALL]))
    return Kind(kind, mark or ".", "", are_whole, are_small)


def _order(votes: np.ndarray) -> str | None:
    return "mdy" if votes[_MDY] > votes[_DMY] else "dmy" if votes[_DMY] else None


def _mark(votes: np.ndarray) -> str | None:
    points = votes[_POINT] / _HINT_WEIGHT
    return "," if votes[_COMMA] > points else "." if points else None


def _learn_units(
    rows: Table, index: ClientIndex, allocation: Allocation, columns: list[str]
) -> dict[str, dict[str, float]]:
    """Returns each column's units, with the clients' worth that write each."""
    shares, units = zip(
        *(token_shares(rows, index, name, lambda c: [cells.unit_of(c)]) for name in columns),
        strict=True,
    )
    keys = [(name, unit) for name, some in zip(columns, units, strict=True) for unit in some]
    cost, votes = allocation.cost(UNITS, len(columns)), sparse.hstack(shares)
    most = 4 * len(columns)
    found = allocation.sums.names(UNITS.name, cost, votes, keys, most, allocation.delta_a_list)
    held: dict[str, dict[str, float]] = {}
    for (name, unit), count in found.items():
        if unit:
            held.setdefault(name, {})[unit] = count
    return held


def token_shares(
    rows: Table, index: ClientIndex, column: str, read: Callable[[object], Iterable[str]]
) -> tuple[sparse.csr_matrix, list[str]]:
    """Returns each client's mean of the tokens' features, and the tokens, which are sorted."""
    codes, distinct = rows.distinct(column)
    lookup, tokens = Lookup.of(codes, map(read, distinct))
    order = np.array(sorted(range(len(tokens)), key=tokens.__getitem__), int)
    shares = index.shares(codes, len(distinct)) @ lookup.distinct.astype(float)
    # Rounding keeps the order of a sum, which other clients' cells can change, from breaking ties.
    shares.data = shares.data.round(9)
    return shares[:, order], sorted(tokens)
