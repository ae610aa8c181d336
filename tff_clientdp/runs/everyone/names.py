"""Learns the labels, categories and words that many clients hold. No other is ever named."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tff_clientdp.data.labels import numbers_first, yes_and_no
from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.features import Lookup, words
from tff_clientdp.data.tables.table import Table
from tff_clientdp.privacy.curator import Curator
from tff_clientdp.runs.everyone.histograms import scales_for
from tff_clientdp.runs.everyone.holdings import Holdings

CLASSES, TOKENS = "the label set", "the categories and words"
_VOTES_FOR_CLASSES, _VOTES_A_COLUMN = 16, 32
_READERS: dict[str, Callable[[object], list[str]]] = {
    "category": lambda cell: [cells.category(cell)],
    "text": words,
}
# A rare outcome may be too rare to publish, but its name follows from the common one's.
OPPOSITES = (("no", "yes"), ("false", "true"), ("0", "1"), ("n", "y"), ("negative", "positive"))


class Common(NamedTuple):
    """A column's published tokens, with the noised number of clients' worth of each."""

    kind: str
    counts: dict[str, float]


def learn_classes(
    curator: Curator, cost: float, delta: float, rows: Table, holdings: Holdings, column: str
) -> list[str]:
    """Returns the classes in one order and one spelling. There may be fewer than two."""

    def label(cell: object) -> list[str]:
        return [name] if (name := cells.category(cell)) not in cells.MISSING_LABELS else []

    shares, names = _shares(rows, holdings, column, label)
    # A client's labels get equal votes, which gives a rare outcome the most.
    counts = Counter(curator.common(CLASSES, cost, shares.sign(), names, _VOTES_FOR_CLASSES, delta))
    classes = sorted(counts, key=numbers_first)
    if len(classes) == 1:
        return next((list(pair) for pair in OPPOSITES if classes[0] in pair), classes)
    with warnings.catch_warnings(action="ignore"):
        return yes_and_no(classes, counts) or classes


def learn_tokens(
    curator: Curator,
    cost: float,
    delta: float,
    rows: Table,
    holdings: Holdings,
    kinds: Mapping[str, str],
    clients: float,
) -> dict[str, Common]:
    """A phrase stands both as a category and as a text, and is the first if most cells repeat."""
    ballots = [(c, each) for c in kinds for each in _READERS if kinds[c] in (each, "phrase")]
    scale = scales_for([name for name, _ in ballots], {})[0]
    shares, names = zip(
        *(_shares(rows, holdings, column, _READERS[form]) for column, form in ballots), strict=True
    )
    votes, most = scale * sparse.hstack(shares), _VOTES_A_COLUMN * len(ballots)
    keys = [(ballot, name) for ballot, some in zip(ballots, names, strict=True) for name in some]
    counts: dict[tuple[str, str], dict[str, float]] = {ballot: {} for ballot in ballots}
    for (ballot, name), count in curator.common(TOKENS, cost, votes, keys, most, delta).items():
        counts[ballot][name] = count / scale

    def common(column: str, kind: str) -> Common:
        if kind == "phrase":
            whole = counts[column, "category"]
            repeated = sum(count for name, count in whole.items() if name)
            kind = "category" if 2 * repeated > clients - whole.get("", 0) else "text"
        return Common(kind, counts[column, kind])

    return {column: common(column, kind) for column, kind in kinds.items()}


def _shares(
    rows: Table, holdings: Holdings, column: str, read: Callable[[object], Iterable[str]]
) -> tuple[sparse.csr_matrix, list[str]]:
    """Returns each client's mean of the tokens' features, and the tokens, which are sorted."""
    codes, distinct = rows.distinct(column)
    lookup, tokens = Lookup.of(codes, map(read, distinct))
    order = np.array(sorted(range(len(tokens)), key=tokens.__getitem__), int)
    shares = holdings.shares(codes, len(distinct)) @ lookup.distinct.astype(float)
    # Rounding keeps the order of a sum, which other clients' cells can change, from breaking ties.
    shares.data = shares.data.round(9)
    return shares[:, order], sorted(tokens)
