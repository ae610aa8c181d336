"""Learns what many clients hold: categories, words, and the label's classes or else its scale."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from scipy import sparse

from tff_clientdp.errors import InputError, TooFewClientsError
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import (
    CLASSES,
    FEW_CLIENTS,
    GROUPS,
    KINDS,
    TARGET,
    TOKENS,
    UNNAMED,
    Allocation,
    Share,
)
from tff_clientdp.tables import cells
from tff_clientdp.tables.declared import Declared, Options
from tff_clientdp.tables.features import NumericColumn, TokenFeatures, tokens_of
from tff_clientdp.tables.fitting.kinds import LARGEST_CLASS, Kind, token_shares
from tff_clientdp.tables.fitting.scales import centre_and_scale, has_long_tail, learn_spreads
from tff_clientdp.tables.labels import Labels, check_classes, numbers_first, yes_and_no
from tff_clientdp.tables.table import Table, listing, warn

MAX_LISTED, MAX_GROUPS = 128, 20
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
_FEWEST_CODES, _MOST_CODES, _SHARE_OF_CODES = 3, 32, 0.9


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
        *(token_shares(rows, index, name, tokens_of(form)) for name, form in ballots), strict=True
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


def learn_groups(rows: Table, index: ClientIndex, allocation: Allocation, column: str) -> list[str]:
    """Returns the commonest values of the group column that may be published, in order."""
    shares, names = token_shares(rows, index, column, tokens_of("category"))
    asked = GROUPS.name, allocation.cost(GROUPS), shares.sign(), names, MAX_GROUPS
    counts = allocation.sums.names(*asked, allocation.delta_a_list)
    common = sorted((name for name in counts if counts[name] > FEW_CLIENTS), key=counts.__getitem__)
    return sorted(common[-MAX_GROUPS:], key=numbers_first)


def as_columns(
    found: Mapping[str, Seen],
    allocation: Allocation,
    public: Collection[str],
    kept: Collection[str],
) -> dict[str, TokenFeatures]:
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
        if seen.kind == "code" and seen.holders is None:
            # Codes are few. A count or an age has too many values, or a tail of rare ones.
            share = sum(map(held.__getitem__, listed)) / allocation.clients
            are_codes = _FEWEST_CODES <= len(listed) <= _MOST_CODES and share > _SHARE_OF_CODES
            values, listed = 0, listed if are_codes else []
        else:
            values = _unlisted_values(seen, rest, allocation, name in kept)
        if listed or values:
            buckets = min(BUCKETS_A_VALUE * _power_of_two(values), MAX_BUCKETS)
            scale = math.sqrt(_power_of_two(len(rest)) / _VALUES_AT_UNIT_SCALE)
            columns[name] = TokenFeatures(
                name, seen.kind, listed, buckets, min(max(scale, 1.0), _MAX_SCALE), True
            )
    return columns


def varies(seen: Seen) -> bool:
    return seen.holders is None or len(seen.holders) > 1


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


# A rare outcome may be too rare to publish, but its name follows from the common one's.
_OPPOSITES = (("no", "yes"), ("false", "true"), ("0", "1"), ("n", "y"), ("negative", "positive"))
_VOTES = 128
_MOST_UNNAMED = 0.1
_FEWEST_COUNTS, _TAIL = 6, 0.2
# Below this signal, too few large numbers could be named for them to pass as classes.
_SIGNAL_FOR_NUMBERS = 100


def label_shares(options: Options, declared: Declared) -> dict[Share, float]:
    """Returns the statistics that the label may need."""
    if declared.classes or options.label in declared.scales:
        return {}
    needs: dict[str | None, tuple[Share, ...]] = {
        "classification": (CLASSES, UNNAMED),
        "regression": (TARGET,),
        None: (CLASSES, UNNAMED, TARGET),
    }
    return dict.fromkeys(needs[options.task], 1.0) | ({} if options.task else {KINDS: 2.0})


def learn_labels(
    rows: Table,
    index: ClientIndex,
    allocation: Allocation,
    kind: Kind,
    options: Options,
    declared: Declared,
) -> Labels:
    name = options.label
    if declared.classes:
        return Labels(name, tuple(declared.classes))
    is_open = options.task is None and name not in declared.scales
    if kind.name != "number" or (is_open and kind.are_small):
        held = _published(rows, index, allocation, name, kind.name == "number")
        if kind.name != "number" or allocation.sums.is_exact or not _tail_off(held):
            return _classes(rows, index, allocation, name, list(held))
    elif is_open and kind.are_whole and allocation.signal_of(CLASSES) > _SIGNAL_FOR_NUMBERS:
        labels = _numbered_classes(rows, index, allocation, name)
        if labels:
            return labels
    target = NumericColumn(name, kind.reader, kind.notation)
    if name in declared.scales:
        mean, scale = declared.scales[name]
        return Labels(name, target=replace(target, mean=mean, scale=scale))
    readers = {name: functools.partial(target.read, rows)}
    found = learn_spreads(allocation.sums, TARGET.name, allocation.cost(TARGET), index, readers)
    if name not in found and allocation.sums.is_exact:
        raise InputError(f"Regression needs numbers in the test data's column {name!r}.")
    if name not in found:
        raise TooFewClientsError(f"the size of the numbers in the column {name!r}")
    values = found[name].histogram.sample()
    mean, scale = centre_and_scale(values)
    target = replace(target, mean=mean, scale=scale)
    return Labels(name, target=target, has_long_tail=has_long_tail(values))


def _tail_off(held: Mapping[str, float]) -> bool:
    """Whether numbers grow ever rarer, like counts whose larger values the noise has hidden."""
    counts = list(held.values())
    return len(counts) >= _FEWEST_COUNTS and counts[-1] < _TAIL * max(counts[: len(counts) // 2])


def _classes(
    rows: Table, index: ClientIndex, allocation: Allocation, name: str, published: list[str]
) -> Labels:
    classes = _without_gaps(published, allocation)
    classes = _with_opposite(classes[0]) if len(classes) == 1 else classes
    if len(classes) < 2:
        raise TooFewClientsError(f"two classes of the column {name!r}")
    labels = Labels(name, tuple(check_classes(classes)))
    # A pair such as no and yes is nearly always the whole set, so it takes little checking.
    is_pair = tuple(map(cells.category, classes)) in _OPPOSITES
    unnamed, deviation = _unnamed(rows, index, allocation, labels, 0.1 if is_pair else 1)
    if unnamed - 3 * is_pair * deviation > _MOST_UNNAMED:
        # A model could never predict a class that stayed below the threshold.
        raise TooFewClientsError("the classes of many rows")
    return labels


def _numbered_classes(
    rows: Table, index: ClientIndex, allocation: Allocation, name: str
) -> Labels | None:
    """Whole numbers are classes if they are few, or if they count up from 0 or 1."""
    classes = list(_published(rows, index, allocation, name, True))
    numbers = [numbers_first(each)[0] for each in classes]
    counts_up = numbers[:1] in ([0], [1]) and numbers[-1] - numbers[0] == len(numbers) - 1
    if len(classes) > LARGEST_CLASS:
        task = "classification" if counts_up else "regression"
        warn(f"The labels are many whole numbers, taken as {task}. Set the task to be sure.")
    if len(classes) < 2 or counts_up != (len(classes) > LARGEST_CLASS):
        return None
    labels = Labels(name, tuple(check_classes(classes)))
    unnamed, deviation = _unnamed(rows, index, allocation, labels, 1)
    return labels if unnamed <= 2 * deviation else None


def _published(
    rows: Table, index: ClientIndex, allocation: Allocation, column: str, are_numbers: bool
) -> dict[str, float]:
    """Returns the classes in order, each in its commonest spelling and with its votes."""

    def label(cell: object) -> list[str]:
        return [] if cells.is_missing(cell, as_name=not are_numbers) else [cells.spelling(cell)]

    shares, names = token_shares(rows, index, column, label)
    # A client's labels get equal votes, which gives a rare outcome the most.
    counts: Mapping[str, float] = allocation.sums.names(
        CLASSES.name,
        allocation.cost(CLASSES),
        shares.sign(),
        names,
        _VOTES,
        allocation.delta_a_list,
    )
    spellings: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        if (first := spellings.setdefault(cells.category(text), text)) != text:
            warn(
                f"The labels {listing([first, text])} are taken as one class. To keep them "
                "apart, list both among the classes."
            )
    classes = [spellings[key] for key in sorted(spellings, key=numbers_first)]
    return {name: counts[name] for name in yes_and_no(classes, Counter(counts)) or classes}


def _without_gaps(classes: list[str], allocation: Allocation) -> list[str]:
    """A numbered class that noise hid keeps its place, so the others keep their numbers."""
    if allocation.sums.is_exact or len(classes) < 3 or not all(map(str.isdecimal, classes)):
        return classes
    whole = list(map(str, range(int(classes[0]), min(int(classes[-1]), 4 * _VOTES) + 1)))
    return whole if set(classes) <= set(whole) and len(classes) >= 0.7 * len(whole) else classes


def _with_opposite(name: str) -> list[str]:
    for pair in _OPPOSITES:
        for spell in (str.lower, str.capitalize, str.upper):
            if name in (classes := list(map(spell, pair))):
                return classes
    return [name]


def _unnamed(
    rows: Table, index: ClientIndex, allocation: Allocation, labels: Labels, thrift: float
) -> tuple[float, float]:
    """Returns the share of the rows whose label is not among the classes, and its deviation."""
    shares = index.means(labels.are_unknown(rows) * 1.0)[:, None]
    found = allocation.sums.total(UNNAMED.name, thrift * allocation.cost(UNNAMED), shares)
    return found.values[0] / allocation.clients, found.deviation / allocation.clients
