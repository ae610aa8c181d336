"""Learns what each column holds, by the clients' votes on their own cells."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.features import words
from tff_clientdp.data.tables.options import Options
from tff_clientdp.data.tables.table import Table
from tff_clientdp.privacy.curator import Curator, Noised
from tff_clientdp.runs.everyone.histograms import poll
from tff_clientdp.runs.everyone.holdings import Holdings

RELEASE = "the columns' kinds"
# A cell votes for the first reading that it fits.
_NUMBER, _OTHER_MARK, _DATE, _DMY, _MDY, _TIME, _WORD, _PHRASE, _SMALL_WHOLE = _VOTES = range(9)
_ROWS_THAT_VOTE = 20
_LARGEST_CLASS = 20
# How many deviations of the noise a vote must have, to overturn the usual reading.
_CLEAR = 3


class Kind(NamedTuple):
    """`name` is a declarable kind, or "phrase": a category or a text, as its cells repeat or not.

    Attributes:
        notation: A number's decimal mark, or a date's order.
        looks_like_classes: Whether a label's numbers are all small and whole.
    """

    name: str
    notation: str | None = None
    looks_like_classes: bool = False


def declared_kind(name: str, options: Options) -> Kind:
    return Kind(name, {"number": options.decimal or ".", "date": options.date_order}.get(name))


def learn_kinds(
    curator: Curator,
    cost: float,
    rows: Table,
    holdings: Holdings,
    columns: list[str],
    options: Options,
    weights: Mapping[str, float],
) -> dict[str, Kind]:
    voting = holdings.ranks() < _ROWS_THAT_VOTE
    rows, holdings = rows.take(voting), Holdings(holdings.owners[voting])
    votes = {}
    for name in columns:
        shares = holdings.shares(_votes(rows, name, options), len(_VOTES))
        # A client's blanks abstain, and leave its other cells the whole vote.
        votes[name] = sparse.diags(1 / np.maximum(shares.sum(axis=1).A1, 1e-9)) @ shares
    found = poll(curator, RELEASE, cost, votes, weights)
    return {name: _elected(found[name], options, name == options.label) for name in columns}


def _marks(options: Options) -> tuple[str, str]:
    return options.decimal or ".", options.decimal or ","


def _votes(rows: Table, name: str, options: Options) -> np.ndarray:
    mark, other_mark = _marks(options)

    def vote(cell: object) -> int:
        if np.isfinite(cells.read_measure(cell, other_mark)):
            return _OTHER_MARK
        dmy, mdy = (np.isfinite(cells.read_moment(cell, order)) for order in cells.DATE_ORDERS)
        if dmy or mdy:
            return _DATE if dmy and mdy else _DMY if dmy else _MDY
        if np.isfinite(cells.read_time(cell)):
            return _TIME
        return _PHRASE if len(words(cell)) > 1 else _WORD

    values = rows.numbers(name, cells.read_measure, mark)
    votes, unread = np.where(np.isnan(values), -1, _NUMBER), np.isinf(values)
    votes[unread] = Table(rows.name, rows.frame[[name]]).take(unread).map(name, vote, int)
    if name == options.label:
        votes[np.isin(values, np.arange(-1, _LARGEST_CLASS + 1))] = _SMALL_WHOLE
    return votes


def _elected(found: Noised, options: Options, is_label: bool) -> Kind:
    votes, clear = found.values, _CLEAR * found.deviation
    # The rarer readings count only where they are clear, so that their noise can't add up.
    rare = np.where(votes > clear, votes, 0)
    others = votes[_NUMBER] + rare[_OTHER_MARK]
    totals = {
        "number": others + is_label * votes[_SMALL_WHOLE],
        "phrase" if votes[_PHRASE] > votes[_WORD] else "category": votes[[_WORD, _PHRASE]].max()
        + rare[[_WORD, _PHRASE]].min(),
        "date": rare[[_DATE, _DMY, _MDY]].sum() or -np.inf,
        "time": rare[_TIME] or -np.inf,
    }
    name = max(totals, key=totals.__getitem__)
    if name == "date":
        order = "mdy" if rare[_MDY] > rare[_DMY] else "dmy" if rare[_DMY] else None
        return Kind(name, options.date_order or order)
    if name != "number":
        return Kind(name)
    mark = _marks(options)[bool(rare[_OTHER_MARK] > 0.1 * totals[name])]
    are_small = others < min(max(clear, 0.01 * totals[name]), votes[_SMALL_WHOLE])
    return Kind(name, mark, bool(is_label and are_small))
