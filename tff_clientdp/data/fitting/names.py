"""Learns the categories and words that many clients hold, and how many buckets the rest need."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.features import Lookup, Tokens, words
from tff_clientdp.data.tables.table import Table
from tff_clientdp.privacy.allocation import TOKENS, Allocation
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import FEW_CLIENTS

MAX_LISTED = 128
MIN_SHARE = 0.01
BUCKETS_A_VALUE, MAX_BUCKETS = 16, 2**18
TEXT_VALUES = 100
_VOTES_A_COLUMN = 32
# Below this signal, not even a value that every client holds would pass the threshold.
_SIGNAL_FOR_NAMES = 8
# A smaller share of unlisted values does as well with no feature.
_SHARE_FOR_BUCKETS = 0.08
# Unnamed values get room for one in this many deviations of the noise, and for at least these.
_SIGNAL_A_VALUE, _USUAL_VALUES = 30, {"category": 16, "text": 128}
# A token in 1/n of the rows needs a feature near √n to be learnt as fast as the others.
_VALUES_AT_UNIT_SCALE, _MAX_SCALE = 20, 10
_VALUES_TO_SPOT_NAMES = 20

_READERS: dict[str, Callable[[object], list[str]]] = {
    "category": lambda cell: [cells.category(cell)],
    "text": words,
    "id": lambda cell: [_as_id(cell)],
}


class Seen(NamedTuple):
    """A column's published tokens.

    Attributes:
        counts: Each one's number of clients' worth.
        holders: How many clients hold each, where the sums are exact and so show every token.
    """

    kind: str
    counts: dict[str, float]
    holders: dict[str, float] | None = None


def learn_tokens(
    rows: Table, index: ClientIndex, allocation: Allocation, kinds: Mapping[str, str]
) -> dict[str, Seen]:
    """A phrase stands both as a category and as a text, and is the first if its cells repeat."""
    if not kinds or allocation.signal_of(TOKENS, len(kinds)) <= _SIGNAL_FOR_NAMES:
        return {
            name: Seen("text" if kind == "phrase" else kind, {}) for name, kind in kinds.items()
        }
    forms = {"phrase": ("category", "text")}
    ballots = [(name, form) for name, kind in kinds.items() for form in forms.get(kind, [kind])]
    shares, names = zip(
        *(token_shares(rows, index, name, _READERS[form]) for name, form in ballots), strict=True
    )
    keys = [(ballot, name) for ballot, some in zip(ballots, names, strict=True) for name in some]

    def published(votes: sparse.spmatrix, scale: float) -> dict[tuple[str, str], dict[str, float]]:
        cost, most = allocation.cost(TOKENS, len(kinds)), _VOTES_A_COLUMN * len(ballots)
        found = allocation.sums.names(
            TOKENS.name, cost, votes / scale, keys, most, allocation.delta_a_list
        )
        by_ballot: dict[tuple[str, str], dict[str, float]] = {ballot: {} for ballot in ballots}
        for (ballot, name), count in found.items():
            by_ballot[ballot][name] = count * scale
        return by_ballot

    counts = published(sparse.hstack(shares), math.sqrt(len(ballots)))
    holders = published(sparse.hstack(shares).sign(), 1) if allocation.sums.is_exact else {}

    def seen(name: str, kind: str) -> Seen:
        if kind == "phrase":
            whole = counts[name, "category"]
            repeated = sum(count for cell, count in whole.items() if cell)
            is_rare = 2 * repeated <= allocation.clients - whole.get("", 0)
            kind = "text" if is_rare or len(whole.keys() - {""}) > TEXT_VALUES else "category"
        return Seen(kind, counts[name, kind], holders.get((name, kind)))

    return {name: seen(name, kind) for name, kind in kinds.items()}


def as_columns(
    found: Mapping[str, Seen],
    allocation: Allocation,
    public: Collection[str],
    kept: Collection[str],
) -> dict[str, Tokens]:
    """Lists the commonest tokens, and leaves out a column that is seen to say nothing.

    Args:
        public: The columns whose values may be listed however few clients hold them.
        kept: The columns that are hashed even if no two clients share a value.
    """
    nameable = {
        name: {
            token: count
            for token, count in each.counts.items()
            if each.holders is None or each.holders[token] > FEW_CLIENTS or name in public
        }
        for name, each in found.items()
        if varies(each)
    }
    counts = [0.0] * (MAX_LISTED + 1) + [n for each in nameable.values() for n in each.values()]
    least = max(MIN_SHARE * allocation.clients, sorted(counts)[-MAX_LISTED - 1])
    columns = {}
    for name, held in nameable.items():
        seen, listed = found[name], sorted(token for token in held if held[token] > least)
        rest = seen.counts.keys() - listed
        values = _unlisted_values(seen, rest, allocation, name in kept)
        if listed or values:
            buckets = min(BUCKETS_A_VALUE * _power_of_two(values), MAX_BUCKETS)
            scale = math.sqrt(_power_of_two(len(rest)) / _VALUES_AT_UNIT_SCALE)
            columns[name] = Tokens(
                name, seen.kind, listed, buckets, min(max(scale, 1.0), _MAX_SCALE)
            )
    return columns


def varies(seen: Seen) -> bool:
    return seen.holders is None or len(seen.holders) > 1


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


def _unlisted_values(seen: Seen, rest: set[str], allocation: Allocation, is_kept: bool) -> int:
    """Returns how many values the buckets should have room for, which may be none."""
    if seen.holders is not None:
        # Values that no two clients share, such as names, say nothing of a new client.
        too_few_to_tell = len(rest) == len(seen.counts) < _VALUES_TO_SPOT_NAMES
        are_shared = any(seen.holders[token] > 1 for token in rest)
        return len(rest) if is_kept or too_few_to_tell or are_shared else 0
    unnamed = 1 - sum(seen.counts.values()) / allocation.clients if seen.kind != "text" else 1
    unlisted = unnamed + sum(map(seen.counts.__getitem__, rest)) / allocation.clients
    if unlisted < _SHARE_FOR_BUCKETS:
        return 0
    learnable = min(unnamed * allocation.signal / _SIGNAL_A_VALUE, 256)
    return len(rest) + max(round(learnable), _USUAL_VALUES[seen.kind])


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length() if count else 0


def _as_id(cell: object) -> str:
    number = cells.read_measure(cell, None)
    return cells.as_text(number) if math.isfinite(number) else ""
