"""Decides how each column is encoded. It is only ever shown the unprotected test data."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from tff_clientdp.data.labels import Labels
from tff_clientdp.data.rarity import MIN_HOLDERS, Holders, two_digits
from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.columns import Quantity
from tff_clientdp.data.tables.embedding import Embedded
from tff_clientdp.data.tables.encoder import Encoder
from tff_clientdp.data.tables.encoding import Column, Encoding, RawRows
from tff_clientdp.data.tables.features import (
    Bend,
    Lookup,
    Numeric,
    Tokens,
    id_tokens,
    read_tokens,
    words,
)
from tff_clientdp.data.tables.guessing import scaled_to
from tff_clientdp.data.tables.ids import are_ids
from tff_clientdp.data.tables.options import Options
from tff_clientdp.data.tables.table import DataWarning, Table, listing, warn
from tff_clientdp.data.tables.whitening import fit_whitening
from tff_clientdp.errors import InputError

MAX_LISTED = 128
MIN_SHARE = 0.01
BUCKETS_A_VALUE = 16
MAX_BUCKETS = 2**18
# A token in 1/n of the rows needs a feature near √n to be learnt as fast as the others.
_VALUES_AT_UNIT_SCALE, _MAX_SCALE = 20, 10
_VALUES_TO_SPOT_NAMES = 20
_TEXT_VALUES, _TEXT_WORDS = 100, 2
_TAIL_KURTOSIS, _TAIL_VALUES = 6, 10
_HEADINGS = {
    "number": "numbers",
    "measure": "numbers",
    "date": "dates",
    "moment": "dates",
    "time": "times",
    "category": "categories",
    "id": "ids",
    "text": "text",
    "embedded": "text, through the encoder",
    "": "left out",
}


def fit_encoding(
    test: Table,
    options: Options,
    guessed: dict[str, Quantity],
    labels: Labels,
    holders: Holders,
    encoder: Encoder | None,
) -> tuple[Encoding, list[str]]:
    """Returns the encoding, with its columns in order of name, and notices on it."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # Encoding will warn.
        outcomes, labelled = labels.encode(holders.test)
    numeric, seen, embedded = {}, {}, {}
    for name in options.features:
        if name not in guessed:
            kind = _token_kind(test, name, options)
            if encoder and kind == "text":
                embedded[name] = Embedded.fit(name, test, holders.owners, encoder)
            else:
                seen[name] = _Seen.of(name, kind, *read_tokens(test, name, kind), holders)
            continue
        values = guessed[name].read(test)
        numeric[name] = _fit_numeric(guessed[name], values, holders)
        could_be_ids = guessed[name].kind == "number" and name not in options.numeric
        if could_be_ids and are_ids(values[labelled], outcomes, holders.owners[labelled]):
            seen[name] = _Seen.of(name, "id", *id_tokens(values), holders)

    if encoder and not embedded:
        raise InputError(
            "--text-encoder (text_encoder=) is given, but no column is read as text. That takes "
            f"over {_TEXT_VALUES} different values in the test data, of {_TEXT_WORDS} words or "
            "more on average. Name the columns with --text-columns (text_columns=)."
        )
    least = _least_share(seen.values())
    declared = {*options.categorical, *options.text}
    tokens = {n: t for n, each in seen.items() if (t := each.fit(least, n in declared))}
    if not (numeric or tokens or embedded):
        tokens = {n: t for n, each in seen.items() if (t := each.fit(least, each.repeats))}
    found: dict[str, Column] = {**tokens, **embedded}
    found |= {name: replace(column, ids=tokens.get(name)) for name, column in numeric.items()}
    for name in sorted(seen.keys() - found.keys()):
        reason = "no two clients share a value" if seen[name].varies else "it never varies"
        warn(f"Column {name!r} is left out: in the test data {reason}.")
    if not found:
        raise InputError(
            f"No column of {test.name} can serve as a feature. It needs one besides the client "
            "and the label, with values that vary in the test data."
        )
    columns = [found[name] for name in sorted(found)]
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        encoding = Encoding(columns, *fit_whitening(RawRows(columns, test)), encoder)
    kinds = {name: column.kind for name, column in (numeric | tokens).items()}
    kinds |= dict.fromkeys(embedded, "embedded")
    counts = {
        name: len(each.tokens)
        for name, each in seen.items()
        if kinds.get(name) in ("category", "id")
    }
    return encoding, [how_read("By the test data", options.features, kinds, counts)]


@dataclass(frozen=True, eq=False)
class _Seen:
    """A column's tokens in the test data.

    Attributes:
        holders: How many clients have each.
        shares: The mean square of each one's feature, or 0 if it is too rare to be named.
    """

    name: str
    kind: str
    tokens: np.ndarray
    holders: np.ndarray
    shares: np.ndarray
    varies: bool
    repeats: bool

    @classmethod
    def of(cls, name: str, kind: str, rows: Lookup, tokens: list[str], test: Holders) -> _Seen:
        owned = sparse.csr_matrix(
            (np.ones(len(rows.codes)), (test.owners, rows.codes)),
            (test.owners.max() + 1, rows.distinct.shape[0]),
        )
        holders = (owned @ rows.distinct).getnnz(axis=0)
        counts = np.bincount(rows.codes, minlength=owned.shape[1])
        shares = rows.distinct.astype(np.float64).power(2).T @ counts / len(rows.codes)
        shares *= (holders >= MIN_HOLDERS) | (name in test.public)
        uses, held = rows.distinct.sign().T @ counts, holders > 0
        varies, repeats = bool((uses[held] < len(rows.codes)).any()), bool((uses > 1).any())
        names = np.array(tokens, object)
        return cls(name, kind, names[held], holders[held], shares[held], varies, repeats)

    def fit(self, least_share: float, always_hash: bool) -> Tokens | None:
        listed = self.shares > least_share
        rest = self.holders[~listed]
        # Values that no two clients share, such as names, say nothing of a new client.
        too_few_to_tell = not listed.any() and len(rest) < _VALUES_TO_SPOT_NAMES
        hashed = len(rest) and (always_hash or too_few_to_tell or (rest > 1).any())
        if not self.varies or not (hashed or listed.any()):
            return None
        count = 1 << (len(rest) - 1).bit_length() if hashed else 0
        scale = min(max(math.sqrt(count / _VALUES_AT_UNIT_SCALE), 1.0), float(_MAX_SCALE))
        buckets = min(BUCKETS_A_VALUE * count, MAX_BUCKETS)
        return Tokens(self.name, self.kind, sorted(self.tokens[listed]), buckets, scale)


def _least_share(seen: Collection[_Seen]) -> float:
    """Returns the share that a token must pass to be among the table's listed ones."""
    shares = [np.zeros(MAX_LISTED + 1), *(each.shares for each in seen if each.varies)]
    return max(MIN_SHARE, np.sort(np.concatenate(shares))[-MAX_LISTED - 1])


def _token_kind(test: Table, name: str, options: Options) -> str:
    if name in options.text:
        return "text"
    if name in options.categorical or name in options.typed_categorical:
        return "category"
    texts = set(map(cells.category, test.distinct(name)[1])) - {""}
    is_text = len(texts) > _TEXT_VALUES and (
        sum(len(words(text)) for text in texts) >= _TEXT_WORDS * len(texts)
    )
    return "text" if is_text else "category"


def _fit_numeric(guess: Quantity, values: np.ndarray, holders: Holders) -> Numeric:
    exact = scaled_to(guess, values)
    column = Numeric(**vars(holders.blur(exact, values)))
    known = np.sort(values[~np.isnan(values)])
    kurtosis = np.mean(np.square(np.square((known - exact.mean) / exact.scale)))
    if kurtosis <= _TAIL_KURTOSIS or len(np.unique(known)) <= _TAIL_VALUES:
        return column
    # A median can be one client's cell, so it keeps at most the digits that the width has.
    median = float(np.median(known))
    width = two_digits(max(np.median(np.abs(known - median)[known != median]), exact.scale / 1e100))
    centres = (round(median, n - math.floor(math.log10(width))) + 0.0 for n in range(1, -99, -1))
    bend = Bend(next((c for c in centres if not holders.is_rare(values == c)), 0.0), width)
    bent = bend(known)
    mean, scale = round(float(bent.mean()), 2) + 0.0, two_digits(bent.std()) or 1.0
    return replace(column, bend=replace(bend, mean=mean, scale=scale))


def how_read(source: str, names: list[str], kinds: dict[str, str], counts: dict[str, int]) -> str:
    groups: dict[str, list[str]] = {heading: [] for heading in _HEADINGS.values()}
    for name in names:
        kind = kinds.get(name, "")
        count = f" ({counts[name]:,})" if name in counts else ""
        groups[_HEADINGS[kind.partition(":")[0]]].append(listing([name]) + count)
    lines = [
        f"  {heading}: {', '.join(found[:30])}"
        + (f" and {len(found) - 30:,} more" if found[30:] else "")
        for heading, found in groups.items()
        if found
    ]
    return "\n".join(
        [
            f"{source}, the columns are read as",
            *lines,
            "  To overrule that, use --numeric-columns, --categorical-columns, --text-columns or "
            "--ignore-columns (numeric_columns= and so on).",
        ]
    )
